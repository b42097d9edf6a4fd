"""The values that a regression's target can take, and the few that cannot be meant."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsb import _checks

_KINDS = "auto", "real", "positive", "count"
_LEAST_TIES, _TIED_SHARE, _LEAST_ROWS = 10, 0.02, 20
_WILD_GAP, _WILD_SHARE = 4.0, 0.01


class TargetRange(NamedTuple):
    """Both ends are possible values. If `whole`, only whole numbers are."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    def nearest(self, values: Any) -> np.ndarray:
        values = np.clip(values, self.low, self.high)
        return np.floor(values + 0.5) if self.whole else values

    def __str__(self) -> str:
        kind = "whole numbers" if self.whole else "numbers"
        return (
            kind
            + f" from {self.low:g}" * (self.low > -math.inf)
            + f" up to {self.high:g}" * (self.high < math.inf)
        )


def _piles_up(counts: np.ndarray) -> bool:
    """Whether the first of the distinct values is so common that larger steps must have ended
    there. The last value of a count's tail is rare beside its neighbour."""
    return bool(counts[0] >= max(_LEAST_TIES, _TIED_SHARE * counts.sum(), counts[1] / 2))


def _recognised(y: np.ndarray) -> TargetRange:
    values, counts = np.unique(y, return_counts=True)
    if len(y) < _LEAST_ROWS or len(values) < 2:
        return TargetRange()
    least, most = float(values[0]), float(values[-1])
    low, high, whole = -math.inf, math.inf, least >= 0 and not (values % 1).any()
    if least >= 0:  # a target that was never zero stays above it
        low = 0.0 if whole else least / 10
        high = next((end for end in (1.0, 100.0) if 0.9 * end <= most <= end), high)
    low = least if _piles_up(counts) else low
    return TargetRange(low, most if _piles_up(counts[::-1]) else high, whole)


def target_range(declared: Any, y: np.ndarray) -> TargetRange:
    """From an estimator's parameter and its targets."""
    if isinstance(declared, str):
        if _checks.choice("target_range", declared, _KINDS) == "auto":
            return _recognised(y)
        low = -math.inf if declared == "real" else max(float(y.min()) / 10, 0.0)
        found = TargetRange(0.0, whole=True) if declared == "count" else TargetRange(low)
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
        found = TargetRange(low, high)
    if (wrong := found.nearest(y) != y).any():
        raise ValueError(
            f"with target_range={declared!r}, y must be {found}; got {y[wrong][0]:g}, and "
            f"{wrong.sum():,} such rows in all. Correct them, or declare another range"
        )
    return found


def wild_rows(y: np.ndarray) -> np.ndarray:
    """A few targets that are several times as far from the median as any other. A long tail has
    no such gap."""
    with np.errstate(over="ignore"):
        distance = np.abs(y - np.median(y))
    few = math.ceil(_WILD_SHARE * len(y)) if len(y) >= _LEAST_ROWS else 0
    largest = -np.sort(-distance)[: few + 1]
    gaps = np.flatnonzero((largest[:-1] / _WILD_GAP > largest[1:]) & (largest[1:] > 0))
    return distance > (largest[gaps[-1] + 1] if len(gaps) else math.inf)
