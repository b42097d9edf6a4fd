"""The values that a regression's target can take, those that recur, and those that lie far out."""

import math
from typing import NamedTuple

import numpy as np

from fastsb import _checks

_KINDS = "auto", "real", "positive", "count"
_LEAST_TIES, _TIED_SHARE, _LEAST_ROWS = 10, 0.02, 20
_REMOTE_GAP, _REMOTE_SHARE = 4.0, 0.01


class TargetRange(NamedTuple):
    """The values that a target can take.

    Both ends are included, and `whole` allows only whole numbers.
    """

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    def nearest(self, values: np.ndarray) -> np.ndarray:
        values = np.clip(values, self.low, self.high)
        return np.floor(values + 0.5) if self.whole else values

    def __str__(self) -> str:
        kind = "whole numbers" if self.whole else "numbers"
        return (
            kind
            + f" from {self.low:g}" * (self.low > -math.inf)
            + f" up to {self.high:g}" * (self.high < math.inf)
        )


DeclaredRange = str | tuple[float | None, float | None]


def atoms_of(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the values that are common enough to have a probability of their own."""
    values, index, counts = np.unique(y, return_inverse=True, return_counts=True)
    shares = np.bincount(index, weights) / weights.sum()
    return values[(shares >= _TIED_SHARE) & (np.maximum(counts, shares * len(y)) >= _LEAST_TIES)]


def observed_ends(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the ends that the targets have kept to: a value at which they pile up, or zero."""
    values, index = np.unique(y, return_inverse=True)
    if len(y) < _LEAST_ROWS or len(values) < 2:
        return -math.inf, math.inf
    masses, atoms = np.bincount(index, weights), atoms_of(y, weights)
    low = values[0] / 10 if values[0] >= 0 else -math.inf
    if values[0] > 0 and not (values % 1).any():
        low = math.ceil(low)
    # The last value of a count's tail is rare beside its neighbour, which a real end is not.
    low = values[0] if values[0] in atoms and masses[0] >= masses[1] / 2 else low
    high = values[-1] if values[-1] in atoms and masses[-1] >= masses[-2] / 2 else math.inf
    return float(low), float(high)


def _recognised(y: np.ndarray) -> TargetRange:
    """Return the range that the targets suggest.

    Counts, and amounts that are often zero, cannot be negative.
    """
    if len(y) < _LEAST_ROWS or y.min() < 0 or y.min() == y.max():
        return TargetRange()
    whole = not (y % 1).any()
    return TargetRange(0.0, whole=whole) if whole or (y == 0).sum() > 1 else TargetRange()


def target_range(declared: DeclaredRange, y: np.ndarray) -> TargetRange:
    """Return the range for an estimator's parameter, and check the targets against it."""
    if isinstance(declared, str):
        if _checks.choice("target_range", declared, _KINDS) == "auto":
            return _recognised(y)
        low = -math.inf if declared == "real" else max(float(y.min()) / 10, 0.0)
        possible = TargetRange(0.0, whole=True) if declared == "count" else TargetRange(low)
    else:
        if not (isinstance(declared, tuple | list) and len(declared) == 2):
            raise TypeError(
                f"target_range must be one of {_KINDS} or (low, high), got {declared!r}"
            )
        low, high = (
            default if end in (None, default) else _checks.number("an end of target_range", end)
            for end, default in zip(declared, (-math.inf, math.inf), strict=True)
        )
        if low >= high:
            raise ValueError(f"target_range must have low < high, got {declared!r}; swap them")
        possible = TargetRange(low, high)
    if (wrong := possible.nearest(y) != y).any():
        raise ValueError(
            f"with target_range={declared!r}, y must be {possible}; got {y[wrong][0]:g}, and "
            f"{wrong.sum():,} such rows in all. Correct them, or declare another range"
        )
    return possible


def remote_rows(y: np.ndarray) -> np.ndarray:
    """Flag the few targets that are several times as far from the median as any other.

    They may be real or mistyped. A long tail has no such gap.
    """
    with np.errstate(over="ignore"):
        distance = np.abs(y - np.median(y))
    few = math.ceil(_REMOTE_SHARE * len(y)) if len(y) >= _LEAST_ROWS else 0
    largest = -np.sort(-distance)[: few + 1]
    gaps = np.flatnonzero((largest[:-1] / _REMOTE_GAP > largest[1:]) & (largest[1:] > 0))
    return distance > (largest[gaps[-1] + 1] if len(gaps) else math.inf)
