"""Figures of fitted estimators: their depth, their calibration and their predictive band."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastsb import _checks
from fastsb._files import write_atomically
from fastsb._metrics import confidence_bins, coverage
from fastsb.datasets import Split
from fastsb.estimators import SBRegressor
from fastsb.estimators._base import SBEstimator
from fastsb.experiments import _panels
from fastsb.experiments._evaluation import Evaluation
from fastsb.experiments._panels import BLUE, RED


def check_figure(path: Path) -> None:
    _checks.choice("the figure's extension", path.suffix.lower(), (".png", ".pdf", ".svg"))


def _save(figure: Figure, path: Path) -> None:
    write_atomically(path, _panels.render(figure, path.suffix[1:].lower()))


def _structure(axes: Axes, estimator: SBEstimator, layers: int) -> None:
    """A stored draw of the ensemble that has the most weight."""
    predictor = estimator._predictor
    drawn = predictor.ensembles[int(np.argmax(predictor.weights))].masks[0, 1, :layers]  # type: ignore[index]
    _panels.structure(axes, np.pad(drawn, ((0, layers - len(drawn)), (0, 0))))


def _band(axes: Axes, estimator: SBRegressor, data: Split) -> None:
    x = np.linspace(-2, 2, 400)
    rows = pd.DataFrame(x, columns=estimator.feature_names_in_)
    lower, upper = estimator.predict_interval(rows).T
    _panels.band(axes, data, x, lower, estimator.predict(rows), upper)


def save_demo(path: Path, fits: list[tuple[Split, SBRegressor]]) -> None:
    """For each fit of the periodic function, π over a draw of Z over the predictive band."""
    figure = Figure(figsize=(5 * len(fits), 6.2), layout="constrained")
    axes = figure.subplots(3, len(fits), height_ratios=[1, 1, 2.6], squeeze=False)
    layers = min(max(estimator.depth_ for _, estimator in fits) + 3, fits[0][1].max_depth)
    for (bars, grid, band), (data, estimator) in zip(axes.T, fits, strict=True):
        bars.set_title(f"{len(data.y_train):,} points: depth {estimator.depth_}")
        _panels.keep_rates(bars, estimator.keep_rates_[:layers])
        _structure(grid, estimator, layers)
        _band(band, estimator, data)
    axes[2, 0].legend(loc="upper center", ncols=2, frameon=False)
    _save(figure, path)


def _reliability(probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """The mean confidence and the accuracy, within each of the ECE's bins that has rows."""
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == y
    bins = confidence_bins(torch.from_numpy(confidence)).numpy()
    total = np.bincount(bins, weights)
    return [
        np.bincount(bins, weights * v)[total > 0] / total[total > 0] for v in (confidence, correct)
    ]


def _calibration(axes: Axes, evaluation: Evaluation) -> None:
    y, weights, predicted = evaluation
    levels = np.r_[np.arange(1, 20) / 20, 0.99]
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    for (name, p), colour in zip(predicted.items(), (BLUE, "0.45", RED), strict=False):
        if evaluation.classifies:
            points = _reliability(p, y, weights)
        else:
            points = [levels, np.array([coverage(p, y, level, weights) for level in levels])]
        axes.plot(*points, ".-", color=colour, label=name.replace("_", " "))
    names = ("confidence", "accuracy") if evaluation.classifies else ("level", "coverage")
    axes.set(title="Calibration", xlabel=names[0], ylabel=names[1])
    axes.legend(frameon=False)


def save_evaluation(path: Path, estimator: SBEstimator, evaluation: Evaluation) -> None:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    calibration, rates, depths = figure.subplots(1, 3)
    _calibration(calibration, evaluation)
    _panels.keep_rates(rates, estimator.keep_rates_[: estimator.depth_ + 4])
    rates.set(title=f"Depth {estimator.depth_}", xlabel="layer")
    posterior = estimator.depth_posterior_[: estimator.depth_ + 7]
    depths.bar(range(len(posterior)), posterior, color=BLUE)
    depths.set(title="Depth of a sampled network", xlabel="depth", ylabel="probability")
    _save(figure, path)
