"""A regression's distribution as probabilities over bins of the target, which networks predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsb.estimators._shapes import Histogram

NEVER, _CLEARANCE = 2.0, 0.25
_MOST_TILT, _BISECTIONS = 8.0, 7
_FEWEST_ROWS_IN_A_BIN, _FEWEST_BINS, _MOST_BINS = 5, 4, 24


class BinnedRows(NamedTuple):
    """Within a bin, each row's distribution has the shape that all the targets have there.

    Attributes:
        marginal: The distribution of all the targets.
        levels: (bins + 1,) probabilities of the marginal from 0 to 1, between which the bins lie.
        probabilities: (rows, bins).
    """

    marginal: Histogram
    levels: np.ndarray
    probabilities: np.ndarray

    def _bin(self, level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each value's row and of its bin."""
        return np.arange(len(self.probabilities)), np.searchsorted(self.levels[1:-1], level)

    def logpdf(self, y: np.ndarray) -> np.ndarray:
        rows, bins = self._bin(self.marginal.cdf(y))
        ratios = self.probabilities[rows, bins] / np.diff(self.levels)[bins]
        return self.marginal.logpdf(y) + np.log(np.maximum(ratios, 1e-300))

    def cdf(self, y: np.ndarray) -> np.ndarray:
        rows, bins = self._bin(level := self.marginal.cdf(y))
        bin_probability = self.probabilities[rows, bins]
        before = self.probabilities.cumsum(1)[rows, bins] - bin_probability
        return np.minimum(
            before + bin_probability * (level - self.levels[bins]) / np.diff(self.levels)[bins], 1
        )

    def sf(self, y: np.ndarray) -> np.ndarray:
        rows, bins = self._bin(1 - (share := self.marginal.sf(y)))
        bin_probability = self.probabilities[rows, bins]
        after = self.probabilities[:, ::-1].cumsum(1)[:, ::-1][rows, bins] - bin_probability
        within = (share - (1 - self.levels[bins + 1])) / np.diff(self.levels)[bins]
        return np.minimum(after + bin_probability * within, 1)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        reached, rows = self.probabilities.cumsum(1), np.arange(len(self.probabilities))
        bins = np.zeros(np.broadcast_shapes(np.shape(q), rows.shape), np.intp)
        for column in reached.T[:-1]:
            bins += column < q
        bin_probability = self.probabilities[rows, bins]
        within = np.clip(1 - (reached[rows, bins] - q) / np.maximum(bin_probability, 1e-300), 0, 1)
        level = self.levels[bins] + within * np.diff(self.levels)[bins]
        return self.marginal.ppf(np.where(q >= 1, 1, np.where(q <= 0, 0, level)))


def bin_levels(marginal: Histogram, atoms: np.ndarray, rows: int) -> np.ndarray:
    """Return the levels between bins of about equal mass. Each of the `atoms` has its own."""
    middles = marginal.edges[1:] / 2 + marginal.edges[:-1] / 2
    is_atom = np.r_[False, np.isin(middles, atoms) & (np.diff(marginal.edges) <= 1), False]
    masses, least = marginal.masses, _FEWEST_ROWS_IN_A_BIN / rows
    others = masses[~is_atom].sum()
    wanted = others / np.clip(1.3 * (others * rows) ** (1 / 3), _FEWEST_BINS, _MOST_BINS)
    levels = [0.0]
    for part, level in enumerate(marginal.levels):
        mass = level - levels[-1]
        # The bins narrow towards the ends, where the quantiles lie far apart.
        is_full = mass >= min(wanted, max(2 * min(levels[-1], 1 - level), wanted / 4))
        if (is_full or is_atom[part] or is_atom[part + 1]) and min(mass, 1 - level) >= least:
            levels.append(level)
    return np.array([*levels, 1.0])


@dataclass(frozen=True)
class Bins:
    """The bins turn the networks' probabilities into each row's distribution of the target.

    Attributes:
        marginal, levels: As in `BinnedRows`.
        units: The centre and the scale of the standardised target, in which means are given.
        blend: The bins' own mean has this share in the prediction.
        signal: The variance of the predictions over the rows.
        point_masses: The numbers of the bins that hold a single value.
        least_mass: A row takes its distribution from the bins if those have at least this share of
            its probability. With 0 every row does, and with NEVER the bins only add to the mean.
    """

    marginal: Histogram
    levels: np.ndarray
    units: tuple[float, float]
    blend: float = 0.5
    signal: float = 1.0
    point_masses: Sequence[int] = ()
    least_mass: float = 0.0

    @property
    def in_use(self) -> bool:
        return self.least_mass < NEVER

    @property
    def moves_mean(self) -> bool:
        return bool(self.blend or {0, len(self.levels) - 2} & {*self.point_masses})

    @cached_property
    def moments(self) -> Tensor:
        """Return each bin's probability, mean and mean square, and the statistic of the tilt."""
        masses, bins = (
            self.marginal.masses,
            np.searchsorted(self.levels, self.marginal.levels, "right"),
        )
        bins = np.r_[0, bins - 1]
        priors = np.bincount(bins, masses)
        means, squares = (
            np.bincount(bins, masses * moment) / priors
            for moment in self.marginal.standardised(*self.units).moments()
        )
        return torch.from_numpy(np.stack([priors, means, squares, np.arcsinh(means)]))

    def with_blanks(self, probabilities: Tensor, variance: Tensor) -> Tensor:
        """Mix in the marginal, as far as the blanks' `variance` is a share of all that is known."""
        lost = (variance / self.signal).clamp(max=1)[:, None]
        return (1 - lost) * probabilities + lost * self.moments[0]

    def mean(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.moments[1]).sum(1)

    def blended(self, mean: Tensor, probabilities: Tensor) -> Tensor:
        """Return the prediction. It keeps clear of a point mass at an end, which it would make
        certain."""
        bins_mean, first, last = self.mean(probabilities), self.moments[1, 0], self.moments[1, -1]
        mean = mean + self.blend * (bins_mean - mean)
        if 0 in self.point_masses:
            mean = mean.maximum(first + _CLEARANCE * (bins_mean - first))
        if len(self.levels) - 2 in self.point_masses:
            mean = mean.minimum(last + _CLEARANCE * (bins_mean - last))
        return mean

    def applies(self, mean: Tensor, probabilities: Tensor) -> Tensor:
        is_reached = (mean >= self.moments[1, 0]) & (mean <= self.moments[1, -1])
        if not self.least_mass:
            return is_reached
        return is_reached & (probabilities[:, [*self.point_masses]].sum(1) >= self.least_mass)

    def tilted(self, probabilities: Tensor, mean: Tensor) -> Tensor:
        """Return nearby probabilities (rows, bins) that have this mean.

        They are multiplied by exp(θ statistic), and bisection brackets θ. The two ends of the
        bracket are then mixed, which gives the mean exactly.
        """
        statistic, tilt = self.moments[3], torch.zeros_like(mean)[:, None]
        ends = torch.eye(len(statistic), dtype=torch.float64)
        lower, upper = ends[:1], ends[-1:]
        for step in range(1, _BISECTIONS + 1):
            trial = probabilities * (tilt * statistic).exp()
            trial = trial / trial.sum(1, keepdim=True)
            is_low = (self.mean(trial) < mean)[:, None]
            lower, upper = torch.where(is_low, trial, lower), torch.where(is_low, upper, trial)
            tilt = tilt + (2 * is_low.double() - 1) * (_MOST_TILT / 2**step)
        least, most = self.mean(lower), self.mean(upper)
        share = torch.where(most > least, (mean - least) / (most - least), 0).clamp(0, 1)[:, None]
        return (1 - share) * lower + share * upper
