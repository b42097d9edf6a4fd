"""Figures of the depth and the calibration of any model or fitted estimator."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from fastsb import _checks
from fastsb._files import write_atomically
from fastsb.estimators._base import SBEstimator
from fastsb.nn import MIN_KEEP_RATE, summary
from fastsb.training import GaussianMixture, Prediction, reliability

BLUE, RED = "#2166ac", "#b2182b"


def render(figure: Figure, kind: str = "png") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()


def keep_rates(
    axes: Axes, rates: np.ndarray | Sequence[float], supported: int | None = None
) -> None:
    """Draw the keep rates as bars. The layers after the first `supported` are grey."""
    number = np.arange(1, len(rates) + 1)
    colours = [BLUE if supported is None or k <= supported else "0.7" for k in number]
    axes.bar(number, rates, color=colours)
    axes.axhline(MIN_KEEP_RATE, color="grey", linestyle=":", linewidth=1)
    axes.set(xlim=(0.5, len(rates) + 0.5), ylim=(0, 1.05), xticks=number, ylabel="keep rate π")


def check_figure(path: Path) -> None:
    _checks.choice("the figure's extension", path.suffix.lower(), (".png", ".pdf", ".svg"))


def save_figure(figure: Figure, path: Path) -> None:
    write_atomically(path, render(figure, path.suffix[1:].lower()))


class _Depths(NamedTuple):
    title: str
    rates: np.ndarray | Sequence[float]
    posterior: np.ndarray | Sequence[float]
    supported: int | None = None


def _depth_panels(axes: Sequence[Axes], depths: _Depths) -> None:
    title, rates, posterior, supported = depths
    depth = int((np.asarray(rates) >= MIN_KEEP_RATE).sum())
    keep_rates(axes[0], rates[: depth + 4], supported)
    axes[0].set_title(title, parse_math=False)
    axes[0].set_xlabel("layer")
    axes[1].bar(range(len(posterior[: depth + 7])), posterior[: depth + 7], color=BLUE)
    axes[1].set(title="Depth of a sampled network", xlabel="depth", ylabel="probability")
    axes[1].xaxis.set_major_locator(MaxNLocator(integer=True))


def _depths_of(model: nn.Module | SBEstimator) -> list[_Depths]:
    """Return what `_depth_panels` draws of each stack."""
    if isinstance(model, SBEstimator):
        check_is_fitted(model)
        singles = getattr(model, "estimators_", [model])
        titles = [f"{e.target_.name}: depth" if len(singles) > 1 else "Depth" for e in singles]
        return [
            _Depths(f"{title} {e.depth_}", e.keep_rates_, e.depth_posterior_)
            for title, e in zip(titles, singles, strict=True)
        ]
    panels = []
    for s in summary(model).stacks:
        state = f"depth {s.depth}, {s.supported_depth} supported" if s.trained else "untrained"
        title = f"{s.name or 'stack'}: {state}"
        panels.append(_Depths(title, s.keep_rates, s.depth_posterior, s.supported_depth))
    return panels


def plot_depth(
    model: nn.Module | SBEstimator, path: str | os.PathLike[str] | None = None
) -> Figure:
    """A matplotlib figure of the keep rates and the depth posterior, with a row for each stack.

    Layers that the data do not support are grey; see `fastsb.summary`.

    Args:
        model: Any module with adaptive stacks, or a fitted `SBRegressor` or `SBClassifier`.
        path: A .png, .pdf or .svg file to save it in as well.

    Examples:
        >>> figure = fastsb.plot_depth(fastsb.models.MLP(8), "depth.png")
    """
    if path is not None:
        check_figure(Path(path))
    if not (stacks := _depths_of(model)):
        raise ValueError(
            f"model must hold an adaptive stack, got {type(model).__name__} with none; "
            "fastsb.summary describes SB-LWTA layers"
        )
    figure = Figure(figsize=(9, 3.4 * len(stacks)), layout="constrained")
    for axes, stack in zip(figure.subplots(len(stacks), 2, squeeze=False), stacks, strict=True):
        _depth_panels(axes, stack)
    if path is not None:
        save_figure(figure, Path(path))
    return figure


def plot_reliability(
    predicted: Prediction,
    y: ArrayLike | Tensor,
    path: str | os.PathLike[str] | None = None,
) -> Figure:
    """A matplotlib figure of accuracy against confidence, or of intervals' coverage against their
    level, with the expected calibration error.

    Args:
        predicted, y: As in `fastsb.training.expected_calibration_error`.
        path: A .png, .pdf or .svg file to save it in as well.

    Examples:
        >>> figure = fastsb.plot_reliability(torch.randn(50, 3).softmax(1), torch.randint(3, (50,)))
    """
    if path is not None:
        check_figure(Path(path))
    points, regression = reliability(predicted, y), isinstance(predicted, GaussianMixture)
    figure = Figure(figsize=(4.6, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    if not regression:
        axes.bar(points.stated, points.weights, 0.03, color="0.85", label="share of the rows")
        axes.legend(frameon=False)
    axes.plot(points.stated, points.observed, ".-", color=BLUE)
    names = ("level", "coverage") if regression else ("stated probability", "observed frequency")
    axes.set(title=f"ECE {points.error():.2%}", xlabel=names[0], ylabel=names[1])
    if path is not None:
        save_figure(figure, Path(path))
    return figure
