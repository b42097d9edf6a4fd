"""Scores of predictions. Each is a mean over the rows, with weights if there are any."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

LEVEL = 0.9  # The score "coverage" refers to intervals of this level.
_BINS, _CRPS_LEVELS, _CELLS = 15, 256, 1 << 16


class Distribution(Protocol):
    """One distribution for each row, with the methods of a frozen SciPy distribution."""

    def mean(self) -> np.ndarray: ...
    def logpdf(self, y: ArrayLike, /) -> np.ndarray: ...
    def ppf(self, q: ArrayLike, /) -> np.ndarray: ...
    def interval(self, confidence: float, /) -> tuple[np.ndarray, np.ndarray]: ...


class ClassScores(NamedTuple):
    error: float
    log_likelihood: float
    ece: float


def moments(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """Return the mean and the standard deviation, even if the squares would overflow float64."""
    size = float(np.abs(values).max()) or 1.0
    centre = np.average(values / size, weights=weights)
    return size * centre, size * np.sqrt(np.average((values / size - centre) ** 2, weights=weights))


def confidence_bins(confidence: Tensor) -> Tensor:
    return ((confidence * _BINS).ceil().long() - 1).clamp(0, _BINS - 1)


def reliability_bins(confidence: Tensor, correct: Tensor, weights: Tensor) -> Tensor:
    """Return (3, bins): the mean confidence, the accuracy and the share of the rows in each bin
    that has any.
    """
    bins = confidence_bins(confidence)
    sums = torch.stack([torch.bincount(bins, v * weights) for v in (confidence, correct, 1)])
    sums = sums[:, sums[2] > 0]
    return sums / torch.stack([sums[2], sums[2], weights.sum().expand_as(sums[2])])


def calibration_gaps(confidence: Tensor, correct: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the sum of accuracy less confidence in each bin."""
    return torch.bincount(confidence_bins(confidence), (correct - confidence) * weights, _BINS)


def class_scores(log_probs: Tensor, y: Tensor, weights: Tensor | None = None) -> ClassScores:
    """Score checked log probabilities (rows, classes) and labels (rows,).

    The expected calibration error is the gap between accuracy and confidence within each of 15
    equal bins of confidence, averaged over the rows.
    """
    best, guess = log_probs.double().max(1)
    confidence, correct = best.exp(), (guess == y).double()
    weights = torch.ones_like(best) if weights is None else weights
    gaps = calibration_gaps(confidence, correct, weights)
    terms = 1 - correct, log_probs.double().gather(1, y[:, None])[:, 0]
    sums = *((term * weights).sum() for term in terms), gaps.abs().sum()
    return ClassScores(*(float(total / weights.sum()) for total in sums))


def score_classes(
    probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    """Score class probabilities. The Brier score sums over the classes, so it runs from 0 to 2."""
    log_probs = torch.tensor(probabilities).clamp(min=1e-15).log()
    shares = None if weights is None else torch.tensor(weights)
    scores = class_scores(log_probs, torch.tensor(y), shares)
    brier = np.square(probabilities).sum(1) - 2 * probabilities[np.arange(len(y)), y] + 1
    return {
        "accuracy": 1 - scores.error,
        "log_likelihood": scores.log_likelihood,
        "brier": float(np.average(brier, weights=weights)),
        "ece": scores.ece,
    }


def coverage(
    predictive: Distribution, y: np.ndarray, level: float, weights: np.ndarray | None = None
) -> float:
    """Return the share of `y` within the central intervals at this level."""
    lower, upper = predictive.interval(level)
    inside = (lower <= y) & (y <= upper)
    return float(np.average(inside, weights=weights))


def row_quantiles(predictive: Distribution, levels: np.ndarray) -> np.ndarray:
    """Return each row's quantile at each of the levels, with shape (rows, levels)."""
    # The levels get two axes of one, since a single column would be read as one for each row.
    return predictive.ppf(levels[:, None, None])[:, 0].T


def row_crps(predictive: Distribution, y: np.ndarray, levels: int = _CRPS_LEVELS) -> np.ndarray:
    """Return each row's CRPS, which is twice the pinball loss integrated over the levels by the
    midpoint rule.
    """
    pinball = np.zeros(len(y))
    for q in np.array_split(
        (np.arange(levels) + 0.5) / levels, min(1 + levels * len(y) // _CELLS, levels)
    ):
        gaps = y[:, None] - row_quantiles(predictive, q)
        pinball += np.maximum(q * gaps, (q - 1) * gaps).sum(1)
    return 2 * pinball / levels


def score_regression(
    predictive: Distribution, y: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    return {
        "rmse": float(np.hypot(*moments(predictive.mean() - y, weights))),
        "log_likelihood": float(np.average(predictive.logpdf(y), weights=weights)),
        "crps": float(np.average(row_crps(predictive, y), weights=weights)),
        "coverage": coverage(predictive, y, LEVEL, weights),
    }
