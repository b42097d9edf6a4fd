"""Tables in delimited text: CSV and its relatives."""

import csv
import io
import re
from collections.abc import Iterator
from typing import TextIO

from fastsb._warnings import warn
from fastsb.tabular._grid import check_size, to_table
from fastsb.tabular._table import Table

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# Commas also occur within names and numbers: "price, €;size, m²" over 1,5;2,5 has semicolons.
_DELIMITER_ODDS = {"\t": 2.0, ";": 1.5, ",": 1.0, "|": 1.0}
_SNIFFED_CHARACTERS = 1 << 16


def _delimiter(start: str) -> str:
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    if named := re.match(r'"?sep=(.)"?\s*[\r\n]', start):
        return named[1]
    if re.fullmatch(r"[^,;\t|\r\n]++(?:\s++-?\d++(?:,\d++)?)+\s*", start):
        return ";"  # one column, with decimal commas
    return max(
        _DELIMITER_ODDS,
        key=lambda d: _DELIMITER_ODDS[d] * pattern_score(start, SimpleDialect(d, '"', "")),
    )


def _looks_like_rows(row: list[str], delimiter: str) -> bool:
    """Whether a row that spans several lines would be as many rows without its quotes.

    Each line then has the row's number of cells, and most columns agree on starting with a digit.
    """
    lines = [line.split(delimiter) for line in re.split("[\r\n]", delimiter.join(row)) if line]
    if any(len(cells) != len(row) for cells in lines):
        return False
    kinds = [{cell[0].isdigit() for cell in column if cell} for column in zip(*lines, strict=True)]
    return sum(len(kind) > 1 for kind in kinds) <= len(row) / 2


def _records(file: TextIO, delimiter: str, swallowed: dict[int, int]) -> Iterator[list[str]]:
    """`swallowed` receives, by row number, how many lines of its quoted cells look like rows."""
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    done = last_line = 0
    try:
        for row in rows:
            done, extra_lines, last_line = done + 1, rows.line_num - last_line - 1, rows.line_num
            if "\0" in "".join(row):
                raise ValueError(f"row {done} has NUL bytes, as a damaged file does; save it again")
            if extra_lines and len(row) > 1 and _looks_like_rows(row, delimiter):
                swallowed[done] = extra_lines
            yield [] if done == 1 and row and row[0].startswith("sep=") else row
    except csv.Error as error:
        raise ValueError(
            f"row {done + 1} cannot be split into cells ({error}); close its quotes, and double "
            "any quote within a cell"
        ) from error


def read_delimited(data: bytes, header: bool | None) -> Table:
    import chardet  # Only reading a file needs the CSV libraries; fitting arrays does not.

    lines = max(data.count(b"\n"), data.count(b"\r")) - 1
    data = data.removesuffix(b"\x1a")  # Ctrl-Z
    check_size(lines, 1)
    found = chardet.detect(
        data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1, no_match_encoding=None
    )
    if found["encoding"] is None:
        raise ValueError(
            "it must be CSV, xlsx or Parquet, and is not text; save it as CSV in UTF-8"
        )
    file = io.TextIOWrapper(io.BytesIO(data), found["encoding"], newline="")
    delimiter, swallowed = _delimiter(file.read(_SNIFFED_CHARACTERS)), dict[int, int]()
    file.seek(0)
    table = to_table(_records(file, delimiter, swallowed), header, expected_rows=lines)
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
