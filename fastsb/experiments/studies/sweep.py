"""One adaptive run against a grid of MC dropout networks over depth and dropout rate.

All have the default optimiser of `fit`, the same steps and the same rows. The held-out rows set
each network's noise scale and choose among the grid. One job runs them all, so that one core times
them.
"""

import functools
import math
from dataclasses import replace

import fastsb
from fastsb._types import Json, JsonObject, Options
from fastsb.datasets import UCI_NAMES
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import WITH_DEFAULTS
from fastsb.experiments.studies._data import OFFLINE, load_table
from fastsb.experiments.studies.fitting import TrainingSet, hold_out, train
from fastsb.experiments.studies.uci import VALIDATION_SHARE
from fastsb.training import count_batches

_BATCH, _SAMPLES = 128, 100


_TABLES = {"quick": [OFFLINE], "cpu": ["concrete", "energy", "kin8nm"]}
_TABLES["paper"] = [name for name in UCI_NAMES if name != "protein"]
_TABLES["long"] = _TABLES["cpu"]
_SPLITS = {"quick": 2, "cpu": 5, "long": 10, "paper": 20}
_GRIDS: dict[str, JsonObject] = {
    "quick": {"steps": 6, "depths": [1, 2], "rates": [0.0, 0.1]},
    "cpu": {"steps": 1500, "depths": [1, 2, 4, 8], "rates": [0.0, 0.02, 0.1, 0.3]},
    "paper": {
        "steps": 10_000,
        "depths": [1, 2, 4, 8, 16, 32],
        "rates": [0.0, 0.005, 0.02, 0.1, 0.3, 0.5],
    },
}


def compare(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    data = load_table(settings["data"], settings["split"])
    x, y, x_held, y_held = hold_out(data, VALIDATION_SHARE)
    train_set = TrainingSet(x, y, workspace.device)
    epochs = math.ceil(settings["steps"] / count_batches(len(y), _BATCH))

    def run(method: str, epochs: int, **model: Json) -> JsonObject:
        options = {"epochs": epochs, "batch_size": _BATCH} | settings.get("fit", {})
        config = {"method": method, "model": model, "fit": options}
        start = workspace.clock()
        fitted = train(train_set, config, seed)
        draws = fastsb.sample(fitted.model, train_set.inputs(x_held), _SAMPLES, seed=0)
        fitted.likelihood.calibrate(draws, train_set.targets(y_held))
        held_out = fitted.likelihood.predictive(draws).log_prob(train_set.targets(y_held)).mean()
        result = model | {"held_out": float(held_out), "seconds": workspace.clock() - start}
        result |= fitted.scores(data.x_test, data.y_test, _SAMPLES)
        return result | (fitted.structure() if method == "adaptive" else {})

    run("adaptive", 1)  # A process's first fit pays for the imports, so this one is not timed.
    cells = [{"depth": d, "p": p} for d in settings["depths"] for p in settings["rates"]]
    return {
        "adaptive": workspace.once("adaptive", lambda: run("adaptive", epochs)),
        "grid": [
            workspace.once(c, functools.partial(run, "mc_dropout", epochs, **c)) for c in cells
        ],
    }


def jobs(preset: str) -> list[Job]:
    grid = _GRIDS["cpu" if preset == "long" else preset]
    listing: Options = {
        "epochs": f"{grid['steps']} steps",
        "trials": 1 + len(grid["depths"]) * len(grid["rates"]),
    }
    listed = [
        Job("sweep", compare, {"data": name, "split": split} | grid, split, label=name, **listing)
        for name in _TABLES[preset]
        for split in range(_SPLITS[preset])
    ]
    alone = {"depths": [], "rates": [], "fit": {"depth_search": True}}
    defaults = [replace(j, settings=j.settings | alone, trials=1, defaults=True) for j in listed]
    return listed + defaults * (preset in WITH_DEFAULTS)
