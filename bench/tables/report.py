"""The study's tables, in Markdown."""

import numpy as np
import pandas as pd

from bench.formatting import table
from bench.tables.data import TEST


def _by_table(runs: pd.DataFrame, key: str) -> pd.DataFrame:
    return runs.pivot_table(key, "table", "method", sort=False)


def _summary(runs: pd.DataFrame) -> str:
    losses, seconds = _by_table(runs, "loss"), _by_table(runs, "seconds")
    parts = {"development": ~losses.index.isin(TEST), "test": losses.index.isin(TEST)}
    header, columns = ["Method"], [[*losses]]
    for name, part in ((name, losses[rows]) for name, rows in parts.items() if rows.any()):
        header += [f"Mean rank, {name}", f"Loss over CatBoost's, {name}"]
        ratios = np.exp(np.log(part.div(part["CatBoost"], axis=0)).mean())
        columns += [part.rank(axis=1).mean().map("{:.2f}".format), ratios.map("{:.3f}".format)]
    columns.append(seconds.sum().map("{:,.0f}".format))
    return table([*header, "Seconds in all"], [[*row] for row in zip(*columns, strict=True)])


def _name(name: str) -> str:
    return f"{name} (test)" if name in TEST else name


def _losses(runs: pd.DataFrame) -> str:
    losses = _by_table(runs, "loss")
    rows = [
        [_name(name), *(f"**{v:.5g}**" if v == own.min() else f"{v:.5g}" for v in own)]
        for name, own in losses.iterrows()
    ]
    return table(["RMSE or log loss", *losses], rows)


def _intervals(runs: pd.DataFrame) -> str:
    covered, scores = _by_table(runs, "coverage"), _by_table(runs, "interval_score")
    ratios = scores["fastsb"] / scores["CatBoost"]
    rows = [
        [_name(name), *(f"{100 * v:.1f}" for v in own), f"{ratios[name]:.3f}"]
        for name, own in covered.iterrows()
    ]
    means = (f"{100 * v:.1f}" for v in covered.mean())
    rows.append(["Mean", *means, f"{np.exp(np.log(ratios).mean()):.3f}"])
    header = [
        "90% intervals",
        *(f"{m} covers, %" for m in covered),
        "Interval score over CatBoost's",
    ]
    return table(header, rows)


def tables(runs: pd.DataFrame) -> str:
    """`runs` has a row for each fit: its method, its table and its scores."""
    return "\n\n".join(part(runs) for part in (_summary, _losses, _intervals))
