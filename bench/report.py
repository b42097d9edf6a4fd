"""Writes a benchmark run into the performance page.

python -m bench.report RESULTS.json PAGE.md [AVX2.json]
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from bench import analysis
from bench.formatting import RIVALS, Results, gigaflops, milliseconds, speed_up, table, verdict
from fastsb._files import write_atomically

# Speed-ups to reach over the best PyTorch contender.
TARGETS = {
    "tiny": 5,
    "uci": 10,
    "wide": 4,
    "uci, every mask on": 2,
    "uci, trained masks": None,
    "predict": 8,
    "whole step": 5,
    "conv": 2.5,
    "conv, nothing to save": 1,
}


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def workloads(results: Results, threads: int) -> str:
    ceilings, rows = results["torch.mm", threads], []
    for name, target in TARGETS.items():
        result = results[name, threads]
        ms, share = result["ms"], ""
        ratio = speed_up(ms)
        if "flops" in result:
            share = f"{gigaflops(result):.0f} ({gigaflops(result) / ceilings['peak']:.0%})"
        times = [milliseconds(ms[key]) for key in (*RIVALS, "fastsb")]
        rows.append([name, *times, f"**{ratio:.1f}x**", verdict(ratio, target), share])
    header = ["workload", *RIVALS, "fastsb", "speed-up", "target", "live GFLOP/s (of peak)"]
    return (
        f"{table(header, rows)}\n\n"
        f"- The FMA peak is {ceilings['peak']:.0f} GFLOP/s, and `torch.mm` runs at "
        f"{gigaflops(ceilings):.0f}."
    )


def speed(results: Results, threads: int) -> str:
    step, fits = results["whole step", threads]["ms"], results["truncation", threads]["ms"]
    over_loop, growth = step["loop"] / step["fastsb"], fits["fastsb"] / fits["K = 10"]
    lwta, wide = results["SB-LWTA step", threads]["ms"], results["wide", threads]
    over_dropout = step["fastsb"] / step["dropout"]
    used = gigaflops(wide) / results["torch.mm", threads]["peak"]
    scaling = wide["ms"]["fastsb" if threads == 1 else "one thread"] / wide["ms"]["fastsb"]
    by_threads = (
        f"at {used:.0%} of the peak (target 60%{', **missed**' * (used < 0.6)})"
        if threads == 1
        else f"{scaling:.2f}x as fast as on one thread (target {verdict(scaling, 1.6)})"
    )

    def against(rival: str, target: float) -> str:
        ratio = lwta[rival] / lwta["fastsb"]
        return (
            f"{ratio:.2f}x faster than {rival} at {milliseconds(lwta[rival])} ms "
            f"(target {verdict(ratio, target)})"
        )

    return (
        f"### {_threads(threads)}\n\n{workloads(results, threads)}\n"
        f"- A step is {over_loop:.1f}x faster than loop (target {verdict(over_loop, 10)}).\n"
        f"- With S = 5 it takes {over_dropout:.2f}x the time of a step of an eager dropout net "
        f"of six layers (target {verdict(over_dropout, 1, most=True)}).\n"
        f"- Wide runs {by_threads}.\n"
        f"- An SB-LWTA step takes {milliseconds(lwta['fastsb'])} ms: {against('eager', 3)}, and "
        f"{against('compiled', 1.5)}.\n"
        f"- A default fit of Concrete takes {fits['K = 10'] / 1e3:.2f} s at K = 10 and "
        f"{fits['fastsb'] / 1e3:.2f} s at K = 100: {growth:.2f}x "
        f"(target {verdict(growth, 1.3, most=True)})."
    )


def memory(results: Results) -> str:
    rows = []
    for name in TARGETS:
        if saved := results[name, 1].get("saved"):
            ratio = saved["fastsb"] / saved["batched"]
            sizes = [f"{saved[key] / 2**20:.2f}" for key in ("batched", "fastsb")]
            target = verdict(ratio, 0.5 if name == "uci" else None, most=True)
            rows.append([name, *sizes, f"{ratio:.2f}x", target])
    header = ["workload", "batched, MiB", "fastsb, MiB", "ratio", "target"]
    peaks = results["conv", 1]["peak_bytes"]
    listed = ", ".join(f"{key} {peaks[key] / 2**20:.0f}" for key in (*RIVALS, "fastsb"))
    ratio = peaks["fastsb"] / min(peaks[rival] for rival in RIVALS)
    return (
        f"### Memory\n\nSaved for backward:\n\n{table(header, rows)}\n\n"
        f"The peak of conv, forward and backward, in MiB: {listed}. That is {ratio:.2f}x the least "
        f"of PyTorch's (target {verdict(ratio, 1, most=True)})."
    )


def _results(run: dict[str, Any]) -> Results:
    infos = [benchmark["extra_info"] for benchmark in run["benchmarks"]]
    return {(info["workload"], info["threads"]): info for info in infos}


def render(run: dict[str, Any], avx2_run: dict[str, Any] | None = None) -> str:
    results, machine = _results(run), run["machine_info"]
    cpu, isa = machine["cpu"], machine["fastsb"]["instruction set"].split()[0]
    provenance = (
        f"`make bench` on {run['datetime'][:10]}: {cpu['brand_raw']} (family {cpu.get('family')}), "
        f"{cpu['count']} cores, {isa}, torch {machine['torch']}, "
        f"Python {machine['python_version']}.\nTimes are medians in milliseconds. "
        "The speed-up is over the fastest of the three PyTorch contenders."
    )
    counts = sorted({threads for _, threads in results})
    parts = [provenance, *(speed(results, n) for n in counts)]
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
