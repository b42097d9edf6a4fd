"""Writes a run of `make gpu-check` into the performance page.

python -m bench.gpu.report build/gpu.json PAGE.md does so again from the saved results.
"""

import datetime
import json
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bench.formatting import table, verdict
from fastsb._files import write_atomically

RIVALS = ("loop", "batched", "compiled", "graph")
OURS = ("fastsb", "fastsb, graph")
TARGETS = {"uci step": 3, "conv": 2}  # over the best PyTorch contender
OVER_EAGER = 10  # of the uci step


def machine(cores: int) -> dict[str, str]:
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": f"{torch.cuda.get_device_name()}, {cores} host cores",
        "software": f"torch {torch.__version__}, Triton {version('triton')}, "
        f"Python {platform.python_version()}",
    }


def _fastest(race: dict[str, Any]) -> dict[str, str]:
    """The fastest form in each column."""
    by_time = sorted(race["us"], key=race["us"].get, reverse=True)
    return {name.partition(":")[0]: name for name in by_time}


def render(run: dict[str, Any]) -> str:
    rows, columns = [], (*RIVALS, *OURS)
    for name, race in run["races"].items():
        us = {column: race["us"][form] for column, form in _fastest(race).items()}
        ratio = min(us[c] for c in RIVALS if c in us) / min(us[c] for c in OURS)
        times = [f"{us[c]:,.0f}" if c in us else "" for c in columns]
        rows.append([name, *times, f"**{ratio:.1f}x**", verdict(ratio, TARGETS.get(name))])
    step = run["races"]["uci step"]
    loop, batched = (step["us"][c] / step["us"]["fastsb, graph"] for c in RIVALS[:2])
    launches = ", ".join(
        f"{column} {sum(count for count, _ in step['kernels'][form].values()):.0f}"
        for column in ("loop", "batched", "compiled", "fastsb")
        for form in [_fastest(step)[column]]
    )
    about, tests = run["machine"], run["tests"]
    return (
        f"`make gpu-check` on {about['date']}: {about['hardware']}, {about['software']}.\n"
        f"It took {run['seconds'] / 60:.1f} minutes; {tests['passed']} tests passed and "
        f"{tests['skipped']} were skipped.\n"
        "Times are medians in microseconds. The speed-up is of fastsb's faster column over "
        "PyTorch's fastest.\n\n"
        f"{table(['workload', *columns, 'speed-up', 'target'], rows)}\n\n"
        f"- The uci step in a graph is {loop:.0f}x faster than loop and {batched:.0f}x faster than "
        f"batched (target {verdict(min(loop, batched), OVER_EAGER)}).\n"
        f"- Kernels and copies in that step, by the profiler: {launches}."
    )


def write(run: dict[str, Any], page: Path) -> None:
    body, block = render(run), re.compile(r"(?<=<!-- gpu -->\n).*(?=<!-- /gpu -->)", re.DOTALL)
    print(body)
    text, found = block.subn(lambda _: f"{body}\n", page.read_text())
    if not found:
        sys.exit(f"{page} must have the lines <!-- gpu --> and <!-- /gpu -->, and has not")
    write_atomically(page, text.encode())


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
