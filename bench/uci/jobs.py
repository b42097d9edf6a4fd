"""One fit on one split."""

import time
from typing import Any

import numpy as np

from bench.uci.methods import METHODS
from fastsb._metrics import score_regression
from fastsb.datasets import load_uci
from fastsb.experiments.runner import Job, JobState


def _score(settings: dict[str, Any], split: int, _: JobState) -> dict[str, float]:
    data, start = load_uci(settings["data"], split), time.perf_counter()
    predict = METHODS[settings["method"]](data.x_train, data.y_train, split)
    seconds, predictive, y = time.perf_counter() - start, predict(data.x_test), data.y_test
    is_fastsb = settings["method"] == "fastsb"
    predictive = predictive._allowing(y) if is_fastsb else predictive
    scores = {**score_regression(predictive, y), "seconds": seconds}
    if is_fastsb:  # The rivals have densities, so the rounding and the ends are left out.
        scores["log_likelihood"] = predictive._log_density(y).mean()
    if settings["data"] == "wine":  # A spike in a density cannot inflate a grade's probability.
        above = np.minimum(predictive.sf(y - 0.5), predictive.cdf(y + 0.5))
        beyond = np.minimum(predictive.sf(y + 0.5), predictive.cdf(y - 0.5))
        scores["log_probability"] = np.log(above - beyond).mean()
    return {name: float(value) for name, value in scores.items()}


def job(method: str, name: str, split: int) -> Job:
    settings = {"method": method, "data": name}
    return Job("estimator", _score, settings, split, label=f"{name}, {method}", epochs="default")
