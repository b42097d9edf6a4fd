"""What explains the speed, on the speed page: the sweep, the roofline, the savings."""

from itertools import pairwise

from bench.formatting import RIVALS, Results, gigaflops, milliseconds, speed_up, table

_SAVINGS = {
    "none": "None: eager PyTorch, every unit of all six layers",
    "fusion": "Fusion",
    "depth truncation": "Depth truncation",
    "unit compaction": "Unit compaction",
    "fastsb": "Shared work",
}


def sweep(columns: dict[str, tuple[Results, int]]) -> str:
    """A column for each run and number of threads."""

    def cell(ms: dict[str, float]) -> str:
        ratio, best = speed_up(ms), min(RIVALS, key=ms.__getitem__)
        return f"{ratio:.2f}x {best}{', **slower**' * (ratio < 1)}"

    rows = [
        [*result["point"].values(), *(cell(run[name, n]["ms"]) for run, n in columns.values())]
        for (name, threads), result in next(iter(columns.values()))[0].items()
        if "point" in result and threads == 1
    ]
    header = ["width", "rows", "S", "density", *columns]
    about = "Three layers, forward and backward. The speed-up is over the fastest contender, named."
    return f"### Sweep\n\n{about}\n\n{table(header, rows)}"


def roofline(results: Results) -> str:
    peak, bandwidth = (results["torch.mm", 1][key] for key in ("peak", "bandwidth"))
    rows = []
    for (name, threads), result in results.items():
        if "bytes" in result and threads == 1:
            intensity = result["flops"] / result["bytes"]
            roof = min(peak, intensity * bandwidth)
            share = gigaflops(result) / roof
            most = speed_up(result["ms"]) / share
            rows.append([name, f"{intensity:.0f}", f"{roof:.0f}", f"{share:.0%}", f"{most:.1f}x"])
    header = ["workload", "FLOPs a byte", "roof, GFLOP/s", "reached", "speed-up at the roof"]
    about = (
        f"One thread. The roof is the FMA peak, or less if memory, at {bandwidth:.0f} GB/s, cannot "
        "bring the inputs, weights, tape and gradients in time."
    )
    return f"### Roofline\n\n{about}\n\n{table(header, rows)}"


def savings(results: Results) -> str:
    names, columns = ("uci", "wide"), []
    for name in names:
        times = [results[f"savings {name}", 1]["ms"][key] for key in _SAVINGS]
        gains = ["", *(f"{a / b:.2f}x" for a, b in pairwise(times))]
        columns += [map(milliseconds, times), gains]
    header = ["saving", *(title for name in names for title in (f"{name}, ms", "gain"))]
    rows = [*zip(_SAVINGS.values(), *columns, strict=True)]
    about = (
        "One thread. Each row adds a saving to those above it, so its gain depends on the order."
    )
    return f"### The four savings\n\n{about}\n\n{table(header, rows)}"
