"""Tables in xlsx workbooks."""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fastsb._warnings import warn
from fastsb.tabular._grid import (
    INSPECTED_ROWS,
    Grid,
    Row,
    check_bytes,
    check_size,
    find_layout,
    to_table,
)
from fastsb.tabular._merges import MergedCells, MergedRange
from fastsb.tabular._table import Table, cell_text

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_MOST_UNPACKED_BYTES, _MOST_CHARACTERS = 1 << 28, 1 << 30
_LAST_ROW, _LAST_COLUMN = 1_048_576, 16_384
_MERGE_ELEMENT = re.compile(rb"""<(?:\w+:)?mergeCell\s[^<>]*?\bref\s*=\s*["']([^"'<>]*)""")


def _shown(cell: "ReadOnlyCell") -> object:
    """Return a cell's value. A number that is formatted as 007 becomes that text."""
    padded = type(cell.value) is int and re.fullmatch("00+", cell.number_format)
    return str(cell.value).zfill(len(padded[0])) if padded else cell.value


def _within_text_limit(rows: Iterable[list[object]], merges: MergedCells) -> Iterator[list[object]]:
    """Yield the rows, and refuse them once their text passes the limit.

    A workbook stores repeated text once, so its own size is no bound.
    """
    characters, width = 0, 0
    for number, cells in enumerate(rows, 1):
        width = max(width, len(cells))
        characters += sum(len(cell) for cell in cells if type(cell) is str)
        for _, _, left, right in merges.wide_ranges(number):
            if type(cell := cells[left]) is str:
                characters += len(cell) * (min(right, width - 1) - left)
        check_bytes(characters, _MOST_CHARACTERS, "its text, unpacked,")
        yield cells


def _merged_ranges(sheet: "ReadOnlyWorksheet") -> Iterator[MergedRange]:
    """Yield the ranges that the sheet's XML lists after its cells.

    openpyxl's streaming reader drops them, and its other reader makes an object for each cell of
    each range, however large that is.
    """
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        xml = source.read()
    for element in _MERGE_ELEMENT.finditer(xml, max(xml.rfind(b"sheetData>"), 0)):
        left, top, right, bottom = range_boundaries(element[1].decode())
        top, bottom = sorted((top or 1, bottom or _LAST_ROW))
        left, right = sorted((left or 1, right or _LAST_COLUMN))
        yield MergedRange(top, bottom, left - 1, right - 1)


def _choose_sheet(book: "Workbook", name: str | None) -> "ReadOnlyWorksheet":
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise ValueError(f"--sheet must be one of {', '.join(map(repr, sheets))}; got {name!r}")
        return sheets[name]
    by_width: dict[int, list[ReadOnlyWorksheet]] = {1: [], 2: []}
    for sheet in (sheet for sheet in sheets.values() if sheet.sheet_state == "visible"):
        sheet.reset_dimensions()
        rows = itertools.islice(sheet.iter_rows(values_only=True), 100)
        widths = [len(row) - row.count(None) for row in rows]
        for least, candidates in by_width.items():
            if sum(width >= least for width in widths) > 1:
                candidates.append(sheet)
    filled = by_width[2] or by_width[1]  # A cover sheet has lines of text in a single column.
    if len(by_width[1]) > 1:
        warn(f"reading the sheet {filled[0].title!r}; --sheet picks another")
    return (filled or book.worksheets)[0]


def _as_grid(rows: Iterable[Row], width: int) -> Grid:
    values, facts = list[object](), list[tuple[int, int, bool]]()
    for number, cells in rows:
        values += (cells + [None] * width)[:width]
        facts.append((number, max(len(cells), width), any(map(cell_text, cells[width:]))))
        check_size(len(facts), width)
    columns = np.array(values, object).reshape(-1, width).T
    numbers, lengths, overfull = np.array(facts, int).reshape(-1, 3).T
    return Grid([*columns], numbers, lengths, overfull > 0)


def _read_rows(rows: Iterable[list[object]], header: bool | None, merges: MergedCells) -> Table:
    filled = ((number, cells) for number, cells in enumerate(rows, 1) if any(map(cell_text, cells)))
    first_rows = [*itertools.islice(filled, INSPECTED_ROWS)]
    if (layout := find_layout(first_rows, header, merges)) is None:
        return Table(pd.DataFrame())
    body = itertools.chain(first_rows[layout.header.end :], filled)
    return to_table(_as_grid(body, layout.width), layout, merges)


def read_workbook(data: bytes, name: str | None, header: bool | None) -> Table:
    import openpyxl

    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        check_bytes(unpacked, _MOST_UNPACKED_BYTES, "a workbook, unpacked,")
        with warnings.catch_warnings():
            # These warnings are about styles that openpyxl skips.
            warnings.filterwarnings("ignore", module="openpyxl")
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            with closing(book):
                sheet = _choose_sheet(book, name)
                sheet.reset_dimensions()  # Some programs record wrong dimensions.
                merges = MergedCells(_merged_ranges(sheet))
                rows = merges.fill_down([*map(_shown, row)] for row in sheet.iter_rows())
                return _read_rows(_within_text_limit(rows, merges), header, merges)
    except ValueError:
        raise
    # The zip reader, the XML parser and openpyxl each raise their own errors.
    except Exception as error:
        raise ValueError(f"it is not a whole xlsx workbook ({error}); save it again") from error
