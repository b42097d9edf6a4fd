"""One fit on one table."""

import time
import warnings
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

from bench.tables import data
from bench.tables.methods import METHODS, conformal_reach
from fastsb._metrics import LEVEL
from fastsb.experiments.runner import Job, JobState


def _interval_scores(bounds: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """The interval score is Gneiting and Raftery's: the width, and 2 / α for each unit missed."""
    missed = np.abs(y - np.clip(y, *bounds.T))
    score = np.ptp(bounds, axis=1) + 2 / (1 - LEVEL) * missed
    return {"coverage": np.mean(missed == 0), "interval_score": score.mean()}


def score(settings: dict[str, Any], seed: int, _: JobState | None = None) -> dict[str, float]:
    """The seconds are the processor's, for the fit and the prediction."""
    method, classify = settings["method"], settings["table"] in data.CLASSIFICATIONS
    x, y, x_test, y_test = data.load(settings["table"], seed)
    model, start = METHODS[method](x, classify, seed), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        model.fit(x, y)
        predicted = (model.predict_proba if classify else model.predict)(x_test)
        scores = {"seconds": time.process_time() - start}
        scores["loss"] = (log_loss if classify else root_mean_squared_error)(y_test, predicted)
        if method == "fastsb" and not classify:
            scores |= _interval_scores(model.predict_interval(x_test, LEVEL), y_test)
        elif method == "CatBoost" and not classify:
            bounds = predicted[:, None] + conformal_reach(model, x, y)
            scores |= _interval_scores(bounds.clip(0 if y.min() >= 0 else None), y_test)
    return {name: float(value) for name, value in scores.items()}


def job(method: str, table: str, seed: int) -> Job:
    settings = {"method": method, "table": table}
    return Job("tables", score, settings, seed, label=f"{table}, {method}", epochs="default")
