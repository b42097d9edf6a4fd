"""Tells a row of names from a row of data, by comparing its cells with the columns below it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastsb.tabular import _text
from fastsb.tabular._distinct import distinct
from fastsb.tabular._numerals import Numerals

_BLANK, _NUMBER, _DATE, _LABEL = range(4)
_FEWEST_ROWS = 5  # This many rows show which numbers a column holds.
_FAR_RANGES = 5  # A value is far if it lies this many times the column's range beyond either end.
_LONG_SERIES, _LONG_RUN = 5, 8


def _classify(rows: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the kind of each cell and its value as a number or NaN, both (rows, columns)."""
    texts, codes = distinct(pa.array([cell for row in rows for cell in row], pa.string()))
    numerals = Numerals(texts)
    texts = _text.without_unknowns(_text.strip_blanks(texts))
    kinds = np.select(
        [
            _text.are_numbers(numerals.shapes)[numerals.codes],
            _text.are_dates(texts),
            _text.matches(texts, ""),
        ],
        [_NUMBER, _DATE, _LABEL],
        _BLANK,
    )
    values = numerals.values("," if _text.decimal_evidence(numerals.shapes).shown == {","} else ".")
    cells = codes.reshape(len(rows), -1)
    return kinds[cells], np.where(np.isfinite(values), values, np.nan)[cells]


def _are_monotonic(rows: np.ndarray) -> np.ndarray:
    steps = np.diff(rows)
    return np.asarray((steps > 0).all(-1) | (steps < 0).all(-1))


def _are_evenly_spaced(rows: np.ndarray) -> np.ndarray:
    steps = np.diff(rows)
    return _are_monotonic(rows) & np.isclose(steps, steps[..., :1], atol=0).all(-1)


def _are_years(values: np.ndarray) -> np.ndarray:
    return (values >= 1900) & (values <= 2100) & (values % 1 == 0)


def _numbers_are_names(first: np.ndarray, below: np.ndarray) -> bool:
    """Return whether the numbers `first` (columns,) clearly name the columns of `below`.

    They do if they are years over other numbers; if they form a series that no other row forms,
    as wavelengths and 0, 1, 2 do; or if most of them lie far outside their columns.
    """
    if len(np.unique(first)) < 2 or np.isnan(below).all():
        return False
    if _are_years(first).all() and _are_years(below[~np.isnan(below)]).mean() < 0.5:
        return True
    if len(first) >= _LONG_RUN and _are_monotonic(first) and not _are_monotonic(below).any():
        return True
    is_series = (
        len(first) >= 3 and _are_evenly_spaced(first) and not _are_evenly_spaced(below).any()
    )
    if len(below) < _FEWEST_ROWS:
        return bool(is_series and len(first) >= _LONG_SERIES)
    low, high = np.fmin.reduce(below), np.fmax.reduce(below)
    distance = np.maximum(low - first, first - high)
    far = distance > _FAR_RANGES * (high - low)
    whole_over_fractions = (first % 1 == 0) & ((below % 1 > 0).mean(0) > 0.75)
    if is_series and (len(first) >= _LONG_SERIES or (far | whole_over_fractions).any()):
        return True
    return len(np.unique(first)) == len(first) and bool(far.mean() >= 0.75)


def _is_closed_set(labels: Sequence[str]) -> bool:
    """Return whether one more row would hardly bring a new label, by Good and Turing's estimate."""
    singletons = sum(count == 1 for count in Counter(labels).values())
    return singletons + 1 <= 0.1 * len(labels)


def looks_like_data(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Return whether `first` is a row like those `below` it, and so is no header.

    Each column votes. A cell of another kind than its column is a name, and so is a label that is
    missing from a closed set. A date among dates is data, and so is a label that recurs. Numbers
    among numbers vote together. A row that shows nothing either way is a header.
    """
    width = len(first)
    below = [[*row[:width], *[""] * (width - len(row))] for row in below if row != first] or below
    if not below:
        return False
    first_kinds = _classify([first])[0][0]
    columns = [*zip(*below, strict=False)]
    recurs = np.array([cell in column for cell, column in zip(first, columns, strict=True)])
    if not ((first_kinds == _NUMBER) | (first_kinds == _DATE) | recurs)[
        first_kinds != _BLANK
    ].any():
        return False
    kinds, values = _classify([first, *below])
    counts = np.array([(kinds[1:] == kind).sum(0) for kind in (_NUMBER, _DATE, _LABEL)])
    column_kinds = np.where(counts.max(0) > 0.9 * counts.sum(0), counts.argmax(0) + 1, _BLANK)
    foreign = (first_kinds != _BLANK) & (column_kinds != _BLANK) & (first_kinds != column_kinds)
    foreign &= ~recurs
    labels, numbers = ((first_kinds == kind) & ~foreign for kind in (_LABEL, _NUMBER))
    for_names = foreign.sum() + sum(
        _is_closed_set([*filter(None, columns[i])]) for i in np.flatnonzero(labels & ~recurs)
    )
    for_data = ((first_kinds == _DATE) & ~foreign).sum() + (labels & recurs).sum()
    with np.errstate(over="ignore", invalid="ignore"):
        series, series_below = values[0, numbers], values[1:, numbers]
        if (foreign.any() and _are_monotonic(series)) or _numbers_are_names(series, series_below):
            for_names += numbers.sum()
        else:
            for_data += numbers.sum()
    # A tie goes to the header only if some cell cannot be data.
    return bool(for_data > for_names or (for_data == for_names > 0 and not foreign.any()))
