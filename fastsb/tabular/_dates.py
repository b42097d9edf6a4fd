"""A table's column of dates as days since 1970, read in the same way in training and prediction."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from fastsb.tabular import _text, _years
from fastsb.tabular._years import NO_YEAR, YearSpan

if TYPE_CHECKING:
    from fastsb.tabular._table import Table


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
        """The first and the last year. There must be a date."""
        first, last = _years.years_of(np.array([np.nanmin(self.days), np.nanmax(self.days)]))
        return int(first), int(last)


def refuse_non_dates(table: "Table", i: int, wrong: np.ndarray, remedy: str = "") -> None:
    """Raise ValueError for the first cell of column `i` that `wrong` flags, if there is one."""
    if (row := _text.first_true(wrong)) >= 0:
        advice = f"write it as 2024-12-31 or empty it{remedy}"
        raise table.cell_error(i, row, "is not a date", advice)


def date_texts(table: "Table", i: int, remedy: str = "") -> pa.Array:
    """Return the cells of a text column, after checking that each is blank or spelt as a date."""
    texts = _text.without_unknowns(table.texts(i))
    refuse_non_dates(table, i, _text.matches(texts, "") & ~_text.are_dates(texts), remedy)
    return texts


def _order(table: "Table", i: int, texts: pa.Array, known: str) -> str:
    evidence, stated = _years.year_first_evidence(texts), table.given.get("dates") or known
    if evidence.certain or (evidence.possible and stated == "ymd"):
        return "ymd"
    if evidence.likely and not stated:
        row = _text.first_true(_years.short_years(texts, "ymd") != NO_YEAR)
        remedy = "pass --dates ymd, dmy or mdy" if table.in_file else "convert it"
        raise table.cell_error(i, row, "may have the year first or last", remedy)
    return (
        table._convention(i, texts, "dates", known.replace("ymd", "")) or stated * evidence.likely
    )


def _full_years(
    table: "Table", i: int, short: np.ndarray, full: np.ndarray, training: YearSpan | None
) -> np.ndarray:
    """Return the year of each cell that has a two-digit one in `short`.

    The user's `years_from` decides, or else the `training` years, or else the column itself,
    whose other cells have the years `full`.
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
    if (row := _text.first_true(is_short & (years == NO_YEAR))) >= 0:
        option = ", or pass --years-from with the earliest year" * table.in_file
        problem = f"has a two-digit year, and {cause} its century open"
        raise table.cell_error(i, row, problem, f"write the years with four digits{option}")
    return years


def _parse(
    table: "Table", i: int, known_order: str, training: YearSpan | None, remedy: str
) -> Dates:
    texts = date_texts(table, i, remedy)
    order = _order(table, i, texts, known_order)
    short = _years.short_years(texts, order)
    is_short, assumed = short != NO_YEAR, False
    days = _text.to_days(texts.filter(~is_short), order)
    if is_short.any():
        years = _full_years(table, i, short, _years.years_of(days), training)[is_short]
        assumed = table.years_from is None and bool(np.isnan(days).all())
        full_days, days = days, np.empty(len(texts))
        days[~is_short] = full_days
        days[is_short] = _text.to_days(
            _years.with_full_years(texts.filter(is_short), order, years), order
        )
    refuse_non_dates(table, i, _text.matches(texts, "") & np.isnan(days), remedy)
    return Dates(days, order, assumed)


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
