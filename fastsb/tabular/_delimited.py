"""Tables in delimited text: CSV and its relatives."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fastsb._warnings import warn
from fastsb.tabular._distinct import from_bytes
from fastsb.tabular._grid import Grid, check_size, find_layout, to_table
from fastsb.tabular._merges import MergedCells
from fastsb.tabular._rectangle import count_lines, rectangular_blocks
from fastsb.tabular._table import Table, cell_text

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# Commas also occur within names and numbers: "price, €;size, m²" over 1,5;2,5 has semicolons.
_DELIMITER_ODDS = {"\t": 2.0, ";": 1.5, ",": 1.0, "|": 1.0}
_SNIFFED_CHARACTERS = 1 << 16
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def _splits_evenly(start: str, delimiter: str) -> bool:
    """Return whether the rows in `start` all have the same number of cells, and more than one."""
    rows = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter)
    lengths = [len(cells) for cells in rows if cells][:-1]  # The last row may be cut off.
    return len(lengths) > 1 and 1 < min(lengths) == max(lengths)


def _delimiter(start: str) -> str:
    if named := re.match(r'"?sep=(.)"?\s*[\r\n]', start):
        if named[1] in '"\r\0' or not named[1].isascii():
            raise ValueError(
                f"the separator must be an ASCII character other than a quote, got {named[1]!r}; "
                "save it as CSV"
            )
        return named[1]
    if re.fullmatch(r"[^,;\t|\r\n]++(?:\s++-?\d++(?:,\d++)?)+\s*", start):
        return ";"  # The file has one column, with decimal commas.
    first_line = start.partition("\n")[0]
    candidates = [delimiter for delimiter in _DELIMITER_ODDS if delimiter in first_line]
    if len(candidates) == 1 and _splits_evenly(start, candidates[0]):
        return candidates[0]
    # Importing this package takes longer than reading 30 MB, so it is left for files in doubt.
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    return max(
        _DELIMITER_ODDS,
        key=lambda d: _DELIMITER_ODDS[d] * pattern_score(start, SimpleDialect(d, '"', "")),
    )


def _looks_like_rows(row: list[str], delimiter: str) -> bool:
    """Return whether a row that spans several lines would be as many rows without its quotes.

    Each line then has the row's number of cells, and most columns agree on starting with a digit.
    """
    lines = [line.split(delimiter) for line in re.split("[\r\n]", delimiter.join(row)) if line]
    if any(len(cells) != len(row) for cells in lines):
        return False
    kinds = [{cell[0].isdigit() for cell in column if cell} for column in zip(*lines, strict=True)]
    return sum(len(kind) > 1 for kind in kinds) <= len(row) / 2


def _records(lines: Iterable[str], delimiter: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row with its number, counted from `first`. Refuse a damaged row.

    Python's reader takes rows of any length and says what is wrong with them, so it reads the few
    that decide the layout, and any that are in doubt.
    """
    number = first
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            if "\0" in "".join(cells):
                raise ValueError(
                    f"row {number} has NUL bytes, as a damaged file does; save it again"
                )
            yield number, cells
            number += 1
    except csv.Error as error:
        raise ValueError(
            f"row {number} cannot be split into cells ({error}); close its quotes, and double "
            "any quote within a cell"
        ) from error


def _is_utf8(data: bytes) -> bool:
    try:
        from_bytes(data, np.array([0, len(data)])).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _as_utf8(data: bytes) -> bytes:
    """Return the text in UTF-8, without a byte order mark."""
    # Valid UTF-8 may also be UTF-16 or no text at all, but then its start has control characters.
    is_utf8 = _is_utf8(data)
    if is_utf8 and not _CONTROL_CHARACTER.search(data, endpos=_SNIFFED_CHARACTERS):
        return data.removeprefix(codecs.BOM_UTF8)
    import chardet

    inspected = _SNIFFED_CHARACTERS if is_utf8 else len(data) + 1
    encoding = chardet.detect(
        data, include_encodings=_ENCODINGS, max_bytes=inspected, no_match_encoding=None
    )["encoding"]
    if encoding is None:
        raise ValueError(
            "it must be CSV, xlsx or Parquet, and is not text; save it as CSV in UTF-8"
        )
    if not is_utf8 or encoding.lower().startswith("utf-16"):
        data = data.decode(encoding).encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _split(text: bytes | memoryview, delimiter: str, width: int) -> pa.Table:
    """Return the cells of rows that all have `width` of them, as strings."""
    names = [*map(str, range(width))]
    # The reader would drop a byte order mark from the first cell, so an empty line comes first.
    rows = pa.py_buffer(b"\n" + text)
    reading = arrow_csv.ReadOptions(use_threads=False, block_size=len(rows), column_names=names)
    parsing = arrow_csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
    )
    types = dict.fromkeys(names, pa.string())
    conversion = arrow_csv.ConvertOptions(check_utf8=False, column_types=types)
    # Arrow reserves the size of all the rows for each column. The default pool is slow to shrink
    # that.
    return arrow_csv.read_csv(rows, reading, parsing, conversion, pa.system_memory_pool())[1:]


def _read_grid(text: bytes, delimiter: str, width: int) -> tuple[Grid, dict[int, int]]:
    """Return all the rows, and by row number how many lines of its quoted cells look like rows."""
    parts, facts, swallowed = [], [], {}
    for block in rectangular_blocks(text, delimiter, width):
        for number, row in block.doubtful.items():
            lines = io.StringIO(row, newline="").readlines()
            _, cells = next(_records(lines, delimiter, number))
            if len(lines) > 1 and len(cells) > 1 and _looks_like_rows(cells, delimiter):
                swallowed[number] = len(lines) - 1
        parts.append(_split(block.text, delimiter, width))
        facts.append((block.numbers, block.lengths, block.overfull))
    columns = [*map(pd.arrays.ArrowExtensionArray, pa.concat_tables(parts).columns)]
    return Grid(columns, *map(np.concatenate, zip(*facts, strict=True))), swallowed


def read_delimited(data: bytes, header: bool | None) -> Table:
    lines = count_lines(data) - 1
    check_size(lines, 1)
    text = _as_utf8(data.removesuffix(b"\x1a"))  # Some DOS programs end a file with Ctrl-Z.
    file = io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")
    delimiter = _delimiter(file.read(_SNIFFED_CHARACTERS))
    file.seek(0)
    filled_rows = (
        (number, cells)
        for number, cells in _records(file, delimiter, 1)
        if cell_text("".join(cells)) and not (number == 1 and cells[0].startswith("sep="))
    )
    if (layout := find_layout(filled_rows, header, merges=None)) is None:
        return Table(pd.DataFrame())
    check_size(lines, layout.width)
    grid, swallowed = _read_grid(text, delimiter, layout.width)
    table = to_table(grid, layout, MergedCells())
    frame, table.semicolons = table.frame, delimiter == ";"
    if swallowed:
        row = min(swallowed)
        cells = frame.loc[row].items() if row in frame.index else ()
        place = "".join([f"column {n!r}, " for n, c in cells if re.search("[\r\n]", str(c))][:1])
        warn(
            f"quotes fold {sum(swallowed.values()):,} lines that look like rows into other rows' "
            f"cells, from {place}row {row}; remove a stray quote, or write it as four quotes"
        )
    return table
