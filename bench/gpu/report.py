"""Turns the results that `python -m bench.gpu` left in a folder into the docs' tables."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from bench.formatting import table
from bench.gpu.stages import STAGES
from fastsb._files import write_atomically

RIVALS = ("loop", "batched", "compiled", "graph")
OURS = ("fastsb", "fastsb, graph")
_BLOCK = re.compile(r"(?<=<!-- gpu -->\n).*(?=<!-- /gpu -->)", re.DOTALL)


def _fastest(race: dict[str, Any]) -> dict[str, str]:
    """The fastest form in each column."""
    by_time = sorted(race["us"], key=race["us"].get, reverse=True)
    return {name.partition(":")[0]: name for name in by_time}


def _race_row(name: str, race: dict[str, Any]) -> list[str]:
    fastest = _fastest(race)
    us = {column: race["us"][form] for column, form in fastest.items()}
    ratio = min(us[c] for c in RIVALS if c in us) / min(us[c] for c in OURS)
    times = [f"{us[c]:,.0f}" if c in us else "" for c in (*RIVALS, *OURS)]
    launches = [
        f"{sum(count for count, _ in race['kernels'][fastest[column]].values()):.0f}"
        for column in ("fastsb", "batched")
    ]
    return [name, *times, f"**{ratio:.1f}x**", " / ".join(launches)]


def _outcome(result: dict[str, Any]) -> str:
    findings = result["findings"]
    if tests := findings.get("tests"):
        counts = (
            f"{tests['passed']} passed, {len(tests['failed'])} failed, {tests['skipped']} skipped"
        )
        return f"{result['status']}: {counts}"
    failed = [name for name, found in findings.items() if "error" in found and name != "stage"]
    return result["status"] + f": {', '.join(failed)}" * bool(failed)


def render(results: dict[str, dict[str, Any]]) -> str:
    """`results` are by stage. Stages may have run on different days and machines."""
    stages, races = [], []
    for name in STAGES:
        if (result := results.get(name)) is None:
            stages.append([name, "not run", ""])
            continue
        machine = "{hardware}; {software}; {date}".format(**result["machine"])
        stages.append([name, _outcome(result), machine])
        races += [_race_row(*item) for item in result["findings"].items() if "us" in item[1]]
    parts = ["From `make gpu-check`:", table(["stage", "result", "measured on"], stages)]
    if races:
        parts += [
            "Times are medians in microseconds. The speed-up is of fastsb's faster column over "
            "PyTorch's fastest.",
            table(["workload", *RIVALS, *OURS, "speed-up", "launches, fastsb / batched"], races),
        ]
    return "\n\n".join(parts)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.report", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("page", type=Path, nargs="?", help="to rewrite (default: only print)")
    arguments = parser.parse_args(argv)
    paths = {name: arguments.folder / f"{name}.json" for name in STAGES}
    if not (results := {n: json.loads(p.read_text()) for n, p in paths.items() if p.exists()}):
        parser.error(f"{arguments.folder} must hold results of python -m bench.gpu, and has none")
    print(body := render(results))
    if page := arguments.page:
        text, found = _BLOCK.subn(lambda _: f"{body}\n", page.read_text())
        if not found:
            parser.error(f"{page} must have the lines <!-- gpu --> and <!-- /gpu -->, and has not")
        write_atomically(page, text.encode())


if __name__ == "__main__":
    main()
