"""The demo's figure: for each fit, π over a draw of Z over the predictive band."""

import io
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import fastsb.functional as SF
from fastsb._files import write_atomically
from fastsb.datasets import Split, periodic_function
from fastsb.experiments._regression import Regression
from fastsb.nn._sticks import KEPT_FROM
from fastsb.nn._summary import summary

_BLUE = "#2166ac"


def _structure(bars: Axes, grid: Axes, fitted: Regression, layers: int) -> None:
    sticks, number = fitted.model.stack.sticks, np.arange(1, layers + 1)
    generator = torch.Generator().manual_seed(0)
    a, b = sticks.concentrations()
    z = SF.sample_structure(a, b, sticks.width, 1, hard=True, generator=generator).masks[0]
    bars.bar(number, summary(fitted.model).stacks[0].keep_rates[:layers], color=_BLUE)
    bars.axhline(KEPT_FROM, color="grey", linestyle=":", linewidth=1)
    bars.set(xlim=(0.5, layers + 0.5), ylim=(0, 1.05), xticks=[], ylabel="keep rate π")
    extent = (0.5, layers + 0.5, 0, sticks.width)
    grid.imshow(z[:layers].T.numpy(), cmap="Greys", vmin=0, vmax=1.3, aspect="auto", extent=extent)
    grid.vlines(number + 0.5, 0, sticks.width, color="white", linewidth=4)
    grid.set(xticks=number, yticks=[], xlabel="layer", ylabel="one draw of Z\n(live units dark)")


def _band(axes: Axes, fitted: Regression, data: Split) -> None:
    x = np.linspace(-2, 2, 400)
    predictive = fitted.predict(x[:, None])
    lower, upper = predictive.interval(0.9)
    axes.fill_between(x, lower, upper, color=_BLUE, alpha=0.25, linewidth=0, label="90% interval")
    axes.plot(data.x_train[:, 0], data.y_train, ".", color="0.45", markersize=2.5, label="data")
    axes.plot(x, periodic_function(x), "--", color="#b2182b", linewidth=1, label="truth")
    axes.plot(x, predictive.mean, color=_BLUE, linewidth=1.3, label="mean")
    axes.set(xlim=(-2, 2), ylim=(-3, 5.5), xlabel="x", ylabel="y")


def save_figure(path: Path, fits: list[tuple[Split, Regression]]) -> None:
    figure = Figure(figsize=(5 * len(fits), 6.2), layout="constrained")
    axes = figure.subplots(3, len(fits), height_ratios=[1, 1, 2.6], squeeze=False)
    depths = [summary(fitted.model).depth for _, fitted in fits]
    layers = min(max(depths) + 3, fits[0][1].model.stack.max_depth)
    for (bars, grid, band), (data, fitted), depth in zip(axes.T, fits, depths, strict=True):
        bars.set_title(f"{len(data.y_train):,} points: depth {depth}")
        _structure(bars, grid, fitted, layers)
        _band(band, fitted, data)
    axes[2, 0].legend(loc="upper center", ncols=2, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, image.getvalue())
