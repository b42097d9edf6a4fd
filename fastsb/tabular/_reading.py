"""Table files: delimited text, xlsx and Parquet, told apart by their contents."""

import io
import itertools
import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fastsb import _checks
from fastsb._warnings import warn
from fastsb.tabular._delimited import read_delimited
from fastsb.tabular._grid import check_size, to_frame
from fastsb.tabular._parquet_size import expanded_bytes
from fastsb.tabular._table import Table

_MOST_BYTES, _MOST_XLSX_BYTES = 1 << 30, 1 << 28
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an .xls or a password-protected workbook; save it as plain .xlsx",
    b"\x1f\x8b": "compressed; unpack it",
    b"%PDF": "a PDF; export the table as CSV",
}


def _check_bytes(size: int, most: int, what: str) -> None:
    if size > most:
        raise ValueError(f"{what} must be at most {most >> 20:,} MiB, got {size >> 20:,}; split it")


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
        warn(f"reading the sheet {filled[0].title!r}; --sheet picks another")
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
                return Table(to_frame(_sheet_rows(sheet), 0, None), in_file=True)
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
    return Table(frame.rename(columns=str.strip).dropna(how="all"), in_file=True)


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    years_from: int | None = None,
) -> Table:
    """Reads CSV, xlsx or Parquet, for `split_target` or an estimator's predictions.

    Rows are numbered as a spreadsheet shows them. Text cells stay text.

    Args:
        sheet: Of a workbook; by default, the first that holds a table.
        decimal: "." or ",", for the columns whose cells leave it open.
        dates: "dmy", "mdy" or "ymd", likewise.
        years_from: The earliest year that a two-digit year stands for. With 1930, 30 is 1930 and
            29 is 2029. By default, a column's dates decide, or those that the model was fitted on.

    Examples:
        >>> _ = Path("houses.csv").write_text("area;price\\n54,5;210\\n71,0;305\\n")
        >>> fastsb.tabular.read_table("houses.csv", decimal=",").frame.shape
        (2, 2)
    """
    given = {
        "decimal": "" if decimal is None else _checks.choice("decimal", decimal, (".", ",")),
        "dates": "" if dates is None else _checks.choice("dates", dates, ("dmy", "mdy", "ymd")),
    }
    if years_from is not None:
        years_from = _checks.integer("years_from", years_from, 1000, 9900)
    try:
        with Path(path).open("rb") as file:
            _check_bytes(os.fstat(file.fileno()).st_size, _MOST_BYTES, "a table")
            data = file.read() if file.seekable() else file.read(_MOST_BYTES + (1 << 20))
        _check_bytes(len(data), _MOST_BYTES, "a table")
        for start, problem in _FOREIGN.items():
            if data.startswith(start):
                raise ValueError(f"it must be CSV, xlsx or Parquet, and is {problem}")
        if data.startswith(b"PK\3\4"):
            table = _read_xlsx(data, sheet)
        else:
            table = _read_parquet(data) if data.startswith(b"PAR1\x15") else read_delimited(data)
        if not len(table):
            raise ValueError("it must have a header and at least one row below it, and has not")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    table.given, table.years_from = given, years_from
    return table
