"""The demo's figure, and the panels of it that the studies' figures share."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fastsb.datasets import Split, periodic_function
from fastsb.estimators.plots import BLUE, RED, keep_rates, save_figure
from fastsb.experiments.studies.fitting import Fitted
from fastsb.nn import inference, summary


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


class PeriodicFit(NamedTuple):
    data: Split
    fitted: Fitted


def _band(axes: Axes, data: Split, fitted: Fitted) -> None:
    x, units = np.linspace(-2, 2, 400), fitted.train_set
    predicted = fitted.predict(x[:, None], 100)
    lower, upper = predicted.interval(0.9)
    curves = lower, predicted.mean, upper
    band(axes, data, x, *(units.centre + units.scale * curve.numpy() for curve in curves))


def save_demo(path: Path, fits: list[PeriodicFit]) -> None:
    """For each fit of the periodic function, π over a draw of Z over the predictive band."""
    figure = Figure(figsize=(5 * len(fits), 6.2), layout="constrained")
    axes = figure.subplots(3, len(fits), height_ratios=[1, 1, 2.6], squeeze=False)
    stacks = [summary(fit.fitted.model).stacks[0] for fit in fits]
    layers = max(stack.depth for stack in stacks) + 2
    for (bars, grid, below), (data, fitted), stack in zip(axes.T, fits, stacks, strict=True):
        bars.set_title(f"{len(data.y_train):,} points: depth {stack.depth}")
        keep_rates(bars, [*stack.keep_rates[:layers]], stack.supported_depth)
        with inference(fitted.model, torch.Generator().manual_seed(0)):
            structure(grid, fitted.model.stack.sticks(1)[0, :layers].numpy())
        _band(below, data, fitted)
    axes[2, 0].legend(loc="upper center", ncols=2, frameon=False)
    save_figure(figure, path)
