"""Opens the tables and the columns that releases up to 0.2.0 stored."""

from typing import TYPE_CHECKING

import numpy as np

from fastsb.tabular import _text
from fastsb.tabular._dates import date_texts, refuse_non_dates

if TYPE_CHECKING:
    from fastsb.tabular._table import Table


def migrate_table(state: dict[str, object]) -> dict[str, object]:
    """Add the attributes that a pickled `Table` of release 0.2.0 lacks."""
    return {"years_from": None, "has_header": True, "aliases": {}} | state


def days_without_training_years(table: "Table", i: int, order: str) -> np.ndarray:
    """Read dates for a `Column` that was stored without its `years`.

    Such a model was trained with pandas' reading of two-digit years, which puts each within 50
    years of today. Its predictions must use the same reading.
    """
    if table.stored_as(i) == "date":
        return _text.days(table.cells(i))
    cells = date_texts(table, i)
    days = _text.to_days(cells.values, table._convention(i, cells, "dates", order))
    refuse_non_dates(table, i, (_text.matches(cells.values, "") & np.isnan(days))[cells.codes])
    return days[cells.codes]
