"""Writes a table with further columns. No cell of text can become a formula."""

import csv
import datetime
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsb._files import write_atomically
from fastsb._tables import _text
from fastsb._tables._columns import Column, kind_of
from fastsb._tables._table import Table, as_arrow, as_text

_CHUNK_ROWS, _XLSX_ROWS = 20_000, 1_048_575
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?)?$"
_OTHER_FORMATS = (
    "arrow avro bz2 db dta feather gz h5 hdf5 htm html ipc json jsonl md ndjson npy npz ods orc "
    "pdf pickle pkl pq rds sav sqlite xls xlsb xlsm xml xz yaml yml zip zst"
)


def check_format(path: Path) -> None:
    """Any name that promises no other format gets CSV."""
    if path.suffix.lower().removeprefix(".") in _OTHER_FORMATS.split():
        raise ValueError(
            f"the output must be a .csv, .tsv, .xlsx or .parquet file, got {path.name}; choose one"
        )


def _as_dates(table: Table, i: int, order: str) -> Any:
    """Unchanged if a spreadsheet's dates would lose or invent something: a zone, or a day."""
    texts = table.texts(i)
    if _text.are_zoned(texts).any() or _text.matches(texts, r"^\d{4}-\d\d$").any():
        return table.frame.iloc[:, i]
    days = table.days(i, order)[0]
    filled, cells = ~np.isnan(days), table.frame.iloc[:, i].to_numpy(object, copy=True)
    moments = np.round(days[filled] * 86_400_000).astype("M8[ms]")
    cells[filled] = (moments if (days[filled] % 1).any() else moments.astype("M8[D]")).tolist()
    return pd.Series(cells, table.frame.index, object)


def prepare_cells(table: Table, columns: Sequence[Column], path: Path) -> None:
    """For a format with types: categories keep their spelling, and a workbook gets real dates."""
    if path.suffix.lower() not in (".xlsx", ".parquet"):
        return
    known = {_text.loosely(column.name): column for column in columns}
    for i, name in enumerate(table.names):
        column, cells = known.get(_text.loosely(name), Column(name, "ignored")), table.cells(i)
        if table.stored_as(i) != "text":
            continue
        if column.verbatim:
            if _text.matches(table.texts(i), r"[^-\d]").any():
                table.frame.isetitem(i, cells.to_numpy(object))
        elif path.suffix.lower() == ".xlsx" and kind_of(table, i) == "date":
            with suppress(ValueError):  # unused, and not all dates or not in a clear order
                order = column.note if column.kind == "date" else ""
                table.frame.isetitem(i, _as_dates(table, i, order))


def extended(table: Table, added: dict[str, np.ndarray]) -> pd.DataFrame:
    """A name that the table already has gets a number: prediction_2."""
    taken, columns = {*map(_text.loosely, table.names)}, {}
    for name, values in added.items():
        free = (name if k == 1 else f"{name}_{k}" for k in range(1, len(taken) + 2))
        columns[next(option for option in free if _text.loosely(option) not in taken)] = values
    return pd.concat([table.frame, pd.DataFrame(columns, index=table.frame.index)], axis=1)


def _strings(cells: pd.Series) -> Any:
    if isinstance(cells.dtype, pd.ArrowDtype):
        return as_arrow(cells)
    plain = (cell if pd.api.types.is_scalar(cell) else str(cell) for cell in cells)
    return pa.array([None if pd.isna(cell) else as_text(cell) for cell in plain], pa.string())


def _inert(cells: pd.Series) -> list[Any]:
    """With an apostrophe before whatever a spreadsheet would evaluate."""
    if cells.dtype.kind in "iu":
        return cells.tolist()
    texts = _strings(cells)
    values = texts.to_pylist()
    if (risky := _text.matches(texts, r"^(\s*[-+=@]|[\t\r])")).any():
        risky &= ~_text.are_numbers(_text.bare(texts)) & ~_text.matches(texts, "^[-+]+$")
        for row in np.flatnonzero(risky):
            values[row] = f"'{values[row]}"
    return values


def csv_chunks(frame: pd.DataFrame, delimiter: str = ",") -> Iterator[str]:
    names = _inert(pd.Series(frame.columns, dtype=object))
    for start in range(0, len(frame), _CHUNK_ROWS):
        part = frame.iloc[start : start + _CHUNK_ROWS].reset_index(drop=True)
        columns = (
            cells if cells.dtype.kind in "iuf" else _inert(cells) for _, cells in part.items()
        )
        write: Callable[..., Any] = functools.partial(
            pd.DataFrame(dict(enumerate(columns))).to_csv,
            sep=delimiter,
            index=False,
            header=names if not start else False,
            lineterminator="\n",
        )
        text = write()
        # The csv module leaves a cell unquoted that has a carriage return and no line feed.
        yield write(quoting=csv.QUOTE_NONNUMERIC) if "\r" in text else text


def _typed(cells: pd.Series, numbers: bool, may_mix: bool) -> pd.Series:
    """Text that is plainly numbers as numbers; mixed types as text, unless they may mix."""
    if isinstance(cells.dtype, pd.ArrowDtype):
        if numbers and _text.matches(_strings(cells).fill_null(""), _PLAIN_NUMBER).all():
            return pd.to_numeric(cells.astype(object).where(cells.fillna("") != "", None))
    elif pd.api.types.infer_dtype(cells) in ("mixed", "mixed-integer"):
        if may_mix and all(map(pd.api.types.is_scalar, cells)):
            return cells
        return pd.Series(_strings(cells).to_pylist(), cells.index, object)
    return cells


def _xlsx(names: list[str], columns: list[pd.Series]) -> bytes:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        if pd.isna(value):
            return None
        too_long = isinstance(value, int) and abs(value) >= 10**15
        too_early = isinstance(value, datetime.date) and value.year < 1900
        zoned = getattr(value, "tzinfo", None)
        if not (isinstance(value, str | bytes) or too_long or too_early or zoned):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", as_text(value)))
        text.data_type = "s"
        return text

    try:
        sheet.append([*map(cell, names)])
        for row in zip(*columns, strict=True):
            sheet.append([*map(cell, row)])
        book.save(file)
    except BaseException:
        # openpyxl writes through generators, which would each print an error when collected.
        for generator in (sheet._rows, sheet._writer and sheet._writer.xf):
            with suppress(Exception):
                generator.close()
        raise
    return file.getvalue()


def _parquet(names: list[str], columns: list[pd.Series]) -> bytes:
    from pyarrow import parquet

    file = io.BytesIO()
    parquet.write_table(pa.table([pa.array(cells) for cells in columns], names), file)
    return file.getvalue()


def write_table(path: Path, frame: pd.DataFrame, decimal_points: bool) -> None:
    """By the extension: xlsx, Parquet, tabs for .tsv, or else CSV. Text is UTF-8.

    `decimal_points` says that text such as 1.234 is known to have one.
    """
    check_format(path)
    suffix = path.suffix.lower()
    if suffix not in (".xlsx", ".parquet"):
        chunks = csv_chunks(frame, "\t" if suffix == ".tsv" else ",")
        return write_atomically(path, (chunk.encode() for chunk in chunks))
    if suffix == ".xlsx" and len(frame) > _XLSX_ROWS:
        raise ValueError(f"xlsx holds {_XLSX_ROWS:,} rows, got {len(frame):,}; write a .csv file")
    columns = [_typed(cells, decimal_points, suffix == ".xlsx") for _, cells in frame.items()]
    write_atomically(path, (_xlsx if suffix == ".xlsx" else _parquet)([*frame.columns], columns))
