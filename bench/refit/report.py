"""The study's tables, and its figure of accuracy against measured latency."""

import io
import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

from bench.formatting import table
from bench.refit import runs
from fastsb._files import write_atomically
from fastsb.experiments.runner import Job, Store

_TIMED_ROWS, _ROUNDS = 60, 3


def _latencies(listed: list[Job], store: Store) -> dict[tuple[str, bool], float]:
    """Return the mean milliseconds for one sentence. The graphs take turns, on one thread."""
    torch.set_num_threads(1)
    task = runs.task_named(
        listed[0].settings["task"], listed[0].settings["development"], store.folder
    )
    graphs = {
        (job.name, int8): runs.in_onnxruntime(runs.graph_path(store.folder, job.settings, int8))
        for job in listed
        for int8 in (False, True)
    }
    times = {key: list[float]() for key in graphs}
    for _ in range(_ROUNDS):
        for key, run in graphs.items():
            start = time.perf_counter()
            for row in task.rows[:_TIMED_ROWS]:
                run(**row)
            times[key].append(1e3 * (time.perf_counter() - start) / _TIMED_ROWS)
    return {key: statistics.median(own) for key, own in times.items()}


def _plot(
    listed: list[Job], store: Store, times: dict[tuple[str, bool], float], path: Path
) -> None:
    figure = Figure((7, 4.2), layout="constrained")
    axes, families = figure.subplots(), (runs.OURS, runs.DROPPED, runs.TORCH_PRUNING)
    for int8, key in ((False, "score"), (True, "int8 score")):
        points = {
            job.name: (times[job.name, int8], store.records[job.name]["result"][key])
            for job in listed
        }
        for color, family in enumerate(families):
            own = [
                points[j.name]
                for j in listed
                if j.settings["method"].startswith((family, runs.START))
            ]
            style = {"linestyle": "-" if int8 else ":", "fillstyle": "full" if int8 else "none"}
            axes.plot(
                *zip(*own, strict=True),
                f"C{color}",
                marker="o",
                label=family + ", int8" * int8,
                **style,
            )
        start = points[listed[0].name]
        axes.plot(*start, "ks")
        axes.annotate(
            "int8 alone" if int8 else "original", start, (-20, 7), textcoords="offset points"
        )
    axes.set(
        xscale="log",
        xlabel="Milliseconds for a sentence, in onnxruntime",
        ylabel="Accuracy on SST-2, %",
    )
    axes.set_xticks([2, 5, 10, 20], ["2", "5", "10", "20"])
    axes.minorticks_off()
    axes.margins(0.08)
    axes.legend(frameon=False, loc="lower left", fontsize="small")
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    write_atomically(path, image.getvalue())


def main(listed: list[Job], store: Store, figure: Path) -> None:
    """The jobs are those of one task, and the first is the original."""
    header, rows = [listed[0].settings["task"], "Rows", "FLOPs", "Seconds", "Score"], []
    results = [store.records[job.name]["result"] for job in listed]
    times = _latencies(listed, store) if "int8 score" in results[0] else {}
    for job, result in zip(listed, results, strict=True):
        is_ours = job.settings["method"].startswith(runs.OURS)
        effort = (f"{job.settings['rows']:,}", f"{result['seconds']:.0f}") if is_ours else ("", "")
        rows.append(
            [
                job.settings["method"],
                effort[0],
                f"{result['flops']:.0%}",
                effort[1],
                f"{result['score']:.2f}",
            ]
        )
        if times:
            slow, own = (
                times[listed[0].name, False],
                (times[job.name, int8] for int8 in (False, True)),
            )
            cells = [f"{ms:.2f} ({slow / ms:.1f}x)" for ms in own]
            rows[-1] += [cells[0], f"{result['int8 score']:.2f}", cells[1]]
    print(table(header + ["ms", "Score, int8", "ms, int8"] * bool(times), rows), end="\n\n")
    if times:
        _plot(listed, store, times, figure)
