"""Supplement C.1: the periodic function at three sizes, against dropout at the inferred depth."""

import functools
from typing import Any

from fastsb.datasets import periodic
from fastsb.experiments.runner import Job, Workspace
from fastsb.experiments.studies import _synthetic
from fastsb.experiments.studies._fitting import Problem, Recipe, train
from fastsb.experiments.studies._synthetic import SAMPLES, SIZES, WIDTH

_RATES = [0.2, 0.4, 0.6, 0.8]
_VALIDATION_ROWS, _VALIDATION_SEEDS = 500, 1_000_000


def against_dropout(settings: dict[str, Any], seed: int, space: Workspace) -> dict[str, Any]:
    """Dropout's rate is chosen on fresh rows, which the adaptive network does not get."""
    ours = space.once("adaptive", lambda: _synthetic.fit_adaptive(settings, seed, space))
    data = _synthetic.generate(settings["data"])
    problem = Problem(data.x_train, data.y_train, space.device)
    held_out = periodic(_VALIDATION_ROWS, seed=_VALIDATION_SEEDS + seed)
    layers = max(ours["depth"], 2)  # with the input layer

    def dropout(p: float) -> dict[str, Any]:
        model = {"width": WIDTH, "depth": layers - 1, "p": p}
        fitted = train(problem, settings["recipe"] | {"method": "mc_dropout", "model": model}, seed)
        result: dict[str, Any] = {"p": p, "depth": layers, "live_units": layers * WIDTH}
        result["held_out"] = fitted.scores(*held_out, SAMPLES)["log_likelihood"]
        result |= fitted.scores(data.x_test, data.y_test, SAMPLES)
        result |= _synthetic.evidence(fitted, layers * WIDTH)
        return result | ({"band": _synthetic.band(fitted)} if settings["keep"] else {})

    tried = [space.once(p, functools.partial(dropout, p)) for p in settings["rates"]]
    return {"adaptive": ours, "dropout": max(tried, key=lambda result: result["held_out"])}


def _job(recipe: Recipe, rows: int, seed: int) -> Job:
    settings = {"data": {"rows": rows, "seed": seed}, "recipe": recipe, "rates": _RATES}
    settings["keep"] = [] if seed else ["picture"]
    cost = str(recipe["fit"]["epochs"]), 1 + len(_RATES)
    return Job("periodic", against_dropout, settings, seed, f"{rows} points", *cost)


def jobs(preset: str) -> list[Job]:
    cases = [(rows, seed) for rows in SIZES for seed in _synthetic.seeds(preset, 5)]
    return _synthetic.with_follow_up(preset, lambda recipe: [_job(recipe, *c) for c in cases])
