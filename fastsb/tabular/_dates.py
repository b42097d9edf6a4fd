"""A table's column of dates as days since 1970, read in the same way in training and prediction."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsb.tabular import _text, _years
from fastsb.tabular._distinct import Distinct, as_bytes, distinct, from_bytes
from fastsb.tabular._years import NO_YEAR, YearSpan

if TYPE_CHECKING:
    from fastsb.tabular._table import Table

_MICROSECONDS_PER_DAY = 86_400_000_000


class Dates(NamedTuple):
    """A column of dates.

    Attributes:
        days: (rows,) since 1970, with NaN for a blank.
        order: "dmy", "mdy" or "ymd" if the cells needed one.
        century_assumed: Whether neither the cells nor the user said which century is meant.
    """

    days: np.ndarray
    order: str = ""
    century_assumed: bool = False

    @property
    def years(self) -> tuple[int, int]:
        """Return the first and the last year. The column must hold at least one date."""
        first, last = _years.years_of(np.array([np.nanmin(self.days), np.nanmax(self.days)]))
        return int(first), int(last)


def refuse_non_dates(table: "Table", i: int, wrong: np.ndarray, remedy: str = "") -> None:
    """Raise ValueError for the first cell of column `i` that `wrong` flags, if there is one."""
    if (row := _text.first_true(wrong)) >= 0:
        advice = f"write it as 2024-12-31 or empty it{remedy}"
        raise table.cell_error(i, row, "is not a date", advice)


def date_texts(table: "Table", i: int, remedy: str = "") -> Distinct:
    """Return the cells of a text column, after checking that each is blank or spelt as a date."""
    texts, codes = distinct(table._strings(i))
    texts = _text.without_unknowns(_text.strip_blanks(texts))
    wrong = _text.flags(texts.is_valid()) & ~_text.are_dates(texts)
    refuse_non_dates(table, i, wrong.take(codes), remedy)
    return Distinct(texts, codes)


def _split_off_times(texts: pa.Array) -> tuple[Distinct, Distinct]:
    """Return the days of the calendar, and the times of day, with null where there is none.

    A column whose cells all differ still has few of either. The hour is within the two characters
    before the first colon.
    """
    codes, offsets = as_bytes(texts)
    colons = pc.find_substring(texts, ":").fill_null(-1).to_numpy()
    cuts = np.where(colons < 0, offsets[1:], offsets[:-1] + colons - 2)
    halves = from_bytes(codes, np.append(0, np.column_stack([cuts, offsets[1:]])))
    dates, times = (distinct(halves.take(np.arange(k, len(halves), 2))) for k in (0, 1))

    def tidy(half: Distinct) -> Distinct:
        return Distinct(_text.strip_blanks(pc.ascii_trim(half.values, "Tt ")), half.codes)

    return tidy(dates), tidy(times)


def _microseconds(times: pa.Array) -> np.ndarray:
    """Return the times since midnight in UTC, with 0 for a null and NaN for what no clock shows.

    pandas is quick only with ISO 8601, so AM, PM and UTC are taken off first.
    """
    times = pc.ascii_upper(times.fill_null("00:00"))
    is_am, is_pm = (_text.flags(pc.ends_with(times, suffix)) for suffix in ("AM", "PM"))
    stamps = pc.binary_join_element_wise("1970-01-01", pc.ascii_rtrim(times, " APMUTCZ"), " ")
    days = _text.to_days(stamps, "")
    microseconds, hour = np.round(days * _MICROSECONDS_PER_DAY), _MICROSECONDS_PER_DAY // 24
    on_dial = np.where(microseconds < 13 * hour, microseconds % (12 * hour), np.nan)
    return np.where(is_am | is_pm, on_dial + 12 * hour * is_pm, microseconds)


def _order(table: "Table", i: int, dates: Distinct, known: str) -> str:
    evidence, stated = _years.year_first_evidence(dates.values), table.given.get("dates") or known
    if evidence.certain or (evidence.possible and stated == "ymd"):
        return "ymd"
    if evidence.likely and not stated:
        row = _text.first_true(_years.short_years(dates.values, "ymd")[dates.codes] != NO_YEAR)
        remedy = "pass --dates ymd, dmy or mdy" if table.in_file else "convert it"
        raise table.cell_error(i, row, "may have the year first or last", remedy)
    return (
        table._convention(i, dates, "dates", known.replace("ymd", "")) or stated * evidence.likely
    )


def _full_years(
    table: "Table",
    i: int,
    codes: np.ndarray,
    short: np.ndarray,
    full: np.ndarray,
    training: YearSpan | None,
) -> np.ndarray:
    """Return the year of each distinct date that has a two-digit one in `short`.

    The user's `years_from` decides, or else the `training` years, or else the column itself,
    whose other dates have the years `full`. `codes` says which date each cell holds.
    """
    is_short = short != NO_YEAR
    if table.years_from is not None:
        return _years.counted_from(table.years_from, short)
    if training is not None:
        years = _years.place_near(training, short)
        cause = f"the training years, {training.first} to {training.last}, leave"
    else:
        span = _years.infer_span(short[is_short], full[full != NO_YEAR])
        years = _years.counted_from(span[0], short) if span else np.full_like(short, NO_YEAR)
        cause = "the column's other dates leave"
    if (row := _text.first_true((is_short & (years == NO_YEAR))[codes])) >= 0:
        option = ", or pass --years-from with the earliest year" * table.in_file
        problem = f"has a two-digit year, and {cause} its century open"
        raise table.cell_error(i, row, problem, f"write the years with four digits{option}")
    return years


def _parse(
    table: "Table", i: int, known_order: str, training: YearSpan | None, remedy: str
) -> Dates:
    cells = date_texts(table, i, remedy)
    (texts, date_codes), times = _split_off_times(cells.values)
    codes = date_codes.take(cells.codes)
    order = _order(table, i, Distinct(texts, codes), known_order)
    short = _years.short_years(texts, order)
    is_short, assumed = short != NO_YEAR, False
    days = _text.to_days(texts.filter(~is_short), order)
    time_of_day = _microseconds(times.values)[times.codes]
    if is_short.any():
        # A cell whose time is impossible says nothing about the century.
        days[np.bincount(date_codes, ~np.isnan(time_of_day))[~is_short] == 0] = np.nan
        years = _full_years(table, i, codes, short, _years.years_of(days), training)[is_short]
        assumed = table.years_from is None and bool(np.isnan(days).all())
        full_days, days = days, np.empty(len(texts))
        days[~is_short] = full_days
        days[is_short] = _text.to_days(
            _years.with_full_years(texts.filter(is_short), order, years), order
        )
    days = days[date_codes] * _MICROSECONDS_PER_DAY + time_of_day
    wrong = _text.flags(cells.values.is_valid()) & np.isnan(days)
    refuse_non_dates(table, i, wrong.take(cells.codes), remedy)
    return Dates((days / _MICROSECONDS_PER_DAY).take(cells.codes), order, assumed)


def read_dates(
    table: "Table", i: int, order: str = "", training: YearSpan | None = None, remedy: str = ""
) -> Dates:
    """Read column `i`. `order` and `training` describe a model's training column, if there is one.

    `remedy` is appended to the error about a cell that is not a date.
    """
    if table.stored_as(i) == "date":
        dates = Dates(_text.days(table.cells(i)))
    else:
        dates = _parse(table, i, order, training, remedy)
    if training is not None and training.assumed:
        distant = _years.in_another_century(training, _years.years_of(dates.days))
        if (row := _text.first_true(distant)) >= 0:
            problem = (
                "may be in another century than the training dates, whose two-digit years were "
                f"taken as {training.first} to {training.last}"
            )
            option = " or --years-from" * table.in_file
            raise table.cell_error(i, row, problem, f"fit again with four-digit years{option}")
    return dates


def has_short_years(table: "Table", i: int) -> bool:
    """Return whether any date in the text column `i` has a two-digit year."""
    return bool((_years.short_years(table.texts(i), "dmy") != NO_YEAR).any())
