"""Spreads over seeds, and the rules by which a claim is judged."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import stats

from fastsb.experiments.findings._content import Outcome, Runs, not_run

NO_RESULTS = not_run("It has no results here. The gpu or the paper preset runs it.")
ONE_SEED = Outcome(None, "One seed gives no verdict.", "one seed")
_NEGLIGIBLE_NATS, _NEGLIGIBLE_SHARE = 0.05, 0.1
RULES = (
    "Cells are a mean ± the standard deviation over seeds or splits. A difference is clear if its "
    "paired 95% t interval leaves out zero. A setting makes no difference if that interval lies "
    "within 10% of the score, and a method matches another if the interval ends at most 10% "
    "behind. Either fails on a clear gap of over 10%, and is otherwise inconclusive. So is a "
    "comparison that is undertrained: one baseline is run again for twice the epochs, and this "
    "cuts its validation error by over half a point, or its r_W by over a third. A better "
    "log-likelihood is refuted if its interval ends below 0.05 nats. A published figure counts "
    "with its own spread. No claim is refuted by a run that is shorter or smaller than the "
    "authors', and a verdict that turns on a setting which the supplement leaves open is "
    "inconclusive. Verdicts rest on the papers' methods alone, and never on the rows with "
    "fastsb's defaults."
)


def column(runs: Runs, key: str) -> np.ndarray:
    return np.array([run[key] for run in runs.values()], dtype=float)


def part(runs: Runs, key: str) -> Runs:
    return {seed: run[key] for seed, run in runs.items()}


def spread(values: Iterable[float], places: int | None = None) -> str:
    """Format a mean and its standard deviation, by default to three significant digits of
    the mean.
    """
    values = np.array([*values], dtype=float)
    mean = values.mean()
    if places is None:
        places = max(0, 2 - math.floor(math.log10(abs(mean) or 1)))
    deviation = f" ± {values.std(ddof=1):.{places}f}" if len(values) > 1 else ""
    return f"{mean:.{places}f}{deviation}"


def cell(runs: Runs, key: str, places: int | None = None) -> str:
    return spread(column(runs, key), places)


def percent(runs: Runs, key: str, places: int = 2) -> str:
    return spread(100 * column(runs, key), places)


def paired(a: Runs, b: Runs, key: str) -> np.ndarray:
    """Return the differences a - b for the seeds that both have."""
    return np.array([a[seed][key] - b[seed][key] for seed in a if seed in b], dtype=float)


def margin(differences: np.ndarray) -> float:
    """Return half the width of the 95% interval of the differences' mean."""
    if len(differences) < 2:
        return math.inf
    return float(stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences))


def at_most(values: np.ndarray, limit: float) -> bool | None:
    """Return whether the values' mean is within the limit, or None if the mean's interval contains
    the limit.
    """
    mean, noise = values.mean(), margin(values)
    return True if mean + noise <= limit else False if mean - noise > limit else None


def clearly_positive(differences: np.ndarray) -> bool:
    return len(differences) > 1 and bool(differences.mean() > margin(differences))


def clearly_above(a: Runs, b: Runs, key: str) -> bool:
    return clearly_positive(paired(a, b, key))


def as_likely(ours: Runs, theirs: Runs) -> bool | None:
    """Return whether our log-likelihood is at most a negligible amount behind."""
    return at_most(paired(theirs, ours, "log_likelihood"), _NEGLIGIBLE_NATS)


def reaches(values: np.ndarray, published: float, deviation: float) -> bool | None:
    """Return whether a score that is better higher reaches a published mean and deviation.

    It does if its mean is within that deviation. It does not only if the gap is beyond the noise of
    both sides, where the published deviation counts in full, as its number of runs is unknown.
    """
    if len(values) < 2:
        return None
    gap = published - values.mean()
    if gap <= deviation:
        return True
    return False if gap > math.hypot(margin(values), 2 * deviation) else None


def in_every_setting(outcomes: Iterable[Outcome], setting: str) -> Outcome:
    """Join one claim's outcomes under several values of an open setting. The first leads."""
    leading, *others = outcomes
    verdicts = {outcome.holds for outcome in (leading, *others)}
    return leading.turning_on(setting) if False in verdicts and len(verdicts) > 1 else leading


def more_likely(a: Runs, b: Runs) -> bool | None:
    """Return whether `a` has the higher log-likelihood, or None if noise could hide a gain that
    matters.
    """
    if clearly_above(a, b, "log_likelihood"):
        return True
    gains = paired(a, b, "log_likelihood")
    return False if gains.mean() + margin(gains) < _NEGLIGIBLE_NATS else None


def means(series: Iterable[Runs], key: str, places: int = 1) -> str:
    return ", ".join(f"{column(runs, key).mean():.{places}f}" for runs in series)


def largest(changes: Iterable[float]) -> str:
    return f"{max(changes, key=abs):+.0%}"


def _relative(runs: Runs, default: Runs, key: str) -> tuple[float, float]:
    """Return the change in a mean score and its margin, as shares of the default's."""
    differences, base = paired(runs, default, key), column(default, key).mean() or math.ulp(1)
    if len(differences) < 2:
        return math.nan, math.nan
    return differences.mean() / base, margin(differences) / abs(base)


def _negligible(change: float, noise: float) -> bool | None:
    if change + noise <= _NEGLIGIBLE_SHARE:
        return True
    return False if change > max(_NEGLIGIBLE_SHARE, noise) else None


def change_in(runs: Runs, default: Runs, key: str) -> tuple[float, bool | None]:
    """Return the relative change in a mean score, and whether it is negligible.

    The second is None if noise could hide a large change, or explain one.
    """
    change, noise = _relative(runs, default, key)
    return change, _negligible(abs(change), noise)


def no_worse(ours: Runs, theirs: Runs, key: str) -> bool | None:
    """Return whether our score is no worse, where nearer to zero is better.

    It is None if noise could hide a large shortfall, or explain one.
    """
    return _negligible(*_relative(ours, theirs, key))


def exceeds(a: Runs, b: Runs, key: str) -> bool | None:
    """Return whether a positive quantity is clearly higher in `a`.

    It is False only if `a` is surely not 10% higher, and otherwise None.
    """
    if clearly_above(a, b, key):
        return True
    return False if no_worse(a, b, key) else None


def all_hold(parts: list[bool | None]) -> tuple[bool | None, str]:
    """Join several verdicts, and count them.

    One failure decides, and otherwise one open case leaves the whole open.
    """
    same, differ, noisy = (parts.count(value) for value in (True, False, None))
    counts = f"Cases within 10%: {same}; that differ: {differ}; too noisy to tell: {noisy}."
    return False if differ else None if noisy else True, counts
