"""Table files: delimited text, xlsx and Parquet, told apart by their contents."""

import csv
import io
import itertools
import os
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow as pa

from fastsb._tables._grid import check_size, to_frame
from fastsb._tables._parquet_size import expanded_bytes
from fastsb._tables._table import Table
from fastsb._warnings import warn

_MOST_BYTES, _MOST_XLSX_BYTES, _SNIFFED = 1 << 30, 1 << 28, 1 << 18
_DELIMITERS = "\t;,|"  # in a tie the first wins: 1,5;2,5 has semicolons
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an .xls or a password-protected workbook; save it as plain .xlsx",
    b"\x1f\x8b": "compressed; unpack it",
    b"%PDF": "a PDF; export the table as CSV",
}
_FORMATS = "CSV, xlsx or Parquet"


def _check_bytes(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(f"{what} must be at most {most >> 20:,} MiB, got {size >> 20:,}; split it")


def _decoded(data: bytes) -> str:
    if b"\0" not in data:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError:
            pass
    allowed = _ENCODINGS if b"\0" in data else ["utf_16", "cp1252"]
    best = charset_normalizer.from_bytes(data, cp_isolation=allowed, threshold=1).best()
    if best is None or "\0" in (text := str(best)):
        raise ValueError(
            f"it must be {_FORMATS}, and is not text, or has NUL bytes; save it as CSV in UTF-8"
        )
    return text


def _delimiter(start: str) -> str:
    """The one that splits the most rows into equally many cells."""
    if named := re.match(r'"?sep=(.)"?\s*[\r\n]', start):
        return named[1]
    if re.fullmatch(r"[^,;\t|\r\n]++(?:\s++-?\d++(?:,\d++)?)+\s*", start):
        return ";"  # one column, with decimal commas

    def agreeing(delimiter: str) -> int:
        rows = csv.reader(start.splitlines()[:200], delimiter=delimiter, skipinitialspace=True)
        try:
            return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        except csv.Error:
            return 0

    best = max(_DELIMITERS, key=agreeing)
    return best if agreeing(best) else ","


def _looks_like_rows(row: list[str], delimiter: str) -> bool:
    """Whether a row that spans several lines would be as many rows without its quotes.

    Each line then has the row's number of cells, and most columns agree on starting with a digit.
    """
    lines = [line.split(delimiter) for line in re.split("[\r\n]", delimiter.join(row)) if line]
    if any(len(cells) != len(row) for cells in lines):
        return False
    kinds = [{cell[0].isdigit() for cell in column if cell} for column in zip(*lines, strict=True)]
    return sum(len(kind) > 1 for kind in kinds) <= len(row) / 2


def _records(text: str, delimiter: str, swallowed: dict[int, int]) -> Iterator[list[str]]:
    """`swallowed` receives, by row number, how many lines of its quoted cells look like rows."""
    # StringIO would hold four bytes for each character. No pattern may scan a long run twice.
    end = max(text.rfind("\n"), text.rfind("\r")) + 1
    ended = re.compile(r"[^\r\n]*(?:\r{0,8}\n|\r)").finditer(text, 0, end)
    lines = (line[0] for line in itertools.chain(ended, re.finditer(r"[^\x1a]+", text[end:])))
    rows, done = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    last_line = 0
    try:
        for row in rows:
            done, extra_lines, last_line = done + 1, rows.line_num - last_line - 1, rows.line_num
            if extra_lines and len(row) > 1 and _looks_like_rows(row, delimiter):
                swallowed[done] = extra_lines
            yield [] if done == 1 and row and row[0].startswith("sep=") else row
    except csv.Error as error:
        raise ValueError(
            f"row {done + 1} cannot be split into cells ({error}); close its quotes, and double "
            "any quote within a cell"
        ) from error


def _read_text(data: bytes) -> Table:
    lines = max(data.count(b"\n"), data.count(b"\r")) - 1
    check_size(lines, 1)
    text = _decoded(data)
    delimiter = _delimiter(text[:_SNIFFED])
    swallowed: dict[int, int] = {}
    frame = to_frame(_records(text, delimiter, swallowed), lines, pa.string())
    if swallowed:
        row = min(swallowed)
        cells = frame.loc[row].items() if row in frame.index else ()
        place = "".join([f"column {n!r}, " for n, c in cells if re.search("[\r\n]", str(c))][:1])
        warn(
            f"quotes fold {sum(swallowed.values()):,} lines that look like rows into other rows' "
            f"cells, from {place}row {row}; remove a stray quote, or write it as four quotes"
        )
    return Table(frame, True, delimiter == ";")


def _shown(cell: Any) -> Any:
    """A cell's value. A number that is formatted as 007 is that text."""
    padded = type(cell.value) is int and re.fullmatch("00+", cell.number_format)
    return str(cell.value).zfill(len(padded[0])) if padded else cell.value


def _sheet_rows(sheet: Any) -> Iterator[list[Any]]:
    """A workbook stores repeated text once, so its size does not bound that of its cells."""
    characters = 0
    for row in sheet.iter_rows():
        cells = [*map(_shown, row)]
        characters += sum(len(cell) for cell in cells if type(cell) is str)
        _check_bytes(characters, _MOST_BYTES, "its text, unpacked,")
        yield cells


def _choose_sheet(book: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise ValueError(f"--sheet must be one of {', '.join(map(repr, sheets))}; got {name!r}")
        return sheets[name]
    filled = []
    for sheet in (sheet for sheet in sheets.values() if sheet.sheet_state == "visible"):
        sheet.reset_dimensions()
        rows = itertools.islice(sheet.iter_rows(values_only=True), 100)
        if sum(any(cell is not None for cell in row) for row in rows) > 1:
            filled.append(sheet)
    if len(filled) > 1:
        warnings.warn(f"reading the sheet {filled[0].title!r}; --sheet picks another", stacklevel=2)
    return (filled or book.worksheets)[0]


def _read_xlsx(data: bytes, name: str | None) -> Table:
    import openpyxl

    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        _check_bytes(unpacked, _MOST_XLSX_BYTES, "a workbook, unpacked,")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it skips
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            with closing(book):
                sheet = _choose_sheet(book, name)
                sheet.reset_dimensions()  # some programs record wrong ones
                return Table(to_frame(_sheet_rows(sheet), 0, None), True)
    except ValueError:
        raise
    except Exception as error:  # zip, XML and openpyxl each have errors of their own
        raise ValueError(f"it is not a whole xlsx workbook ({error}); save it again") from error


def _read_parquet(data: bytes) -> Table:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows, len(file.schema_arrow))
        for size in expanded_bytes(data):
            _check_bytes(size, 2 * _MOST_BYTES, "its data, unpacked,")
        frame = file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is not a whole Parquet file ({error}); save it again") from error
    frame = frame.loc[:, [not name.startswith("__index_level_") for name in frame.columns]]
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return Table(frame.rename(columns=str.strip).dropna(how="all"), True)


def read_table(path: str | os.PathLike[str], sheet: str | None = None) -> Table:
    """Rows are numbered as a spreadsheet shows them. Text cells stay text."""
    try:
        with Path(path).open("rb") as file:
            _check_bytes(os.fstat(file.fileno()).st_size, _MOST_BYTES, "a table")
            data = file.read() if file.seekable() else file.read(_MOST_BYTES + (1 << 20))
        _check_bytes(len(data), _MOST_BYTES, "a table")
        for start, problem in _FOREIGN.items():
            if data.startswith(start):
                raise ValueError(f"it must be {_FORMATS}, and is {problem}")
        if data.startswith(b"PK\3\4"):
            table = _read_xlsx(data, sheet)
        else:
            table = _read_parquet(data) if data.startswith(b"PAR1\x15") else _read_text(data)
        if not len(table):
            raise ValueError("it must have a header and at least one row below it, and has not")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return table
