"""Dates with two-digit years: where the year stands, and which century it belongs to."""

import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsb.tabular import _text

NO_YEAR = -1
_MIDDLE_OF_DATE = rf"(?:[-/.]\d\d?[-/.]|[- ]{_text.MONTH}[- ])"
_YEAR_LAST = (
    rf"(?i)^(?P<head>\d\d?{_MIDDLE_OF_DATE}|{_text.MONTH} \d\d?,? )(?P<year>\d\d)(?P<tail>$|[T ].*)"
)
_YEAR_FIRST = rf"(?i)^(?P<head>)(?P<year>\d\d)(?P<tail>{_MIDDLE_OF_DATE}\d\d(?:$|[T ].*))"
_BOTH_ENDS = rf"(?i)^(?P<first>\d\d){_MIDDLE_OF_DATE}(?P<last>\d\d)(?:$|[T ])"
# A column runs through the present if it has years on both sides that are at most this far apart.
_ORDINARY_GAP = 5


class YearSpan(NamedTuple):
    """The first and last year of a column, and whether their century is only an assumption."""

    first: int
    last: int
    assumed: bool = False


def _this_year() -> int:
    return datetime.date.today().year


def _integers(digits: pa.Array) -> np.ndarray:
    return digits.cast(pa.int64()).fill_null(NO_YEAR).to_numpy()


class YearFirstEvidence(NamedTuple):
    """The evidence that the first number of dates such as 24-12-31 is the year."""

    possible: bool
    likely: bool
    certain: bool


def year_first_evidence(texts: pa.Array) -> YearFirstEvidence:
    """Weigh whether the dates have a two-digit year first.

    That is certain if most first numbers are no day of a month. It is likely if some are not, or
    if the last numbers run through the days of a month and vary more than the first ones.
    """
    distinct = pc.unique(texts).drop_null()
    distinct = distinct.filter(~_text.matches(distinct, r"^\d{4}"))
    first, last = map(_integers, pc.extract_regex(distinct, _BOTH_ENDS).flatten())
    month_first = "mdy" in _text.order_evidence(distinct).shown
    if not len(last) or last.min() < 1 or last.max() > 31 or month_first:
        return YearFirstEvidence(False, False, False)
    no_day = (first < 1) | (first > 31)
    like_days = last.max() >= 28 and len({*last}) > max(len({*first}), 12)
    return YearFirstEvidence(True, bool(no_day.any() or like_days), bool(no_day.mean() > 0.5))


def short_years(texts: pa.Array, order: str) -> np.ndarray:
    """Return each date's two-digit year, or NO_YEAR if it has a full year or is blank."""
    codes = pc.dictionary_encode(texts)
    parts = pc.extract_regex(codes.dictionary, _YEAR_FIRST if order == "ymd" else _YEAR_LAST)
    return _integers(parts.flatten()[1].take(codes.indices))


def with_full_years(texts: pa.Array, order: str, years: np.ndarray) -> pa.Array:
    """Return the dates, which all have two-digit years, with `years` in their place."""
    head, _, tail = pc.extract_regex(texts, _YEAR_FIRST if order == "ymd" else _YEAR_LAST).flatten()
    digits = pc.utf8_lpad(pa.array(years).cast(pa.string()), 4, "0")
    return pc.binary_join_element_wise(head, digits, tail, "")


def years_of(days: np.ndarray) -> np.ndarray:
    """Return the years of days since 1970, with NO_YEAR for NaN."""
    years = np.floor(np.nan_to_num(days)).astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970
    return np.where(np.isnan(days), NO_YEAR, years)


def counted_from(start: int, short: np.ndarray) -> np.ndarray:
    """Return the years from `start` to `start + 99` that end in the digits `short`."""
    return start + (short - start) % 100


def infer_span(short: np.ndarray, full: np.ndarray) -> tuple[int, int] | None:
    """Return the first and last year of a column of two-digit and full years; None if unclear.

    Two-digit years lie on a circle, and the column starts after the widest gap between them. That
    is trusted if the gap holds the present, so that all dates are in the past; or if the years run
    through the present without a break, and no other gap is nearly as wide. The full years must
    then agree with the reading.
    """
    present = _this_year()
    years = np.unique(counted_from(present - 99, np.r_[short, full]))
    gaps = np.diff(years, append=years[0] + 100)  # The last gap holds the present.
    if gaps[-1] == gaps.max() > 1:
        first, last = years[0], years[-1]
    elif gaps[-1] <= _ORDINARY_GAP and gaps.max() >= 2 * max(np.sort(gaps)[-2], _ORDINARY_GAP):
        first, last = years[gaps.argmax() + 1], years[gaps.argmax()] + 100
        if (first + last) / 2 > present + _ORDINARY_GAP and not (full >= first).any():
            first, last = first - 100, last - 100
    else:
        return None
    if len(full) and full.min() > present and last < present:  # All the dates are still to come.
        first, last = first + 100, last + 100
    if ((full < first) | (full > last)).any():
        return None
    return int(first), int(last)


def place_near(span: YearSpan, short: np.ndarray) -> np.ndarray:
    """Return the years in or near the training years `span`, with NO_YEAR where two are plausible.

    A year in the first third of the gap between the span's last year and its first follows the
    span. One in the last third precedes it, unless the later reading is in the past as well.
    """
    later = counted_from(span.first, short)
    gap = span.first + 100 - span.last
    follows = (later <= span.last + max(gap, 0) / 3) & (later + 100 > span.last)
    precedes = (later >= span.first + 100 - gap / 3) & (later > max(span.last, _this_year()))
    return np.select([follows, precedes], [later, later - 100], NO_YEAR)


def in_another_century(span: YearSpan, years: np.ndarray) -> np.ndarray:
    """Flag the years that would be nearer to `span` if it were moved by a century."""
    return (years != NO_YEAR) & (np.abs(years - (span.first + span.last) / 2) > 50)
