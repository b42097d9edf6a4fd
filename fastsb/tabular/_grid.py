"""Finds the table in a grid of cells: below any title, and without empty rows and columns."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsb._warnings import warn
from fastsb.tabular._table import as_text

_MOST = {"rows": 5_000_000, "columns": 2000, "cells": 100_000_000}
_INSPECTED_ROWS, _CHUNK_CELLS = 200, 200_000
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")
_INVISIBLE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\u200b"
Row = tuple[int, list[Any]]  # its number in the file, and its cells


def check_size(rows: int, columns: int) -> None:
    for (what, most), count in zip(_MOST.items(), (rows, columns, rows * columns), strict=True):
        if count > most:
            raise ValueError(
                f"a table must have at most {most:,} {what}, got {count:,}; split it, or drop some"
            )


def _text(cell: Any) -> str:
    return "" if cell is None else as_text(cell).strip(_INVISIBLE)


def _header(rows: Sequence[Row]) -> int:
    """The first row that spans most of the columns. A title or a note has a cell or two."""
    filled = [[i for i, cell in enumerate(cells) if _text(cell)] for _, cells in rows]
    width = np.quantile([len(places) for places in filled], 0.9, method="higher")
    left = min(places[0] for places in filled)
    for i, places in enumerate(filled):
        index_unnamed = places == [*range(left + 1, left + width)]
        if len(places) >= 0.75 * width or index_unnamed:
            return i
    return 0


def _body(rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    """Each with a cell for every name, and without repeats of the header."""
    short, width = [], len(names)
    for number, cells in rows:
        if len(cells) != width:
            if any(map(_text, cells[width:])):
                raise ValueError(
                    f"row {number} has {len(cells)} cells and the header has {width}; put quotes "
                    "around a cell that holds the separator, or name every column"
                )
            if len(cells) < width and names[-1]:
                short.append(number)
            cells = (cells + [None] * width)[:width]
        if _text(cells[0]) != names[0] or [*map(_text, cells)] != names:
            yield number, cells
    if short:
        warn(
            f"{len(short):,} rows, from row {short[0]}, have fewer cells than the header; their "
            "last columns are taken as blank"
        )


def _without_total(frame: pd.DataFrame) -> pd.DataFrame:
    """Unless the word is also an ordinary value of its column."""
    last = ["" if pd.isna(cell) else _text(cell) for cell in frame.iloc[-1]]
    i = next((i for i, cell in enumerate(last) if cell), 0)
    if not _TOTAL.fullmatch(last[i]) or (frame.iloc[:-1, i] == frame.iloc[-1, i]).any():
        return frame
    warn(f"row {frame.index[-1]} is a total, and is left out")
    return frame.iloc[:-1]


def to_frame(grid: Iterator[list[Any]], expected_rows: int, kind: Any) -> pd.DataFrame:
    """`kind` is the Arrow type of all the cells, or None if they are Python values of any type."""
    has_value = (lambda cells: _text("".join(cells))) if kind else lambda c: any(map(_text, c))
    rows = ((number, cells) for number, cells in enumerate(grid, 1) if has_value(cells))
    if not (start := [*itertools.islice(rows, _INSPECTED_ROWS)]):
        return pd.DataFrame()
    at = _header(start)
    names, rows = [*map(_text, start[at][1])], itertools.chain(start[at + 1 :], rows)  # type: ignore[assignment]
    if not kind:  # a workbook's rows end at their last cell, even if that only has a style
        width = max(i + 1 for _, cells in start[at:] for i, c in enumerate(cells) if _text(c))
        names = (names + [""] * width)[:width]
        rows = ((number, cells + [None] * (width - len(cells))) for number, cells in rows)
    check_size(expected_rows, len(names))
    body, numbers, parts = _body(rows, names), list[int](), [list[Any]() for _ in names]
    while chunk := [*itertools.islice(body, _CHUNK_CELLS // len(names))]:
        numbers += (number for number, _ in chunk)
        check_size(len(numbers), len(names))
        for part, cells in zip(parts, zip(*(c for _, c in chunk), strict=True), strict=True):
            part += [pa.array(cells, kind)] if kind else cells
    if not numbers:
        return pd.DataFrame()
    columns = {
        i: pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(part)))
        if kind
        else pd.Series(part, dtype=object)
        for i, part in enumerate(parts)
    }
    columns = {i: c for i, c in columns.items() if names[i] or (c.dropna() != "").any()}
    frame = pd.DataFrame(columns, copy=False)
    frame.columns, frame.index = pd.Index([names[i] for i in columns]), pd.Index(numbers)
    return _without_total(frame)
