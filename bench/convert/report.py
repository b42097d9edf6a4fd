"""The study's tables, and its figure of accuracy against FLOPs."""

import collections
import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import fastsb
from bench import latency
from bench.convert import jobs
from bench.convert.tasks import TASKS, Task, accuracy
from bench.formatting import table
from fastsb._files import write_atomically
from fastsb.experiments.runner import Store

Runs = dict[tuple[str, float], list[dict[str, Any]]]  # by method and share, for each seed


def _runs(task: Task, store: Store) -> Runs:
    start = {"accuracy": accuracy(task.trained(store.folder), task.data(True)), "flops": 1.0}
    runs: Runs = collections.defaultdict(list, {("the start", 1.0): [start | {"options": {}}]})
    for job in jobs.finals(task.name, store):
        result = store.records[job.name]["result"] | {"options": job.settings["options"]}
        runs[job.settings["method"], job.settings["share"]].append(result)
    return runs


def _accuracy_table(name: str, runs: Runs) -> str:
    rows = []
    for (method, _), own in sorted(runs.items(), key=lambda item: -item[0][1]):
        scores, flops = ([run[key] for run in own] for key in ("accuracy", "flops"))
        options = (f"{k}={v}" for k, v in own[0]["options"].items() if k != "criterion")
        each = ", ".join(f"{score:.1f}" for score in scores)
        rows.append(
            [method, f"{np.mean(flops):.1%}", f"{np.mean(scores):.2f}", each, ", ".join(options)]
        )
    return table([name, "FLOPs", "Accuracy, %", "By seed", "Settings"], rows)


def _latency_rows(task: Task, folder: Path) -> list[list[str]]:
    """Of the first seed's results, and the model that they came from."""
    shares = jobs.METHODS[task.name][jobs.OURS].shares
    paths = (jobs.model_path(folder, task.name, share, 0) for share in shares)
    models = [task.trained(folder), *(fastsb.load(path, into=task.pretrained()) for path in paths)]
    return latency.latency_rows(task.name, models, task.split()[1][0])


def _plot(axes: Any, name: str, runs: Runs) -> None:
    for color, method in enumerate(dict.fromkeys(method for method, _ in runs)):
        each = [
            [(100 * r["flops"], r["accuracy"]) for r in own]
            for (m, _), own in runs.items()
            if m == method
        ]
        axes.plot(*np.mean(each, 1).T, "o-", color=f"C{color}", label=method)
        axes.plot(*np.concatenate(each).T, ".", color=f"C{color}", alpha=0.4)
    axes.set(title=name, xlabel="FLOPs kept, %", ylabel="Test accuracy, %", xlim=(0, 105))
    axes.legend(frameon=False)


def main(names: list[str], store: Store, path: Path) -> None:
    figure, timed = Figure((5 * len(names), 3.8), layout="constrained"), []
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        print(_accuracy_table(name, runs := _runs(TASKS[name], store)), end="\n\n")
        _plot(axes, name, runs)
        timed += _latency_rows(TASKS[name], store.folder)
    print(table(latency.HEADER, timed))
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    write_atomically(path, image.getvalue())
