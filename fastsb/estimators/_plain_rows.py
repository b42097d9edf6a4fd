"""Reads a few rows that need no parsing and no warning, without the cost of building a table."""

import datetime
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from fastsb.estimators._data_warnings import familiar_bounds
from fastsb.estimators._predictor import Predictor
from fastsb.tabular import Column, as_text

_MOST_CELLS = 4096
_NUMBERS = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})
_EPOCH, _DAY = datetime.datetime(1970, 1, 1), datetime.timedelta(days=1)


class PlainRows:
    """Reads rows of plain cells without building a table.

    A plain cell is a number or a date within the familiar range, a level exactly as training spelt
    it, or a blank where training had some.
    """

    def __init__(self, predictor: Predictor, columns: Sequence[Column], is_named: bool) -> None:
        self._names, self._is_named = [column.name for column in columns], is_named
        self._positions = [i for i, column in enumerate(columns) if column.used]
        self._columns = [columns[i] for i in self._positions]
        self._codes = [{level: k for k, level in enumerate(c.levels, 1)} for c in self._columns]
        self._bounds = {k: familiar_bounds(*ends) for k, ends in predictor.encoder.ranges().items()}
        self._may_be_blank = {*predictor.encoder.layout.with_missing}

    def _cells(self, x: object) -> Iterable[Sequence[object]] | None:
        """Return the used cells of each row."""
        if isinstance(x, pd.DataFrame | np.ndarray):
            is_frame = isinstance(x, pd.DataFrame)
            if x.ndim != 2 or x.shape[1] != len(self._names) or not 0 < x.size <= _MOST_CELLS:
                return None
            if is_frame != self._is_named or type(x) not in (pd.DataFrame, np.ndarray):
                return None
            if isinstance(x, pd.DataFrame) and x.columns.tolist() != self._names:
                return None
            cells = x.to_numpy() if isinstance(x, pd.DataFrame) else x
            return cells[:, self._positions].tolist() if cells.dtype.kind in "fiuO" else None
        records = [x] if isinstance(x, Mapping) else x
        if not (isinstance(records, list) and 0 < len(records) * len(self._names) <= _MOST_CELLS):
            return None
        if all(isinstance(record, Mapping) for record in records):
            return ([record.get(c.name, self) for c in self._columns] for record in records)
        if not self._is_named and all(
            type(r) is list and len(r) == len(self._names) for r in records
        ):
            return ([row[i] for i in self._positions] for row in records)
        return None

    def _value(self, k: int, cell: object) -> float | None:
        column, kind = self._columns[k], type(cell)
        if cell is None or (kind in _NUMBERS and cell != cell):
            return (
                self._codes[k].get("")
                if column.levels
                else math.nan
                if k in self._may_be_blank
                else None
            )
        if column.levels:
            is_plain = kind in (str, bool, np.bool_) or kind in _NUMBERS
            return self._codes[k].get(as_text(cell)) if is_plain else None
        if column.kind == "number" and kind in _NUMBERS:
            value = float(cell)  # type: ignore[arg-type]
        elif column.zoned is False and isinstance(cell, datetime.datetime) and cell.tzinfo is None:
            value = math.nan if cell is pd.NaT else (cell - _EPOCH) / _DAY
        else:
            return None
        return value if self._bounds[k][0] <= value <= self._bounds[k][1] else None

    def read(self, x: object) -> np.ndarray | None:
        """Return the rows as the predictor takes them, or None unless all their cells are plain."""
        if (cells := self._cells(x)) is None:
            return None
        rows = [[self._value(k, cell) for k, cell in enumerate(row)] for row in cells]
        return None if any(None in row for row in rows) else np.array(rows, np.float64)
