"""Finds the table in a grid of cells: below any title, and without empty rows and columns."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from fastsb._warnings import warn
from fastsb.tabular._header import find_header, name_columns, skip_titles
from fastsb.tabular._merges import MergedCells
from fastsb.tabular._table import Table, cell_text, positional_name

_MOST = {"rows": 5_000_000, "columns": 2000, "cells": 100_000_000}
_INSPECTED_ROWS, _CHUNK_CELLS = 200, 200_000
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")
Row = tuple[int, list[Any]]  # its number in the file, and its cells


def check_bytes(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(f"{what} must be at most {most >> 20:,} MiB, got {size >> 20:,}; split it")


def check_size(rows: int, columns: int) -> None:
    for (what, most), count in zip(_MOST.items(), (rows, columns, rows * columns), strict=True):
        if count > most:
            raise ValueError(
                f"a table must have at most {most:,} {what}, got {count:,}; split it, or drop some"
            )


def _body(rows: Iterator[Row], width: int, headers: Sequence[list[str]]) -> Iterator[Row]:
    """Yield the rows with `width` cells each, and without repeats of the `headers` rows."""
    short, reference = [], "the header" if headers else "a usual row"
    first_names, last_is_named = {names[0] for names in headers}, not headers or headers[-1][-1]
    for number, cells in rows:
        if len(cells) != width:
            if any(map(cell_text, cells[width:])):
                raise ValueError(
                    f"row {number} has {len(cells)} cells and {reference} has {width}; put quotes "
                    "around a cell that holds the separator, or name every column"
                )
            if len(cells) < width and last_is_named:
                short.append(number)
            cells = (cells + [None] * width)[:width]
        if cell_text(cells[0]) not in first_names or [*map(cell_text, cells)] not in headers:
            yield number, cells
    if short:
        warn(
            f"{len(short):,} rows, from row {short[0]}, have fewer cells than {reference}; their "
            "last columns are taken as blank"
        )


def _without_total(frame: pd.DataFrame) -> pd.DataFrame:
    """Unless the word is also an ordinary value of its column."""
    last = ["" if pd.isna(cell) else cell_text(cell) for cell in frame.iloc[-1]]
    i = next((i for i, cell in enumerate(last) if cell), 0)
    if not _TOTAL.fullmatch(last[i]) or (frame.iloc[:-1, i] == frame.iloc[-1, i]).any():
        return frame
    warn(f"row {frame.index[-1]} is a total, and is left out")
    return frame.iloc[:-1]


def _read_columns(
    body: Iterator[Row], width: int, *, all_text: bool
) -> tuple[list[int], list[list[Any]]]:
    """Return the rows' numbers, and each column's cells; or, if `all_text`, its Arrow chunks."""
    numbers, columns = list[int](), [list[Any]() for _ in range(width)]
    while chunk := [*itertools.islice(body, _CHUNK_CELLS // width)]:
        numbers += (number for number, _ in chunk)
        check_size(len(numbers), width)
        for column, cells in zip(columns, zip(*(c for _, c in chunk), strict=True), strict=True):
            column += [pa.array(cells, pa.string())] if all_text else cells
    return numbers, columns


def to_table(
    grid: Iterator[list[Any]],
    header: bool | None,
    *,
    expected_rows: int = 0,
    merges: MergedCells | None = None,
) -> Table:
    """Return the table in the rows of a text file, or in those of a worksheet with its `merges`.

    `header` is as in `read_table`. A text file's cells are strings, and a worksheet's any values.
    """
    all_text, merges = merges is None, merges or MergedCells()
    has_value = (lambda c: cell_text("".join(c))) if all_text else lambda c: any(map(cell_text, c))
    rows: Iterator[Row] = ((n, cells) for n, cells in enumerate(grid, 1) if has_value(cells))
    if not (start := [*itertools.islice(rows, _INSPECTED_ROWS)]):
        return Table(pd.DataFrame())
    texts = [(number, [*map(cell_text, cells)]) for number, cells in start]
    check_size(0, max(len(cells) - cells.count("") for _, cells in texts))
    if header is False:
        layout = skip_titles(texts, merges)
    else:
        layout = find_header(texts, merges, trusted=bool(header))
    rows, sample = itertools.chain(start[layout.end :], rows), [*layout.rows, *texts[layout.end :]]
    if all_text:
        width = statistics.mode(len(cells) for _, cells in layout.rows or sample)
    else:  # A worksheet's rows end at their last cell, even if that only has a style.
        width = max(i + 1 for _, cells in sample for i, cell in enumerate(cells) if cell)
        rows = ((number, cells + [None] * (width - len(cells))) for number, cells in rows)
    check_size(expected_rows, width)
    headers = [(cells + [""] * width)[:width] for _, cells in (*layout.groups, *layout.rows)]
    numbers, parts = _read_columns(_body(rows, width, headers), width, all_text=all_text)
    if not numbers:
        return Table(pd.DataFrame())

    def as_series(part: list[Any]) -> pd.Series:
        if all_text:
            return pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(part)))
        return pd.Series(part, dtype=object)

    if layout.rows:
        needed = {i for names in headers[len(layout.groups) :] for i in range(width) if names[i]}
    else:  # Columns are known by their position, so an empty one stays unless it widens another.
        needed = {*range(width)} - merges.covered_columns(width)
    columns = {
        i: part
        for i, part in enumerate(parts)
        if i in needed or (as_series(part).dropna() != "").any()
    }
    captions = merges.fill_across(columns, numbers)
    if layout.rows:
        names, aliases = name_columns(layout, [*columns], merges)
    else:
        names = [*map(positional_name, range(len(columns)))]
        aliases = {k: str(k + 1) for k in range(len(columns))}
    frame = pd.DataFrame({i: as_series(part) for i, part in columns.items()}, copy=False)
    frame.columns, frame.index = pd.Index(names), pd.Index(numbers)
    if captions:
        warn(
            f"{len(captions):,} rows, from row {captions[0]}, hold only a merged heading or note, "
            "and are left out"
        )
        frame = frame.drop(index=captions)
    table = Table(_without_total(frame) if len(frame) else frame, in_file=True)
    table.has_header, table.aliases = bool(layout.rows), aliases
    return table
