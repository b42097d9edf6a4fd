"""The demo's figure, and the panels of it that the studies' figures share."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fastsb.datasets import Split, periodic_function
from fastsb.estimators.plots import BLUE, RED, keep_rates, save_figure
from fastsb.experiments.studies.fitting import Fitted
from fastsb.nn import StackSummary

_DEMO_LIMIT = 2.6  # The data end at 2.


def structure(axes: Axes, z: np.ndarray) -> None:
    """Draw the masks `z` (layers, units) as a grid."""
    number, extent = np.arange(1, len(z) + 1), (0.5, len(z) + 0.5, 0, z.shape[1])
    axes.imshow(z.T, "Greys", vmin=0, vmax=1.3, aspect="auto", extent=extent, interpolation="none")
    axes.vlines(number + 0.5, 0, z.shape[1], color="white", linewidth=4)
    axes.set(xticks=number, yticks=[], xlabel="layer", ylabel="one draw of Z\n(live units dark)")


def band(
    axes: Axes, data: Split, x: np.ndarray, lower: ArrayLike, mean: ArrayLike, upper: ArrayLike
) -> None:
    """Draw the predictive band over the periodic function and its training rows."""
    axes.fill_between(x, lower, upper, color=BLUE, alpha=0.25, linewidth=0, label="90% interval")
    size = 2.5 if len(data.y_train) > 30 else 7
    axes.plot(data.x_train[:, 0], data.y_train, ".", color="0.45", markersize=size, label="data")
    axes.plot(x, periodic_function(x), "--", color=RED, linewidth=1, label="truth")
    axes.plot(x, mean, color=BLUE, linewidth=1.3, label="mean")
    axes.set(xlim=(-2, 2), ylim=(-2.5, 4), xlabel="x", ylabel="y")


def save_demo(path: Path, data: Split, fitted: Fitted, stacks: Mapping[int, StackSummary]) -> None:
    """Draw an ensemble's band on the periodic function, over the keep rates of some other fits.

    Args:
        stacks: The stacks to draw, keyed by the number of their training rows.
    """
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    axes = figure.subplot_mosaic(
        [["band"] * len(stacks), [*map(str, stacks)]], height_ratios=[2, 1]
    )
    x, units = np.linspace(-_DEMO_LIMIT, _DEMO_LIMIT, 500), fitted.train_set
    predicted = fitted.predict(x[:, None], 100)
    lower, upper = predicted.interval(0.9)
    curves = (
        units.centre + units.scale * curve.numpy() for curve in (lower, predicted.mean, upper)
    )
    band(axes["band"], data, x, *curves)
    title = "An ensemble's band widens where there are no data"
    axes["band"].set(xlim=(-_DEMO_LIMIT, _DEMO_LIMIT), ylim=(-4, 5), title=title)
    axes["band"].legend(loc="upper center", ncols=4, frameon=False)
    layers = max(stack.depth for stack in stacks.values()) + 2
    for rows, stack in stacks.items():
        keep_rates(axes[str(rows)], [*stack.keep_rates[:layers]], stack.supported_depth)
        title = f"{rows:,} rows of a noisy table: depth {stack.depth}"
        axes[str(rows)].set(title=title, xlabel="layer")
    save_figure(figure, path)
