"""Rows that are not independent: their groups, and their order in time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.model_selection import TimeSeriesSplit

from fastsb.estimators._folds import Rows
from fastsb.estimators._predictor import Predictor
from fastsb.tabular import Column, Table, distinct_texts, first_true, kind_of

_PERIODS = 4  # The last period is used for calibration.


def _column(
    role: str, values: ArrayLike | str, table: Table, kept: np.ndarray
) -> tuple[Table, int]:
    """Return a table of the `kept` rows, and the position of the column in it.

    `values` names a column, or has a value for each row.
    """
    if isinstance(values, str):
        return table.filter(kept), table.find(values, role)
    if np.shape(values) != (len(table),):
        raise ValueError(
            f"{role} must name a column of X or have shape ({len(table)},), got {np.shape(values)}"
        )
    cells = pd.Series(values).set_axis(table.frame.index)
    return Table(cells.to_frame(role)).filter(kept), 0


def read_groups(
    values: ArrayLike | str | None, table: Table, kept: np.ndarray
) -> np.ndarray | None:
    if values is None:
        return None
    table, i = _column("groups", values, table, kept)
    labels, codes = distinct_texts(table, i, verbatim=True)
    if "" in labels:
        row = first_true(codes == labels.index(""))
        raise table.cell_error(i, row, "is no group", "give every row one, or drop the row")
    if len(labels) < 2:
        raise ValueError(f"there must be at least 2 groups, got only {labels[0]!r}; leave them out")
    # The numbers must not depend on the order of the rows.
    return np.argsort(np.argsort(labels))[codes]


def without_groups(groups: object, table: Table) -> list[int]:
    """Return the positions of the columns that are not the groups, whose new values say nothing."""
    positions = [*range(len(table.names))]
    if isinstance(groups, str):
        positions.remove(table.find(groups, "groups"))
    elif isinstance(groups, pd.Series):
        positions = [
            i
            for i in positions
            if not (table.names[i] == groups.name and table.frame.iloc[:, i].equals(groups))
        ]
    return positions


def read_order(values: ArrayLike | str | None, table: Table, kept: np.ndarray) -> np.ndarray | None:
    if values is None:
        return None
    table, i = _column("order", values, table, kept)
    read = table.days if kind_of(table, i) == "date" else table.numbers
    times = read(i, remedy="; the order must be numbers or dates")[0].astype(np.float64)
    if (row := first_true(np.isnan(times))) >= 0:
        raise table.cell_error(i, row, "is no time", "give every row one, or drop the row")
    return times


def choose_trends(predictor: Predictor, later: Rows, columns: Sequence[Column]) -> None:
    """Stop the dates' trends at the end of training, if that predicts the later rows better."""
    dates = [i for i, column in enumerate(columns) if column.kind == "date"]

    def error(held: list[int]) -> float:
        predictor.encoder.hold_dates(held)
        predicted = predictor.run(later.x, predictor.point)[0]
        truth = later.y if predicted.ndim == 1 else np.eye(predicted.shape[1])[later.y.astype(int)]
        return float(later.weights @ np.abs(predicted - truth).reshape(len(predicted), -1).sum(1))

    if dates:
        predictor.encoder.hold_dates(min([], dates, key=error))


def split_in_time(rows: Rows, columns: Sequence[Column]) -> tuple[Rows, Rows]:
    """Return the earlier rows, and the last quarter.

    Rows of one time stay together, and a level that only the later ones have is new, as it would
    have been.
    """
    assert rows.order is not None
    times = np.sort(rows.order)
    periods = TimeSeriesSplit(_PERIODS - 1).split(times) if len(times) >= _PERIODS else [([], [0])]
    start = times[[*periods][-1][1][0]]
    later = rows.order >= start if start > times[0] else rows.order > start
    if min(later.sum(), (~later).sum()) < 2:
        raise ValueError(
            f"order must set at least 2 earlier rows apart from 2 later ones, got {len(times):,} "
            f"rows at {len(np.unique(times)):,} times; leave it out"
        )
    early, late = rows.take(~later), rows.take(later)
    for k in (k for k, column in enumerate(columns) if column.levels):
        late.x[:, k] *= np.isin(late.x[:, k], early.x[:, k])
    return early, late
