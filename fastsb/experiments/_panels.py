"""The demo's figure, and the panels of it that the studies' figures share."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fastsb.datasets import Split, periodic_function
from fastsb.estimators import SBRegressor
from fastsb.estimators.plots import BLUE, RED, keep_rates, save_figure


def structure(axes: Axes, z: np.ndarray) -> None:
    """`z` is (layers, units)."""
    number, extent = np.arange(1, len(z) + 1), (0.5, len(z) + 0.5, 0, z.shape[1])
    axes.imshow(z.T, "Greys", vmin=0, vmax=1.3, aspect="auto", extent=extent, interpolation="none")
    axes.vlines(number + 0.5, 0, z.shape[1], color="white", linewidth=4)
    axes.set(xticks=number, yticks=[], xlabel="layer", ylabel="one draw of Z\n(live units dark)")


def band(
    axes: Axes, data: Split, x: np.ndarray, lower: ArrayLike, mean: ArrayLike, upper: ArrayLike
) -> None:
    """Over the periodic function and its training rows."""
    axes.fill_between(x, lower, upper, color=BLUE, alpha=0.25, linewidth=0, label="90% interval")
    size = 2.5 if len(data.y_train) > 30 else 7
    axes.plot(data.x_train[:, 0], data.y_train, ".", color="0.45", markersize=size, label="data")
    axes.plot(x, periodic_function(x), "--", color=RED, linewidth=1, label="truth")
    axes.plot(x, mean, color=BLUE, linewidth=1.3, label="mean")
    axes.set(xlim=(-2, 2), ylim=(-2.5, 4), xlabel="x", ylabel="y")


def _structure(axes: Axes, estimator: SBRegressor, layers: int) -> None:
    """A stored draw of the ensemble that has the most weight."""
    predictor = estimator._predictor
    drawn = predictor.ensembles[int(np.argmax(predictor.weights))].stack.masks[0, 1, :layers]
    structure(axes, np.pad(drawn, ((0, layers - len(drawn)), (0, 0))))


def _band(axes: Axes, estimator: SBRegressor, data: Split) -> None:
    x = np.linspace(-2, 2, 400)
    rows = pd.DataFrame(x, columns=estimator.feature_names_in_)
    lower, upper = estimator.predict_interval(rows).T
    band(axes, data, x, lower, estimator.predict(rows), upper)


def save_demo(path: Path, fits: list[tuple[Split, SBRegressor]]) -> None:
    """For each fit of the periodic function, π over a draw of Z over the predictive band."""
    figure = Figure(figsize=(5 * len(fits), 6.2), layout="constrained")
    axes = figure.subplots(3, len(fits), height_ratios=[1, 1, 2.6], squeeze=False)
    layers = min(max(estimator.depth_ for _, estimator in fits) + 3, fits[0][1].max_depth)
    for (bars, grid, below), (data, estimator) in zip(axes.T, fits, strict=True):
        bars.set_title(f"{len(data.y_train):,} points: depth {estimator.depth_}")
        keep_rates(bars, estimator.keep_rates_[:layers])
        _structure(grid, estimator, layers)
        _band(below, estimator, data)
    axes[2, 0].legend(loc="upper center", ncols=2, frameon=False)
    save_figure(figure, path)
