"""Distributions of one number, from which the regressor's predictive distribution is built.

Each has `logpdf`, `cdf`, `sf` and `ppf`, as SciPy's do.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

_TAIL_INDEX = 3  # A histogram's tails fall as this power, which leaves their variance finite.
_TAIL_ROWS = 3  # This many rows lie beyond a histogram's outermost edge.
# Every bin gets this many rows more than it has, so that no bin has a probability of zero.
_PRIOR_ROWS = 0.1
_MOST_EVEN_BINS = 100


@dataclass(frozen=True)
class SkewedStudentT:
    """Fernández and Steel's skewed Student t, moved to mean 0 and scaled to variance 1.

    The right half of a t with `df` > 2 degrees of freedom is stretched by `skew`, and the left half
    by its inverse.
    """

    df: float
    skew: float

    @property
    def _log_peak(self) -> float:
        return -0.5 * math.log(self.df) - float(special.betaln(0.5, self.df / 2))

    @cached_property
    def _moments(self) -> tuple[float, float]:
        df, skew = self.df, self.skew
        mean = 2 * df / (df - 1) * math.exp(self._log_peak) * (skew - 1 / skew)
        return mean, math.sqrt(df / (df - 2) * (skew**2 - 1 + skew**-2) - mean**2)

    @property
    def peak(self) -> float:
        """Return the density at the mode."""
        return math.exp(self._log_peak) * 2 * self._moments[1] / (self.skew + 1 / self.skew)

    def _unskewed(self, z: np.ndarray) -> np.ndarray:
        mean, std = self._moments
        u = z * std + mean
        return np.where(u < 0, u * self.skew, u / self.skew)

    def logpdf(self, z: np.ndarray) -> np.ndarray:
        ratio = self._unskewed(z) / math.sqrt(self.df)
        return math.log(self.peak) - (self.df + 1) * np.log(np.hypot(1, ratio))

    def cdf(self, z: np.ndarray) -> np.ndarray:
        t, left = self._unskewed(z), 1 / (1 + self.skew**2)
        tail = 2 * special.stdtr(self.df, -np.abs(t))
        return np.where(t < 0, left * tail, 1 - (1 - left) * tail)

    def sf(self, z: np.ndarray) -> np.ndarray:
        return SkewedStudentT(self.df, 1 / self.skew).cdf(-z)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        (mean, std), left = self._moments, 1 / (1 + self.skew**2)
        tail = np.where(q < left, q / left, (1 - q) / (1 - left))
        t = np.where(tail > 0, np.abs(special.stdtrit(self.df, tail / 2)), np.inf)
        return (np.where(q < left, -t / self.skew, t * self.skew) - mean) / std


class Histogram(NamedTuple):
    """A distribution that is uniform within each bin, and has a Lomax tail beyond each end.

    Attributes:
        edges: (bins + 1,) in rising order. A bin of no width is a point mass.
        levels: The probability below each edge.
        tails: How far a value in the lower and in the upper tail lies beyond its edge on average.
    """

    edges: np.ndarray
    levels: np.ndarray
    tails: np.ndarray

    @property
    def masses(self) -> np.ndarray:
        """Return the probabilities of the lower tail, the bins and the upper tail."""
        return np.diff(self.levels, prepend=0, append=1)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the mean square within each part that `masses` lists."""
        edges, (below, above) = self.edges, self.tails
        means = np.r_[edges[0] - below, (edges[1:] + edges[:-1]) / 2, edges[-1] + above]
        ratio = _TAIL_INDEX / (_TAIL_INDEX - 2)
        variances = np.r_[ratio * below**2, np.diff(edges) ** 2 / 12, ratio * above**2]
        return means, means**2 + variances

    def standardised(self, centre: float, scale: float) -> "Histogram":
        return Histogram((self.edges - centre) / scale, self.levels, self.tails / scale)

    def _beyond(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each tail's base of the power law, which is 1 within the edges."""
        below, above = (_TAIL_INDEX - 1) * self.tails
        return (
            1 + np.maximum(self.edges[0] - z, 0) / below,
            1 + np.maximum(z - self.edges[-1], 0) / above,
        )

    def logpdf(self, z: np.ndarray) -> np.ndarray:
        """Return the log density, which leaves out the point masses."""
        widths = (_TAIL_INDEX - 1) / _TAIL_INDEX * self.tails
        part = np.searchsorted(self.edges, z, "right")
        widths = np.r_[widths[0], np.diff(self.edges), widths[1]][part]
        below, above = self._beyond(z)
        return np.log(self.masses[part] / widths) - (_TAIL_INDEX + 1) * np.log(below * above)

    def cdf(self, z: np.ndarray) -> np.ndarray:
        within, (below, above) = np.interp(z, self.edges, self.levels), self._beyond(z)
        upper = 1 - (1 - within) * above**-_TAIL_INDEX
        return np.where(z > self.edges[-1], upper, within * below**-_TAIL_INDEX)

    def sf(self, z: np.ndarray) -> np.ndarray:
        upper = (1 - self.levels[-1]) * self._beyond(z)[1] ** -_TAIL_INDEX
        return np.where(z > self.edges[-1], upper, 1 - self.cdf(z))

    def ppf(self, q: np.ndarray) -> np.ndarray:
        shares = np.minimum(q / self.levels[0], 1), np.minimum((1 - q) / (1 - self.levels[-1]), 1)
        with np.errstate(divide="ignore"):
            below, above = (
                (_TAIL_INDEX - 1) * tail * (share ** (-1 / _TAIL_INDEX) - 1)
                for share, tail in zip(shares, self.tails, strict=True)
            )
        return np.interp(q, self.levels, self.edges) - below + above


Shape = SkewedStudentT | Histogram


def central_interval(shape: Shape, level: float) -> np.ndarray:
    return shape.ppf(np.array([1 - level, 1 + level]) / 2)


def _cuts(values: np.ndarray, weights: np.ndarray, *, whole: bool) -> np.ndarray:
    """Return edges between the values, at even quantiles and ever closer ones towards the ends."""
    distinct, index = np.unique(values, return_inverse=True)
    if len(distinct) < 2:
        return distinct[:0]
    reached = np.bincount(index, weights).cumsum() / weights.sum()
    bins = min(max(round(math.sqrt(len(values))), 2), _MOST_EVEN_BINS)
    outer = _TAIL_ROWS / len(values) * 2.0 ** np.arange(32)
    outer = outer[outer < 0.7 / bins]
    last_below = np.searchsorted(reached, np.r_[outer, np.arange(1, bins) / bins, 1 - outer] - 1e-9)
    last_below = np.unique(np.minimum(last_below, len(distinct) - 2))
    if whole:
        return distinct[last_below] + 0.5
    return distinct[last_below] / 2 + distinct[last_below + 1] / 2


def fit_histogram(
    values: np.ndarray, weights: np.ndarray, atoms: np.ndarray | None = None, *, whole: bool = False
) -> Histogram:
    """Fit a histogram to weighted values.

    The values must not all be equal. Each of the `atoms` gets a bin of its own.

    With `whole`, the edges lie between whole numbers, so that rounding a draw gives the value.
    """
    atoms = values[:0] if atoms is None else atoms
    is_atom = np.isin(values, atoms)
    cuts = _cuts(values[~is_atom], weights[~is_atom], whole=whole)
    if whole:
        edges = np.unique(np.r_[cuts, atoms - 0.5, atoms + 0.5])
    else:
        edges = np.sort(np.r_[np.setdiff1d(cuts, atoms), atoms, atoms])
    part = np.searchsorted(edges, values) + is_atom * (not whole)
    masses = np.bincount(part, weights, len(edges) + 1) + _PRIOR_ROWS * weights.mean()
    tails = []
    for excess in (edges[0] - values, values - edges[-1]):
        beyond = excess > 0
        least = 0.01 * np.average(np.abs(values - np.median(values)), weights=weights)
        tails.append(np.average(excess[beyond], weights=weights[beyond]) if beyond.any() else least)
    return Histogram(edges, masses.cumsum()[:-1] / masses.sum(), np.array(tails))


class RemoteValues(NamedTuple):
    """The targets that lie far from all the others, as a log-logistic on either side of those.

    Attributes:
        centre: The distances are measured from here.
        share_below: The probability of the lower side.
        medians, spreads: The median distance of each side, and the scale of its logarithm.
    """

    centre: float
    share_below: float
    medians: np.ndarray
    spreads: np.ndarray

    def moments(self, centre: float, scale: float) -> tuple[float, float]:
        """Return the mean and the mean square in those units."""
        shares, medians = np.array([self.share_below, 1 - self.share_below]), self.medians / scale
        first = shares * [-1, 1] @ (medians / np.sinc(self.spreads))
        second = shares @ (medians**2 / np.sinc(2 * self.spreads))
        offset = (self.centre - centre) / scale
        return float(offset + first), float(offset**2 + 2 * offset * first + second)

    def _logits(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each value's side, that side's probability, and the value's logit within it."""
        side = (y > self.centre).astype(int)
        distance = np.maximum(np.abs(y - self.centre) / self.medians[side], 1e-300)
        share = np.where(side, 1 - self.share_below, self.share_below)
        return side, share, np.log(distance) / self.spreads[side]

    def logpdf(self, y: np.ndarray) -> np.ndarray:
        side, share, logits = self._logits(y)
        spreads = self.spreads[side]
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(share / spreads / self.medians[side]) - spreads * logits
            return logs + special.log_expit(logits) + special.log_expit(-logits)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        side, share, logits = self._logits(y)
        return np.where(side, 1 - share * special.expit(-logits), share * special.expit(-logits))

    def sf(self, y: np.ndarray) -> np.ndarray:
        side, share, logits = self._logits(y)
        return np.where(side, share * special.expit(-logits), 1 - share * special.expit(-logits))

    def beyond(self, side: int, share: np.ndarray) -> np.ndarray:
        """Return the value that this share of a side's values lies beyond."""
        odds = np.exp(-self.spreads[side] * special.logit(share))
        return self.centre + (2 * side - 1) * self.medians[side] * odds


def fit_remote_values(values: np.ndarray, weights: np.ndarray, centre: float) -> RemoteValues:
    """Fit the distribution of the remote values.

    Each side's mean is that of its values, so that the totals add up.
    """
    medians, spreads, is_above = np.ones(2), np.full(2, 0.2), values > centre
    for side, rows in enumerate((~is_above, is_above)):
        if rows.any():
            distances = np.abs(values[rows] - centre)
            spreads[side] = np.clip(np.log(distances).std() * math.sqrt(3) / math.pi, 0.1, 0.4)
            medians[side] = np.average(distances, weights=weights[rows]) * np.sinc(spreads[side])
    medians[:] = medians if np.ptp(1 * is_above) else medians[int(is_above[0])]
    return RemoteValues(centre, float(weights @ ~is_above / weights.sum()), medians, spreads)
