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
    scores = {**score_regression(predictive, y), "seconds": seconds}
    if settings["method"] == "fastsb":  # a density, as the others have, even of whole numbers
        predictive = predictive._unbounded()
        scores["log_likelihood"] = predictive.logpdf(y).mean()
    if settings["data"] == "wine":  # no density spike can raise the probability of the whole grade
        above = np.minimum(predictive.sf(y - 0.5), predictive.cdf(y + 0.5))
        beyond = np.minimum(predictive.sf(y + 0.5), predictive.cdf(y - 0.5))
        scores["log_probability"] = np.log(above - beyond).mean()
    return {name: float(value) for name, value in scores.items()}


def job(method: str, name: str, split: int) -> Job:
    settings = {"method": method, "data": name}
    return Job("estimator", _score, settings, split, label=f"{name}, {method}", epochs="default")
