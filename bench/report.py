"""Writes a benchmark run into the speed page.

python -m bench.report RESULTS.json PAGE.md [AVX2.json]
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from bench import analysis, headline
from bench.formatting import RIVALS, Results, gigaflops, milliseconds, speed_up, table
from fastsb._files import write_atomically

WORKLOADS = (
    "tiny",
    "uci",
    "wide",
    "uci, every mask on",
    "uci, trained masks",
    "uci, ReLU",
    "uci, GELU",
    "uci, SiLU",
    "uci, layer norm",
    "uci, layer norm and GELU, no batch norm",
    "uci, 1-D convolutions",
    "predict",
    "conv",
    "conv, nothing to save",
)


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def workloads(results: Results, threads: int) -> str:
    ceilings, rows = results["torch.mm", threads], []
    for name in WORKLOADS:
        result = results[name, threads]
        ms, share = result["ms"], ""
        if "flops" in result:
            share = f"{gigaflops(result):.0f} ({gigaflops(result) / ceilings['peak']:.0%})"
        times = [milliseconds(ms[key]) for key in (*RIVALS, "fastsb")]
        rows.append([name, *times, f"**{speed_up(ms):.1f}x**", share])
    header = ["workload", *RIVALS, "fastsb", "speed-up", "live GFLOP/s (of peak)"]
    return (
        f"{table(header, rows)}\n\n"
        f"- The FMA peak is {ceilings['peak']:.0f} GFLOP/s, and `torch.mm` runs at "
        f"{gigaflops(ceilings):.0f}."
    )


def speed(results: Results, threads: int) -> str:
    fits, wide = results["truncation", threads]["ms"], results["wide", threads]["ms"]
    text = (
        f"### {_threads(threads)}\n\n{workloads(results, threads)}\n"
        f"- A default fit of Concrete takes {fits['K = 10'] / 1e3:.2f} s at K = 10 and "
        f"{fits['fastsb'] / 1e3:.2f} s at K = 100."
    )
    if threads > 1:
        text += (
            f"\n- Wide runs {wide['one thread'] / wide['fastsb']:.2f}x as fast as on one thread."
        )
    return text


def memory(results: Results) -> str:
    def row(name: str, ours: float, theirs: float) -> list[str]:
        return [name, f"{theirs / 2**20:.1f}", f"{ours / 2**20:.1f}", f"{ours / theirs:.2f}x"]

    rows = []
    for (name, threads), result in results.items():
        for key, label in (("peak_bytes", "peak"), ("saved", "saved for backward")):
            if threads == 1 and (sizes := result.get(key)):
                least = min(size for who, size in sizes.items() if who != "fastsb")
                rows.append(row(f"{name}, {label}", sizes["fastsb"], least))
    header = ["workload", "the least of PyTorch's, MiB", "fastsb, MiB", "ratio"]
    return f"### Memory\n\n{table(header, rows)}"


def _results(run: dict[str, Any]) -> Results:
    infos = [benchmark["extra_info"] for benchmark in run["benchmarks"]]
    return {(info["workload"], info["threads"]): info for info in infos}


def render(run: dict[str, Any], avx2_run: dict[str, Any] | None = None) -> str:
    results, machine = _results(run), run["machine_info"]
    cpu, isa = machine["cpu"], machine["fastsb"]["instruction set"].split()[0]
    provenance = (
        f"`make bench` on {run['datetime'][:10]}: {cpu['brand_raw']} (family {cpu.get('family')}), "
        f"{cpu['count']} cores, {isa}, torch {machine['torch']}, "
        f"Python {machine['python_version']}. Times are medians."
    )
    counts = sorted({threads for _, threads in results})
    about = "In milliseconds. The speed-up is over the fastest of the three PyTorch contenders."
    parts = [provenance, headline.render(results, counts), f"## Kernels\n\n{about}"]
    parts += [speed(results, n) for n in counts]
    columns = {_threads(n): (results, n) for n in counts}
    if avx2_run:
        avx2 = _results(avx2_run)
        about = "The same machine, with fastsb and PyTorch both held to AVX2."
        parts.append(f"### AVX2, 1 thread\n\n{about}\n\n{workloads(avx2, 1)}")
        columns["AVX2, 1 thread"] = avx2, 1
    parts += [
        memory(results),
        analysis.sweep(columns),
        analysis.roofline(results),
        analysis.savings(results),
    ]
    return "\n\n".join(parts)


def main(results: Path, page: Path, avx2: Path | None = None) -> None:
    body = render(*(json.loads(path.read_text()) for path in (results, avx2) if path))
    block = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)
    write_atomically(page, block.sub(lambda _: f"{body}\n", page.read_text()).encode())
    print(body)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
