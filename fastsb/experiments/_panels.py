"""The panels that the demo's figure and the studies' figures share."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from fastsb.datasets import Split, periodic_function
from fastsb.estimators.plots import BLUE, RED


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
