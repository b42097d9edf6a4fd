"""The predictive distribution of `SBRegressor`."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsb import _checks
from fastsb._warnings import warn
from fastsb.estimators import _old_data
from fastsb.estimators._bins import BinnedRows
from fastsb.estimators._shapes import Histogram, RemoteValues, Shape, SkewedStudentT
from fastsb.estimators._target_range import TargetRange

# Beyond this standard deviation, a whole number's probability is its density.
_CONTINUOUS_STD = 100.0


class Parts(NamedTuple):
    """A row's distribution is a body and, with the probability `remote_share`, a remote value.

    Attributes:
        location, scale: The body is the shape, moved and stretched by these.
        low, high: What the body would have beyond these lies on them.
        atoms: At these values, `logpdf` is that of a probability.
        bins: The bins that are the body instead, in the rows that are `is_binned`.
    """

    location: np.ndarray
    scale: np.ndarray
    low: np.ndarray | float
    high: np.ndarray | float
    atoms: tuple[float, ...] = ()
    bins: BinnedRows | None = None
    is_binned: np.ndarray | bool = False
    remote: RemoteValues | None = None
    remote_share: np.ndarray | float = 0.0


class PredictiveDistribution:
    """One distribution for each row, with the methods of a frozen SciPy distribution.

    It may have point masses, several peaks and heavy tails. Arguments broadcast against the rows,
    which are the last axis; a column (rows, 1) is taken as (rows,). What would fall beyond an end
    of the target's range lies on that end, and a count is rounded.

    Attributes:
        model_std: The part of `std()` that more data would remove.
        noise_std: The rest. The two add in squares.
    """

    def __init__(
        self,
        mean: np.ndarray,
        model_std: np.ndarray,
        noise_std: np.ndarray,
        shape: Shape,
        target_range: TargetRange | None = None,
        *,
        parts: Parts | None = None,
    ) -> None:
        self._mean, self.model_std, self.noise_std = mean, model_std, noise_std
        self._shape, self._range = shape, target_range or TargetRange()
        self._parts = parts or Parts(mean, self.std(), *self._range[:2])
        self._range_is_guessed = False

    def _allowing(self, y: np.ndarray) -> "PredictiveDistribution":
        """Return the distribution without its range if that rules out one of the values y."""
        if (self._range.nearest(y) == y).all():
            return self
        unbounded = copy.copy(self)
        unbounded._range, unbounded._parts = (
            TargetRange(),
            self._parts._replace(low=-np.inf, high=np.inf),
        )
        return unbounded

    def __getstate__(self) -> dict[str, object]:
        """Return plain values, so that a pickle names no private class."""
        parts, shape = self._parts, self._shape
        bins = parts.bins and ((*parts.bins.marginal,), *parts.bins[1:])
        return vars(self) | {
            "_shape": (*shape,) if isinstance(shape, Histogram) else (shape.df, shape.skew),
            "_range": (*self._range,),
            "_parts": parts._asdict() | {"bins": bins, "remote": parts.remote and (*parts.remote,)},
        }

    def __setstate__(self, state: _old_data.State) -> None:
        vars(self).update(state := _old_data.migrate_distribution(state))
        shape, parts = state["_shape"], Parts(**state["_parts"])
        self._shape = SkewedStudentT(*shape) if len(shape) == 2 else Histogram(*shape)
        self._range = TargetRange(*state["_range"])
        self._parts = parts._replace(
            bins=parts.bins and BinnedRows(Histogram(*parts.bins[0]), *parts.bins[1:]),
            remote=parts.remote and RemoteValues(*parts.remote),
        )

    def __len__(self) -> int:
        return len(self._mean)

    def __repr__(self) -> str:
        return f"PredictiveDistribution(rows={len(self)})"

    def _rows(self, name: str, values: ArrayLike) -> np.ndarray:
        values = np.asarray(values, np.float64)
        values = values[:, 0] if values.shape == (len(self), 1) else values
        if values.ndim and len(self) != 1 and values.shape[-1] not in (1, len(self)):
            raise ValueError(
                f"{name} must be one number or have one for each of the {len(self)} rows, got "
                f"shape {values.shape}; pass {name}[:, None] to evaluate every value on every row"
            )
        return values

    def _of_body(
        self, of_shape: Callable[[], np.ndarray], of_bins: Callable[[BinnedRows], np.ndarray]
    ) -> np.ndarray:
        bins, is_binned = self._parts.bins, self._parts.is_binned
        if bins is None:
            return of_shape()
        return (
            of_bins(bins) if np.all(is_binned) else np.where(is_binned, of_bins(bins), of_shape())
        )

    def _tail(self, y: np.ndarray, name: str) -> np.ndarray:
        """Return "cdf" or "sf"."""
        parts, (least, most, whole) = self._parts, self._range
        y = np.floor(y) + 0.5 if whole else y
        within = np.where(y < parts.low, -np.inf, np.where(y >= parts.high, np.inf, y))
        body = self._of_body(
            lambda: getattr(self._shape, name)((within - parts.location) / parts.scale),
            lambda bins: getattr(bins, name)(within),
        )
        if parts.remote is None:
            return body
        within = np.where(y < least, -np.inf, np.where(y >= most, np.inf, y))
        return body + parts.remote_share * (getattr(parts.remote, name)(within) - body)

    def _log_density(self, y: np.ndarray) -> np.ndarray:
        parts = self._parts
        body = self._of_body(
            lambda: self._shape.logpdf((y - parts.location) / parts.scale) - np.log(parts.scale),
            lambda bins: bins.logpdf(y),
        )
        if parts.remote is None:
            return body
        share = np.clip(parts.remote_share, 1e-300, 1 - 1e-16)
        return np.logaddexp(np.log1p(-share) + body, np.log(share) + parts.remote.logpdf(y))

    def _unrounded_quantile(self, q: np.ndarray) -> np.ndarray:
        """Return the quantile before it is rounded or kept within the range.

        Remote values lie outside the body, so each part of the distribution has its own range of
        levels.
        """
        parts, remote, level = self._parts, self._parts.remote, q
        if remote is not None:
            below = parts.remote_share * remote.share_below
            above = parts.remote_share - below
            level = np.clip(
                (q - below) / np.maximum(1 - parts.remote_share, 1e-16), 1e-12, 1 - 1e-12
            )
        values = self._of_body(
            lambda: parts.location + parts.scale * self._shape.ppf(level),
            lambda bins: bins.ppf(level),
        ).clip(parts.low, parts.high)
        if remote is None:
            return values
        for side, (beyond, share) in enumerate(((q, below), (1 - q, above))):
            within = np.minimum(beyond / np.maximum(share, 1e-300), 1)
            values = np.where(beyond < share, remote.beyond(side, within), values)
        return values.clip(*self._range[:2])

    def mean(self) -> np.ndarray:
        """Return each row's mean (rows,), which is the prediction."""
        return self._mean.copy()

    def std(self) -> np.ndarray:
        """Return the standard deviation (rows,) of the prediction's error."""
        return np.hypot(self.model_std, self.noise_std)

    def logpdf(self, y: ArrayLike) -> np.ndarray:
        """Return the log density. For a count or at a point mass, it is the log probability.

        Beyond a declared range it is -inf. A density goes on past an end that fit has learned,
        since new rows may lie there.
        """
        logs = self._logpdf(y)
        if self._range_is_guessed and self._range.whole and np.isneginf(logs).any():
            warn(
                f"fit took the target for {self._range}, so logpdf is -inf for "
                f"{np.isneginf(logs).sum():,} of these values; if they can occur, fit with "
                "target_range='real'"
            )
        return logs

    def _logpdf(self, y: ArrayLike) -> np.ndarray:
        y, parts, (low, high, whole) = self._rows("y", y), self._parts, self._range
        y = np.floor(y + 0.5) if whole else y
        logs, is_atom = self._log_density(y), np.isin(y, parts.atoms)
        if whole or is_atom.any():
            before = y - 1 if whole else np.nextafter(y, -np.inf)
            below, above = self.cdf(y) - self.cdf(before), self.sf(before) - self.sf(y)
            # Each of the two differences is precise in its own tail.
            mass = np.where(y <= self._mean, below, above)
            is_end = (y == parts.low) | (y == parts.high)
            is_exact = (parts.scale < _CONTINUOUS_STD) | is_end if whole else is_atom & is_end
            is_exact = (mass > 0) & (is_exact | (is_atom & parts.is_binned))
            logs = np.where(is_exact, np.log(np.where(is_exact, mass, 1)), logs)
        if self._range_is_guessed and not whole:
            return logs
        return np.where((y < low) | (y > high), -np.inf, logs)

    def pdf(self, y: ArrayLike) -> np.ndarray:
        """Return the exponential of `logpdf`."""
        return np.exp(self._logpdf(y))

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability that the target is at most y."""
        return self._tail(self._rows("y", y), "cdf")

    def sf(self, y: ArrayLike) -> np.ndarray:
        """Return 1 - cdf, which stays precise far into the upper tail."""
        return self._tail(self._rows("y", y), "sf")

    def ppf(self, q: ArrayLike) -> np.ndarray:
        """Return the quantile at the probability q, from 0 to 1."""
        q = self._rows("q", q)
        if (wrong := ~((q >= 0) & (q <= 1))).any():
            raise ValueError(f"q must be a probability, 0 to 1, got {q[wrong][0]}")
        return self._range.nearest(self._unrounded_quantile(q))

    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper ends of the central intervals.

        A count's are rounded inwards, which keeps the coverage. `ppf` rounds to the nearest count,
        which would add to it. Where the least count is so likely that no row falls below the
        interval, the upper end comes down to make up for that.
        """
        levels = (self._rows("confidence", (1 + side * confidence) / 2) for side in (-1, 1))
        if not np.all((np.asarray(confidence) >= 0) & (np.asarray(confidence) <= 1)):
            raise ValueError(f"confidence must be a probability, 0 to 1, got {confidence}")
        lower, upper = map(self._unrounded_quantile, levels)
        if not self._range.whole:
            return lower, upper
        if self._parts.bins is not None:
            is_at_end = self._parts.is_binned & (lower <= self._parts.low)
            upper = np.where(
                is_at_end, self._unrounded_quantile(self._rows("confidence", confidence)), upper
            )
        middle = self._range.nearest(self._parts.location.clip(lower, upper))
        return np.minimum(np.ceil(lower), middle), np.maximum(np.floor(upper), middle)

    def sample(
        self, n: int = 1, *, random_state: int | np.random.Generator | None = None
    ) -> np.ndarray:
        """Return independent draws (n, rows). `random_state` is a seed or a NumPy generator."""
        shape = _checks.integer("n", n), len(self)
        uniform = np.maximum(np.random.default_rng(random_state).random(shape), 2.0**-54)
        return self._range.nearest(self._unrounded_quantile(uniform))
