"""Finds the table in a grid of cells: below any title, and without empty rows and columns."""

import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastsb._types import Untyped
from fastsb._warnings import warn
from fastsb.tabular import _text
from fastsb.tabular._distinct import as_bytes
from fastsb.tabular._header import Header, find_header, name_columns, skip_titles
from fastsb.tabular._merges import MergedCells
from fastsb.tabular._table import Cells, Table, cell_text, positional_name

_SIZE_LIMITS = {"rows": 5_000_000, "columns": 2000, "cells": 100_000_000}
INSPECTED_ROWS = 200
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")
Row = tuple[int, list[Untyped]]  # A row is its number in the file, and its cells.


class Layout(NamedTuple):
    """What a file's first rows show: its header, its number of columns and where its data start."""

    header: Header
    width: int
    first_number: int


class Grid(NamedTuple):
    """A file's rows, cut or padded to the width of its layout.

    Attributes:
        columns: The cells of each column.
        numbers: (rows,) each row's number in the file, in ascending order.
        lengths: (rows,) how many cells it had.
        overfull: (rows,) whether it has lost a cell that was not blank.
    """

    columns: Sequence[Cells]
    numbers: np.ndarray
    lengths: np.ndarray
    overfull: np.ndarray


def check_bytes(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(f"{what} must be at most {most >> 20:,} MiB, got {size >> 20:,}; split it")


def check_size(rows: int, columns: int) -> None:
    for (what, most), count in zip(
        _SIZE_LIMITS.items(), (rows, columns, rows * columns), strict=True
    ):
        if count > most:
            raise ValueError(
                f"a table must have at most {most:,} {what}, got {count:,}; split it, or drop some"
            )


def _row_texts(cells: list[Untyped], *, are_strings: bool) -> list[str]:
    """Return `cell_text` of each cell. Most rows of a text file have nothing to strip."""
    if are_strings and (joined := "".join(cells)).isprintable() and " " not in joined:
        return cells
    return [*map(cell_text, cells)]


def find_layout(
    rows: Iterable[Row], header: bool | None, merges: MergedCells | None
) -> Layout | None:
    """Inspect the first of the `rows`, which must not be blank. Return None if there are none.

    `header` is as in `read_table`. A worksheet has `merges`, and a text file has None.
    """
    first_rows = itertools.islice(rows, INSPECTED_ROWS)
    texts = [(n, _row_texts(cells, are_strings=merges is None)) for n, cells in first_rows]
    if not texts:
        return None
    check_size(0, max(len(cells) - cells.count("") for _, cells in texts))
    if header is False:
        top = skip_titles(texts, merges or MergedCells())
    else:
        top = find_header(texts, merges or MergedCells(), trusted=bool(header))
    sample = [*top.rows, *texts[top.end :]]
    if merges is None:
        width = statistics.mode(len(cells) for _, cells in top.rows or sample)
    else:  # A worksheet's rows end at their last cell, even if that only has a style.
        width = max(i + 1 for _, cells in sample for i, cell in enumerate(cells) if cell)
    check_size(0, width)
    return Layout(top, width, texts[top.end - 1][0] + 1 if top.end else texts[0][0])


def _shown(cells: Cells) -> pa.Array:
    """Return `cell_text` of each cell."""
    if isinstance(cells, np.ndarray):
        return pa.array([*map(cell_text, cells)], pa.string())
    return pc.utf8_trim(pa.array(cells), _text.INVISIBLE)


def _may_show(cells: Cells, texts: Sequence[str]) -> np.ndarray:
    """Flag the cells whose first byte does not rule out that they show one of the `texts`."""
    if isinstance(cells, np.ndarray):
        return np.ones(len(cells), bool)
    is_possible = np.zeros(256, bool)
    is_possible[[text.encode()[0] for text in (*texts, *_text.INVISIBLE) if text]] = True
    flags = []
    for codes, offsets in map(as_bytes, pa.chunked_array(pa.array(cells)).chunks):
        first_bytes = np.append(codes, np.uint8(0)).take(offsets[:-1])
        flags.append(is_possible.take(first_bytes) | (offsets[:-1] == offsets[1:]))
    return np.concatenate(flags)


def _rows_that_show(
    columns: Sequence[Cells], patterns: Sequence[Sequence[str]], start: int
) -> np.ndarray:
    """Return the rows from `start` on whose cells show the same texts as one of the `patterns`.

    Each column rules out rows, so the later columns are read only in the few that are left.
    """
    rows = start + np.flatnonzero(_may_show(columns[0], [p[0] for p in patterns])[start:])
    agrees = np.ones((len(patterns), len(rows)), bool)
    for i, cells in enumerate(columns):
        if len(rows):
            texts = _shown(cells[rows])
            agrees &= [_text.flags(pc.equal(texts, pattern[i])) for pattern in patterns]
            left = np.flatnonzero(agrees.any(0))
            rows, agrees = rows[left], agrees.take(left, 1)
    return rows


def _body(grid: Grid, layout: Layout, headers: Sequence[list[str]]) -> Grid:
    """Return the rows of data: those below the header that are not blank, and do not repeat it."""
    start, width = int(np.searchsorted(grid.numbers, layout.first_number)), layout.width
    columns, (numbers, lengths, overfull) = grid.columns, grid[1:]
    reference = "the header" if headers else "a usual row"
    if (row := _text.first_true(overfull[start:])) >= 0:
        raise ValueError(
            f"row {numbers[start + row]} has {lengths[start + row]} cells and {reference} has "
            f"{width}; put quotes around a cell that holds the separator, or name every column"
        )
    kept = np.ones(len(numbers), bool)
    kept[:start] = kept[_rows_that_show(columns, [[""] * width, *headers], start)] = False
    end = _text.first_true(~np.append(kept[start:], False)) + start
    rows = kept if kept[end:].any() else slice(start, end)  # A slice copies nothing.
    body = Grid([cells[rows] for cells in columns], numbers[rows], lengths[rows], overfull[rows])
    if len(short := body.numbers[body.lengths < width]) and (not headers or headers[-1][-1]):
        warn(
            f"{len(short):,} rows, from row {short[0]}, have fewer cells than {reference}; their "
            "last columns are taken as blank"
        )
    return body


def _without_total(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop a last row of totals, unless its label is also an ordinary value of its column."""
    last = (frame.iat[-1, i] for i in range(frame.shape[1]))
    filled = ((i, cell) for i, cell in enumerate(last) if not pd.isna(cell) and cell_text(cell))
    i, cell = next(filled, (0, ""))
    if not _TOTAL.fullmatch(cell_text(cell)) or (frame.iloc[:-1, i] == cell).any():
        return frame
    warn(f"row {frame.index[-1]} is a total, and is left out")
    return frame.iloc[:-1]


def to_table(grid: Grid, layout: Layout, merges: MergedCells) -> Table:
    """Return the table in the rows of a text file, or in those of a worksheet with its `merges`."""
    header, width = layout.header, layout.width
    headers = [(cells + [""] * width)[:width] for _, cells in (*header.groups, *header.rows)]
    body = _body(grid, layout, headers)
    if not len(body.numbers):
        return Table(pd.DataFrame())
    check_size(len(body.numbers), width)
    if header.rows:
        needed = {i for names in headers[len(header.groups) :] for i in range(width) if names[i]}
    else:  # Columns are known by their position, so an empty one stays unless it widens another.
        needed = {*range(width)} - merges.covered_columns(width)
    columns = {
        i: cells
        for i, cells in enumerate(body.columns)
        if i in needed or np.asarray(cells[pd.notna(cells)] != "").any()
    }
    for i in columns.keys() & range(body.lengths.min(), width):
        columns[i][body.lengths <= i] = None
    captions = merges.fill_across(columns, body.numbers)
    if header.rows:
        names, aliases = name_columns(header, [*columns], merges)
    else:
        names = [*map(positional_name, range(len(columns)))]
        aliases = {k: str(k + 1) for k in range(len(columns))}
    frame = pd.DataFrame(columns, dtype=body.columns[0].dtype, copy=False)
    frame.columns, frame.index = pd.Index(names), pd.Index(body.numbers, copy=False)
    if captions:
        warn(
            f"{len(captions):,} rows, from row {captions[0]}, hold only a merged heading or note, "
            "and are left out"
        )
        frame = frame.drop(index=captions)
    table = Table(_without_total(frame) if len(frame) else frame, in_file=True)
    table.has_header, table.aliases = bool(header.rows), aliases
    return table
