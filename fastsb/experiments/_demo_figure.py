"""The demo's figure: each fit's keep rates, a draw of its masks, and its predictive band."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastsb.datasets import Split
from fastsb.estimators import SBRegressor
from fastsb.estimators.plots import keep_rates, save_figure
from fastsb.experiments import _panels


def _structure(axes: Axes, estimator: SBRegressor, layers: int) -> None:
    """A stored draw of the ensemble that has the most weight."""
    predictor = estimator._predictor
    drawn = predictor.ensembles[int(np.argmax(predictor.weights))].stack.masks[0, 1, :layers]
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
        keep_rates(bars, estimator.keep_rates_[:layers])
        _structure(grid, estimator, layers)
        _band(band, estimator, data)
    axes[2, 0].legend(loc="upper center", ncols=2, frameon=False)
    save_figure(figure, path)
