"""The predictive distribution of `SBRegressor`."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from fastsb import _checks
from fastsb._warnings import warn
from fastsb.estimators import _old_data
from fastsb.estimators._target_range import TargetRange

_WIDE = 100.0  # standard deviations beside which a whole number's probability is its density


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

    @property
    def _moments(self) -> tuple[float, float]:
        df, skew = self.df, self.skew
        mean = 2 * df / (df - 1) * math.exp(self._log_peak) * (skew - 1 / skew)
        return mean, math.sqrt(df / (df - 2) * (skew**2 - 1 + skew**-2) - mean**2)

    @property
    def peak(self) -> float:
        """The density at the mode."""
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

    def ppf(self, q: Any) -> np.ndarray:
        (mean, std), left = self._moments, 1 / (1 + self.skew**2)
        tail = np.where(q < left, q / left, (1 - q) / (1 - left))
        t = np.where(tail > 0, np.abs(special.stdtrit(self.df, tail / 2)), np.inf)
        return (np.where(q < left, -t / self.skew, t * self.skew) - mean) / std

    def interval(self, level: float) -> np.ndarray:
        return self.ppf(np.array([1 - level, 1 + level]) / 2)


class PredictiveDistribution:
    """One distribution for each row, with the methods of a frozen SciPy distribution.

    Arguments broadcast against the rows, which are the last axis; a column (rows, 1) is taken as
    (rows,). What would fall beyond an end of the target's range lies on that end, and a count is
    rounded. `mean` and `std` are the prediction and the size of its error, before either.

    Attributes:
        model_std: The part of `std()` that more data would remove.
        noise_std: The rest. The two add in squares.
    """

    def __init__(
        self,
        mean: np.ndarray,
        model_std: np.ndarray,
        noise_std: np.ndarray,
        shape: SkewedStudentT,
        target_range: TargetRange | None = None,
    ) -> None:
        self._mean, self.model_std, self.noise_std = mean, model_std, noise_std
        # Plain values, so that a pickle names no private class.
        self._df, self._skew, self._ends = shape.df, shape.skew, (*(target_range or TargetRange()),)
        self._range_is_guessed = False

    @property
    def _range(self) -> TargetRange:
        return TargetRange(*self._ends)

    def _unbounded(self) -> "PredictiveDistribution":
        unbounded = copy.copy(self)
        unbounded._ends = (*TargetRange(),)
        return unbounded

    def _allowing(self, y: np.ndarray) -> "PredictiveDistribution":
        """To score y by: one value that the range rules out would make the log-likelihood -inf."""
        return self if (self._range.nearest(y) == y).all() else self._unbounded()

    @property
    def _shape(self) -> SkewedStudentT:
        return SkewedStudentT(self._df, self._skew)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_old_data.migrate_distribution(state))

    def __len__(self) -> int:
        return len(self._mean)

    def __repr__(self) -> str:
        return f"PredictiveDistribution(rows={len(self)})"

    def _rows(self, name: str, values: Any) -> np.ndarray:
        values = np.asarray(values, np.float64)
        values = values[:, 0] if values.shape == (len(self), 1) else values
        if values.ndim and len(self) != 1 and values.shape[-1] not in (1, len(self)):
            raise ValueError(
                f"{name} must be one number or have one for each of the {len(self)} rows, got "
                f"shape {values.shape}; pass {name}[:, None] to evaluate every value on every row"
            )
        return values

    def _standardised(self, y: Any) -> np.ndarray:
        return (self._rows("y", y) - self._mean) / self.std()

    def _reach(self, y: Any) -> np.ndarray:
        """The largest standardised error that gives y or less."""
        y, (low, high, whole) = self._rows("y", y), self._range
        edge = np.floor(y) + 0.5 if whole else y
        return self._standardised(np.where(y < low, -np.inf, np.where(y >= high, np.inf, edge)))

    def mean(self) -> np.ndarray:
        """(rows,): the prediction."""
        return self._mean.copy()

    def std(self) -> np.ndarray:
        """(rows,): the standard deviation of its error."""
        return np.hypot(self.model_std, self.noise_std)

    def logpdf(self, y: Any) -> np.ndarray:
        """Of the density; for a count, of the nearest one's probability.

        Beyond the range it is -inf. But a density goes on past an end that `target_range="auto"`
        has guessed, since new rows may prove the guess wrong.
        """
        logs = self._logpdf(y)
        if self._range_is_guessed and self._range.whole and np.isneginf(logs).any():
            warn(
                f"fit took the target for {self._range}, so logpdf is -inf for "
                f"{np.isneginf(logs).sum():,} of these values; if they can occur, fit with "
                "target_range='real'"
            )
        return logs

    def _logpdf(self, y: Any) -> np.ndarray:
        y, (low, high, whole) = self._rows("y", y), self._range
        y = np.floor(y + 0.5) if whole else y
        logs = self._shape.logpdf(self._standardised(y)) - np.log(self.std())
        if whole:
            below, above = self.cdf(y) - self.cdf(y - 1), self.sf(y - 1) - self.sf(y)
            mass = np.where(y <= self._mean, below, above)  # each is precise in its own tail
            exact = (mass > 0) & ((self.std() < _WIDE) | (y == low) | (y == high))
            logs = np.where(exact, np.log(np.where(exact, mass, 1)), logs)
        elif self._range_is_guessed:
            return logs
        return np.where((y < low) | (y > high), -np.inf, logs)

    def pdf(self, y: Any) -> np.ndarray:
        """The exponential of `logpdf`."""
        return np.exp(self._logpdf(y))

    def cdf(self, y: Any) -> np.ndarray:
        """The probability that the target is at most y."""
        return self._shape.cdf(self._reach(y))

    def sf(self, y: Any) -> np.ndarray:
        """1 - cdf, precise far into the upper tail."""
        return SkewedStudentT(self._df, 1 / self._skew).cdf(-self._reach(y))

    def ppf(self, q: Any) -> np.ndarray:
        """The quantile at probability q, from 0 to 1."""
        q = self._rows("q", q)
        if (wrong := ~((q >= 0) & (q <= 1))).any():
            raise ValueError(f"q must be a probability, 0 to 1, got {q[wrong][0]}")
        return self._range.nearest(self._mean + self.std() * self._shape.ppf(q))

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return `ppf` at each of the probabilities `levels`, as (rows, levels)."""
        errors = np.outer(self.std(), self._shape.ppf(levels))
        return self._range.nearest(np.add(errors, self._mean[:, None], out=errors))

    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """The central interval's lower and upper ends. A count's are rounded inwards, which keeps
        its coverage; `ppf` rounds to the nearest, which would add to it."""
        unbounded, (low, high, whole) = self._unbounded(), self._range
        lower, upper = (
            unbounded.ppf((1 + side * confidence) / 2).clip(low, high) for side in (-1, 1)
        )
        if not whole:
            return lower, upper
        nearest = self._range.nearest(self._mean)
        return np.minimum(np.ceil(lower), nearest), np.maximum(np.floor(upper), nearest)

    def sample(self, n: int = 1, *, random_state: Any = None) -> np.ndarray:
        """(n, rows) independent draws. `random_state` is a seed or a NumPy generator."""
        shape = _checks.integer("n", n), len(self)
        uniform = np.maximum(np.random.default_rng(random_state).random(shape), 2.0**-54)
        return self._range.nearest(self._mean + self.std() * self._shape.ppf(uniform))
