"""The study's tables, in Markdown."""

import numpy as np
import pandas as pd

from bench.formatting import table
from bench.tables.data import TEST


def _by_table(runs: pd.DataFrame, key: str) -> pd.DataFrame:
    return runs.pivot_table(key, "table", "method", sort=False)


def _geometric_mean(ratios: pd.DataFrame) -> pd.Series:
    return np.exp(np.log(ratios).mean())


def _summary(runs: pd.DataFrame) -> str:
    losses, seconds = _by_table(runs, "loss"), _by_table(runs, "seconds")
    ratios, is_test = losses.div(losses["CatBoost"], axis=0), losses.index.isin(TEST)
    columns = {
        "Tables": losses.count().map(str),
        "Loss over CatBoost's, development": _geometric_mean(ratios[~is_test]).map("{:.3f}".format),
        "Loss over CatBoost's, test": _geometric_mean(ratios[is_test]).map("{:.3f}".format),
        "Seconds in all": seconds.sum().map("{:,.0f}".format),
        "Tables where it is quicker than CatBoost": seconds.lt(seconds["CatBoost"], axis=0)
        .sum()
        .map(str),
    }
    rows = pd.DataFrame(columns).replace("nan", "").reset_index().to_numpy().tolist()
    return table(["Method", *columns], rows)


def _name(name: str) -> str:
    return f"{name} (test)" if name in TEST else name


def _losses(runs: pd.DataFrame) -> str:
    losses = _by_table(runs, "loss")
    rows = [
        [
            _name(name),
            *(f"**{v:.5g}**" if v == own.min() else f"{v:.5g}".replace("nan", "") for v in own),
        ]
        for name, own in losses.iterrows()
    ]
    return table(["RMSE or log loss", *losses], rows)


def _forecasts(runs: pd.DataFrame) -> str:
    columns = {}
    for key, name in (("crps", "CRPS"), ("interval_score", "Interval score")):
        scores = _by_table(runs, key)
        ratios = scores.div(scores.drop(columns="fastsb").min(axis=1), axis=0)
        columns[f"{name} over the better rival's"] = _geometric_mean(ratios).map("{:.3f}".format)
    logs = _by_table(runs, "log_likelihood")
    gains = logs.sub(logs["NGBoost"], axis=0).median()
    columns["Log-likelihood less NGBoost's, median"] = gains.map("{:+.2f}".format)
    columns["90% coverage, %"] = (100 * _by_table(runs, "coverage").mean()).map("{:.1f}".format)
    worst = 100 * _by_table(runs, "miscalibration")
    columns["Worst quantile's error, points: mean"] = worst.mean().map("{:.1f}".format)
    columns["Largest"] = worst.max().map("{:.1f}".format)
    frame = pd.DataFrame(columns).reindex(worst.columns).fillna("")
    return table(["Method", *columns], frame.reset_index().to_numpy().tolist())


def tables(fits: pd.DataFrame, forecasts: pd.DataFrame) -> str:
    """Each frame has a row for each run: its method, its table and its scores."""
    return "\n\n".join([_summary(fits), _losses(fits), _forecasts(forecasts)])
