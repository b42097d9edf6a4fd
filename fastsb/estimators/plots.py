"""Figures of fitted estimators: their depth and their calibration."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastsb import _checks
from fastsb._files import write_atomically
from fastsb._metrics import confidence_bins, coverage
from fastsb.estimators._base import SBEstimator
from fastsb.nn import MIN_KEEP_RATE

BLUE, RED = "#2166ac", "#b2182b"


def render(figure: Figure, kind: str = "png") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()


def keep_rates(axes: Axes, rates: np.ndarray | list[float]) -> None:
    number = np.arange(1, len(rates) + 1)
    axes.bar(number, rates, color=BLUE)
    axes.axhline(MIN_KEEP_RATE, color="grey", linestyle=":", linewidth=1)
    axes.set(xlim=(0.5, len(rates) + 0.5), ylim=(0, 1.05), xticks=number, ylabel="keep rate π")


def check_figure(path: Path) -> None:
    _checks.choice("the figure's extension", path.suffix.lower(), (".png", ".pdf", ".svg"))


def save_figure(figure: Figure, path: Path) -> None:
    write_atomically(path, render(figure, path.suffix[1:].lower()))


def _reliability(probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """The mean confidence and the accuracy, within each of the ECE's bins that has rows."""
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == y
    bins = confidence_bins(torch.from_numpy(confidence)).numpy()
    total = np.bincount(bins, weights)
    return [
        np.bincount(bins, weights * v)[total > 0] / total[total > 0] for v in (confidence, correct)
    ]


def _calibration(axes: Axes, predicted: dict[str, Any], y: np.ndarray, weights: np.ndarray) -> None:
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


def save_evaluation(
    path: Path,
    estimator: SBEstimator,
    predicted: dict[str, Any],
    *,
    y: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`predicted` has each model's distribution, or its class probabilities."""
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    calibration, rates, depths = figure.subplots(1, 3)
    _calibration(calibration, predicted, y, weights)
    keep_rates(rates, estimator.keep_rates_[: estimator.depth_ + 4])
    rates.set(title=f"Depth {estimator.depth_}", xlabel="layer")
    posterior = estimator.depth_posterior_[: estimator.depth_ + 7]
    depths.bar(range(len(posterior)), posterior, color=BLUE)
    depths.set(title="Depth of a sampled network", xlabel="depth", ylabel="probability")
    save_figure(figure, path)
