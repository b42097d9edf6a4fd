"""One fit on one table."""

import time
import warnings
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

from bench.tables import data
from bench.tables.methods import FORECASTERS, LEVELS, METHODS
from fastsb.experiments.runner import Job, JobState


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
    return {name: float(value) for name, value in scores.items()}


def score_forecast(
    settings: dict[str, Any], seed: int, _: JobState | None = None
) -> dict[str, float]:
    """Score 19 quantiles of a regression.

    The CRPS is twice their mean pinball loss. The interval score is Gneiting and Raftery's: the
    width at 90%, and 20 for each unit that it misses by. The miscalibration is the largest gap
    between a level and the share of the rows below its quantile, where a tie counts either way.
    """
    x, y, x_test, y_test = data.load(settings["table"], seed)
    with warnings.catch_warnings(action="ignore"):
        forecast = FORECASTERS[settings["method"]](x, y, x_test, seed)
        logs = None if forecast.logpdf is None else forecast.logpdf(y_test)
    quantiles = forecast.quantiles.clip(0 if y.min() >= 0 else None)
    quantiles = quantiles if (y % 1).any() else quantiles.round()
    gaps, (lower, upper) = y_test[:, None] - quantiles, quantiles[:, [0, -1]].T
    missed = np.abs(y_test - y_test.clip(lower, upper))
    scores = {
        "crps": 2 * np.maximum(LEVELS * gaps, (LEVELS - 1) * gaps).mean(),
        "interval_score": np.mean(upper - lower + missed / LEVELS[0]),
        "coverage": np.mean(missed == 0),
        "miscalibration": np.r_[0, (gaps < 0).mean(0) - LEVELS, LEVELS - (gaps <= 0).mean(0)].max(),
    }
    scores |= {} if logs is None else {"log_likelihood": logs.mean()}
    return {name: float(value) for name, value in scores.items()}


def forecast_job(method: str, table: str, seed: int) -> Job:
    settings = {"method": method, "table": table}
    return Job(
        "forecasts", score_forecast, settings, seed, label=f"{table}, {method}", epochs="default"
    )


def job(method: str, table: str, seed: int) -> Job:
    settings = {"method": method, "table": table}
    return Job("tables", score, settings, seed, label=f"{table}, {method}", epochs="default")
