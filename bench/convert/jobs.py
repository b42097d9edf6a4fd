"""The study's runs: trials of each method's settings, and then a few seeds of the best."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fastsb
from bench.convert import methods
from bench.convert.tasks import TASKS, accuracy, rows_of, shuffled
from fastsb._structure import count_flops, flop_rows
from fastsb.experiments.runner import Job, JobState, Store

OURS, _TRIAL_SEED = "fastsb", 100
SEEDS = {"ResNet-18": (0, 1), "MiniLM": (0, 1, 2)}


class Method(NamedTuple):
    run: Callable[..., Any]
    shares: tuple[float, ...]
    settings: list[dict[str, Any]]


def _grid(**axes: Any) -> list[dict[str, Any]]:
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


def _torch_pruning(criterion: str) -> Method:
    grid = _grid(scope=["global", "uniform"], gradual=[False, True], lr=[2e-3])
    grid += _grid(scope=["global"], gradual=[False], lr=[1e-3, 5e-3])
    grid = [{"criterion": criterion} | each for each in grid]
    return Method(methods.torch_pruned, (0.5, 0.25), grid)


METHODS = {
    "ResNet-18": {
        OURS: Method(methods.converted, (0.5, 0.25), _grid(lr=[2e-3])),
        "Torch-Pruning, magnitude": _torch_pruning("magnitude"),
        "Torch-Pruning, Taylor": _torch_pruning("Taylor"),
    },
    "MiniLM": {
        OURS: Method(methods.converted, (0.45, 0.16), _grid(lr=[1e-4])),
        "top layers dropped": Method(methods.top_layers, (0.5, 0.16), _grid(lr=[1e-4, 3e-4, 1e-3])),
    },
}


def model_path(folder: Path, name: str, share: float, seed: int) -> Path:
    return folder / f"{name}-{share}-{seed}.fastsb"


def _run(settings: dict[str, Any], seed: int, state: JobState) -> dict[str, float]:
    task, share, folder = TASKS[settings["task"]], settings["share"], state.folder.parents[1]
    (train, validation), model = task.split(), task.trained(folder)
    rows, x = rows_of(shuffled(train, seed), slice(task.budget)), flop_rows(train[0])
    whole, method = count_flops(model, x), METHODS[task.name][settings["method"]]
    small = method.run(task, model, rows, share, seed=seed, **settings["options"])
    if settings["method"] == OURS:
        fastsb.save(small, model_path(folder, task.name, share, seed))
    elif seed != _TRIAL_SEED:
        small = methods.tuned_as_ours(task, small, folder, lr=settings["options"]["lr"], seed=seed)
    scored = validation if seed == _TRIAL_SEED else task.data(True)
    return {"accuracy": accuracy(small, scored), "flops": count_flops(small, x) / whole}


def _job(task: str, method: str, share: float, options: dict[str, Any], seed: int) -> Job:
    settings = {"task": task, "method": method, "share": share, "options": options}
    return Job("convert", _run, settings, seed, label=f"{task}, {method}", epochs=1)


def _trials(task: str, name: str) -> list[Job]:
    method = METHODS[task][name]
    return [_job(task, name, method.shares[1], each, _TRIAL_SEED) for each in method.settings]


def trials(task: str, store: Store) -> Iterator[Job]:
    for name, method in METHODS[task].items():
        yield from _trials(task, name) if len(method.settings) > 1 else ()


def finals(task: str, store: Store) -> Iterator[Job]:
    for seed, (name, method) in itertools.product(SEEDS[task], METHODS[task].items()):
        best, *others = tried = _trials(task, name)
        if others:
            best = max(tried, key=lambda job: store.records[job.name]["result"]["accuracy"])
        for share in method.shares:
            yield _job(task, name, share, best.settings["options"], seed)
