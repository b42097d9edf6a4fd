"""The figure that `evaluate` draws."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from fastsb._metrics import LEVEL, coverage, reliability_bins
from fastsb._types import Options
from fastsb.estimators._explanation import part_names
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators.plots import BLUE, RED, _depth_panels, _depths_of, save_figure
from fastsb.tabular import Table, as_text

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

    Estimator = SBClassifier | SBRegressor

_MOST_POINTS, _MOST_BARS, _MOST_LABELS, _LONGEST_NAME = 3000, 12, 12, 24
_EXPLAINED_ROWS, _MOST_EFFECTS, _MOST_LEVELS = 300, 4, 8


def _reliability(probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return the mean confidence and the accuracy, within each of the ECE's bins that has rows."""
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == y
    columns = (torch.tensor(v, dtype=torch.float64) for v in (confidence, correct, weights))
    return [*reliability_bins(*columns)[:2].numpy()]


def _calibration(axes: Axes, predicted: Options, y: np.ndarray, weights: np.ndarray) -> None:
    classifies = isinstance(predicted["fastsb"], np.ndarray)
    levels = np.r_[np.arange(1, 20) / 20, 0.99]
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    for (name, p), colour in zip(predicted.items(), (BLUE, "0.45", RED), strict=False):
        if classifies:
            points = _reliability(p, y, weights)
        else:
            points = [levels, np.array([coverage(p, y, level, weights) for level in levels])]
        axes.plot(*points, ".-", color=colour, label=name.replace("_", " "))
    names = ("confidence", "accuracy") if classifies else ("level", "coverage")
    axes.set(title="Calibration", xlabel=names[0], ylabel=names[1])
    axes.legend(frameon=False)


def _of_numbers(axes: Sequence[Axes], predictive: PredictiveDistribution, y: np.ndarray) -> None:
    shown = slice(None, None, -(-len(y) // _MOST_POINTS))
    mean, lower, upper, y = (v[shown] for v in (predictive.mean(), *predictive.interval(LEVEL), y))
    inside = (lower <= y) & (y <= upper)
    for rows, colour, label in ((inside, BLUE, "within"), (~inside, RED, "outside")):
        style: Options = {"s": 8, "color": colour, "alpha": 0.5, "linewidths": 0}
        axes[0].scatter(mean[rows], y[rows], label=f"{label} the 90% interval", **style)
        axes[1].scatter(mean[rows], (y - mean)[rows], **style)
    axes[0].axline((mean[0], mean[0]), slope=1, linestyle=":", color="grey", linewidth=1)
    axes[0].set(title="Predicted against actual", xlabel="predicted", ylabel="actual")
    axes[0].legend(frameon=False)
    axes[1].axhline(0, linestyle=":", color="grey", linewidth=1)
    axes[1].set(title="Residuals", xlabel="predicted", ylabel="actual - predicted")


def _of_classes(
    axes: Sequence[Axes], classes: np.ndarray, confusion: np.ndarray, residuals: np.ndarray
) -> None:
    shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1e-300)
    axes[0].imshow(shares, cmap="Blues", vmin=0, vmax=1.4, aspect="auto")
    axes[0].set(title="Predicted against actual", xlabel="predicted", ylabel="actual")
    if len(classes) <= _MOST_LABELS:
        labels = [*(as_text(label)[:_LONGEST_NAME] for label in classes), "(another)"]
        axes[0].set_xticks(range(len(classes)), labels[:-1], parse_math=False, rotation=30)
        axes[0].set_yticks(range(len(confusion)), labels[: len(confusion)], parse_math=False)
        for (row, column), count in np.ndenumerate(confusion):
            axes[0].text(column, row, f"{count:,.0f}", ha="center", va="center", size="small")
    axes[1].hist(residuals, np.linspace(0, 1, 21).tolist(), color=BLUE)
    axes[1].set(title="Residuals", xlabel="1 - the actual class's probability", ylabel="rows")


def _importance(axes: Axes, estimator: "Estimator") -> None:
    axes.set(title="Importance", xlabel="share of the held-out loss that blanking adds")
    if (shares := getattr(estimator, "feature_importances_", None)) is None:
        axes.text(0.5, 0.5, "not stored with this model", ha="center")
        return
    ranked = shares.argsort()[-_MOST_BARS:]
    axes.barh(range(len(ranked)), shares[ranked], color=BLUE)
    names = [estimator.columns_[i].name[:_LONGEST_NAME] for i in ranked]
    axes.set_yticks(range(len(ranked)), names, parse_math=False)


def _effects(figure: SubFigure, estimator: "Estimator", table: Table) -> None:
    """Plot the contribution of each of the main columns against its value."""
    step = -(-len(table) // _EXPLAINED_ROWS)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The scoring has warned.
        effects = estimator.explain(table := table.filter(np.arange(len(table)) % step == 0))
    x, used = estimator._read(table), [column for column in estimator.columns_ if column.used]
    cycles = estimator._predictor.encoder.layout.cycles
    values = [*x.T, *(x[:, k] % period for k, period in cycles)]
    parts = part_names(estimator._predictor, used)
    sizes = [-effects.loc[:, effects.columns == name].std().max() for _, name in parts]
    label = "log-odds" if hasattr(estimator, "classes_") else "contribution"
    for axes, k in zip(
        figure.subplots(1, _MOST_EFFECTS, sharey=True),
        [*np.argsort(sizes), *[None] * _MOST_EFFECTS],
        strict=False,
    ):
        if k is None:
            axes.set_axis_off()
            continue
        (position, name), column_effects = parts[k], values[k]
        column, effect = used[position], effects.loc[:, effects.columns == name].to_numpy()[:, 0]
        if column.levels:
            codes, counts = np.unique(column_effects.astype(int), return_counts=True)
            shown = codes[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]]
            names = [
                ("(rare)", *column.levels)[code][: _LONGEST_NAME // 2] or "(blank)"
                for code in shown
            ]
            axes.set_xticks(range(len(shown)), names, parse_math=False, rotation=30)
            rows, column_effects = np.nonzero(column_effects[:, None] == shown)
            effect = effect[rows]
        elif k < len(used) and column.kind == "date":
            column_effects = pd.to_datetime(column_effects, unit="D", errors="coerce").to_numpy()
            axes.tick_params("x", labelrotation=30)
        elif k >= len(used) and cycles[k - len(used)][1] == 7:
            column_effects = (column_effects + 3) % 7  # 1 January 1970 was a Thursday.
            axes.set_xticks(range(7), ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
        axes.scatter(column_effects, effect, s=8, color=BLUE, alpha=0.5, linewidths=0)
        axes.axhline(0, linestyle=":", color="grey", linewidth=1)
        axes.set_title(f"Effect of {name[:_LONGEST_NAME]}", parse_math=False)
    figure.axes[0].set_ylabel(label)


def save_evaluation(
    path: Path,
    estimator: "Estimator",
    predicted: Options,
    *,
    table: Table,
    y: np.ndarray,
    weights: np.ndarray,
    confusion: list[list[float]] | None,
) -> None:
    """Draw and save the figure.

    `predicted` holds each model's distribution, or its class probabilities.
    """
    explains = estimator._predictor.reference is not None and any(
        c.used for c in estimator.columns_
    )
    figure = Figure(figsize=(14, 11.8 if explains else 8.4), layout="constrained")
    checks: Figure | SubFigure = figure
    if explains:
        checks, effects = figure.subfigures(2, height_ratios=[8.4, 3.4], squeeze=False)[:, 0]
        _effects(effects, estimator, table)
    (*errors, calibration), (importance, *depths) = checks.subplots(2, 3)
    if confusion is None:
        _of_numbers(errors, predicted["fastsb"], y)
    else:
        residuals = 1 - predicted["fastsb"][np.arange(len(y)), y]
        _of_classes(errors, estimator.classes_, np.array(confusion), residuals)
    _calibration(calibration, {k: p for k, p in predicted.items() if k != "constant"}, y, weights)
    _importance(importance, estimator)
    _depth_panels(depths, _depths_of(estimator)[0])
    save_figure(figure, path)
