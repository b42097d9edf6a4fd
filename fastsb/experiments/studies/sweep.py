"""One adaptive run against a grid of MC dropout networks over depth and dropout rate.

All have the defaults of `fit`, the same steps and the same rows. The held-out rows set each
network's noise scale and choose among the grid. One job holds them all, so one core times them all.
"""

import functools
import math
from typing import Any

import fastsb
from fastsb.experiments.runner import Job, Workspace
from fastsb.experiments.studies._fitting import Problem, hold_out, train
from fastsb.experiments.studies._tables import OFFLINE, load_table
from fastsb.experiments.studies.uci import VALIDATION_SHARE
from fastsb.training._data import count_batches

_BATCH, _SAMPLES = 128, 100
_PLANS = {  # tables, splits, steps, depths, rates
    "quick": ([OFFLINE], 2, 6, [1, 2], [0.0, 0.1]),
    "cpu": (["concrete", "energy", "kin8nm"], 5, 1500, [1, 2, 4, 8], [0.0, 0.02, 0.1, 0.3]),
    "paper": (
        ["boston", "concrete", "energy", "kin8nm", "naval", "power", "wine", "yacht"],
        *(20, 10_000, [1, 2, 4, 8, 16, 32], [0.0, 0.005, 0.02, 0.1, 0.3, 0.5]),
    ),
}


def compare(settings: dict[str, Any], seed: int, space: Workspace) -> dict[str, Any]:
    data = load_table(settings["data"], settings["split"])
    x, y, x_held, y_held = hold_out(data, VALIDATION_SHARE)
    problem = Problem(x, y, space.device)
    epochs = math.ceil(settings["steps"] / count_batches(len(y), _BATCH))

    def run(method: str, epochs: int, **model: Any) -> dict[str, Any]:
        recipe = {"method": method, "model": model, "fit": {"epochs": epochs, "batch_size": _BATCH}}
        start = space.clock()
        fitted = train(problem, recipe, seed)
        draws = fastsb.sample(fitted.model, problem.inputs(x_held), _SAMPLES, seed=0)
        fitted.likelihood.calibrate(draws, problem.targets(y_held))
        held_out = fitted.likelihood.predictive(draws).log_prob(problem.targets(y_held)).mean()
        result = model | {"held_out": float(held_out), "seconds": space.clock() - start}
        result |= fitted.scores(data.x_test, data.y_test, _SAMPLES)
        return result | (fitted.structure() if method == "adaptive" else {})

    run("adaptive", 1)  # a process's first fit pays for imports
    cells = [{"depth": d, "p": p} for d in settings["depths"] for p in settings["rates"]]
    return {
        "adaptive": space.once("adaptive", lambda: run("adaptive", epochs)),
        "grid": [space.once(c, functools.partial(run, "mc_dropout", epochs, **c)) for c in cells],
    }


def jobs(preset: str) -> list[Job]:
    names, splits, steps, depths, rates = _PLANS[preset]
    grid = {"steps": steps, "depths": depths, "rates": rates}
    return [
        Job(
            *("sweep", compare, {"data": name, "split": split} | grid, split),
            *(name, f"{steps} steps", 1 + len(depths) * len(rates)),
        )
        for name in names
        for split in range(splits)
    ]
