"""Writes a table with further columns. No cell of text can become a formula."""

import datetime
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastsb._files import write_atomically
from fastsb._types import Untyped
from fastsb.tabular import _text
from fastsb.tabular._columns import Column, kind_of
from fastsb.tabular._dates import has_short_years
from fastsb.tabular._distinct import as_bytes, digit_shapes
from fastsb.tabular._positions import match_columns
from fastsb.tabular._table import Table, as_arrow, as_strings, as_text

_CHUNK_ROWS, _XLSX_ROWS = 50_000, 1_048_575
_LEAST_WITH_EXPONENT = 1e10  # Arrow writes numbers from this size on with an exponent.
_PLAIN_NUMBER = r"^(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?)?$"
_OTHER_FORMATS = (
    "arrow avro bz2 db dta feather gz h5 hdf5 htm html ipc json jsonl md ndjson npy npz ods orc "
    "pdf pickle pkl pq rds sav sqlite xls xlsb xlsm xml xz yaml yml zip zst"
)


def check_format(path: str | os.PathLike[str]) -> None:
    """Raises ValueError if `write_table` would refuse the name: it promises another format.

    Args:
        path: The name of a file to write.

    Examples:
        >>> fastsb.tabular.check_format("priced.xlsx")
    """
    path = Path(path)
    if path.suffix.lower().removeprefix(".") in _OTHER_FORMATS.split():
        raise ValueError(
            f"the output must be a .csv, .tsv, .xlsx or .parquet file, got {path.name}; choose one"
        )


def _as_dates(table: Table, i: int, order: str) -> pd.Series:
    """Return a column as dates, unless those would lose or invent a zone, a day or a century."""
    texts = table.texts(i)
    if table.years_from is None and has_short_years(table, i):
        return table.frame.iloc[:, i]
    if _text.are_zoned(texts).any() or _text.matches(texts, r"^\d{4}-\d\d$").any():
        return table.frame.iloc[:, i]
    days = table.days(i, order)[0]
    filled, cells = ~np.isnan(days), table.frame.iloc[:, i].to_numpy(object, copy=True)
    moments = np.round(days[filled] * 86_400_000).astype("M8[ms]")
    cells[filled] = (moments if (days[filled] % 1).any() else moments.astype("M8[D]")).tolist()
    return pd.Series(cells, table.frame.index, object)


def _typed_cells(table: Table, columns: Sequence[Column], suffix: str) -> Iterator[pd.Series]:
    """Yield the columns for a format with types.

    Categories keep their spelling, and a workbook gets real dates.
    """
    known = {_text.normalise(column.name): column for column in columns}
    for i, name in enumerate(table.names):
        column = known.get(_text.normalise(name), Column(name, "ignored"))
        cells = table.frame.iloc[:, i]
        if table.stored_as(i) == "text" and column.verbatim:
            if _text.matches(table.texts(i), r"[^-\d]").any():
                cells = pd.Series(cells.to_numpy(object), cells.index)
        elif table.stored_as(i) == "text" and suffix == ".xlsx" and kind_of(table, i) == "date":
            # The column is unused, and is not all dates or has no clear order.
            with suppress(ValueError):
                cells = _as_dates(table, i, column.note if column.kind == "date" else "")
        yield cells


def _strings(cells: pd.Series) -> pa.Array:
    """Return each cell as text, with null for a missing one."""
    if cells.dtype.kind in "iu":
        return as_arrow(cells).cast(pa.string())
    if cells.dtype.kind == "f":
        return _float_strings(cells)
    is_naive = cells.dtype.kind == "M" and isinstance(cells.dtype, np.dtype)
    if is_naive and not (cells.to_numpy() > (seconds := cells.to_numpy("M8[s]"))).any():
        return pc.replace_substring(pa.array(seconds).cast(pa.string()), " 00:00:00", "")
    # `as_strings` spells equal values alike, such as 1 and True, and takes no lists.
    if cells.dtype == object and pd.api.types.infer_dtype(cells) not in (
        "string",
        "date",
        "integer",
    ):
        plain = (cell if pd.api.types.is_scalar(cell) else str(cell) for cell in cells)
        return pa.array([None if pd.isna(cell) else as_text(cell) for cell in plain], pa.string())
    return as_strings(cells)


def _float_strings(cells: pd.Series) -> pa.Array:
    """Return the shortest texts that read back as these numbers. A whole one keeps its point."""
    is_double = np.dtype(getattr(cells.dtype, "numpy_dtype", cells.dtype.type)).itemsize > 4
    values = cells.to_numpy(np.float64 if is_double else np.float32, na_value=np.nan)
    texts = pa.array(values, from_pandas=True).cast(pa.string())
    if (is_whole := (values == np.floor(values)) | (abs(values) >= _LEAST_WITH_EXPONENT)).any():
        codes, wholes = pd.factorize(values[is_whole] + 0)  # Adding 0 turns -0 into 0.
        texts = pc.replace_with_mask(texts, is_whole, pa.array(wholes.astype(str)).take(codes))
    return texts


def _csv_cells(cells: pd.Series, delimiter: str) -> pa.Array:
    """Return the cells as text, with an apostrophe before whatever a spreadsheet would evaluate,
    and with quotes where they are needed."""
    texts = _strings(cells)
    if cells.dtype.kind in "iufbM":
        return texts
    shapes, codes = digit_shapes(texts)
    if (risky := _text.matches(shapes, r"^(\s*[-+=@]|[\t\r])")).any():
        suspects = shapes.filter(risky)
        is_number = _text.are_numbers(_text.plain_numerals(suspects))
        risky[risky] = ~is_number & ~_text.matches(suspects, "^[-+]+$")
    if risky.any():
        texts = pc.if_else(risky[codes], pc.binary_join_element_wise("'", texts, ""), texts)
    if (needs_quotes := _text.matches(shapes, f'["\r\n{delimiter}]')).any():
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        texts = pc.if_else(needs_quotes[codes], quoted, texts)
    return texts


def _csv_lines(columns: Sequence[pa.Array], delimiter: str) -> str:
    """Join the columns into lines.

    Arrow's own writer would put quotes around every text, and these columns are all text.
    """

    def joined(parts: Sequence[pa.Array | pa.Scalar], separator: str) -> pa.Array:
        large = [part.cast(pa.large_string()) for part in (*parts, pa.scalar(separator))]
        return pc.binary_join_element_wise(*large, null_handling="replace")

    *others, last = columns
    if not others:  # An empty line would not be read as a row.
        last = pc.if_else(pc.equal(last.fill_null(""), ""), '""', last)
    lines = joined([*others, joined([last, pa.scalar("")], "\n")], delimiter)
    return str(as_bytes(lines)[0].data, "utf-8")


def csv_chunks(frame: pd.DataFrame, delimiter: str = ",") -> Iterator[str]:
    names = _csv_cells(pd.Series(frame.columns, dtype=object), delimiter)
    yield _csv_lines([names[i : i + 1] for i in range(len(names))], delimiter)
    for start in range(0, len(frame), _CHUNK_ROWS):
        part = frame.iloc[start : start + _CHUNK_ROWS]
        yield _csv_lines([_csv_cells(cells, delimiter) for _, cells in part.items()], delimiter)


def _typed(cells: pd.Series, numbers: bool, may_mix: bool) -> pd.Series:
    """Convert text that is plainly numbers to numbers.

    Mixed types become text, unless the format may mix them.
    """
    if isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "U":
        shapes = digit_shapes(texts := _strings(cells)).values
        if numbers and _text.matches(shapes, _PLAIN_NUMBER).all():
            if _text.matches(shapes, "^$").any():
                texts = _text.null_where(pc.equal(texts, ""), texts)
            dtype = pa.int64() if _text.matches(shapes, r"^-?\d+$").all() else pa.float64()
            return pd.Series(texts.cast(dtype).to_numpy(zero_copy_only=False), cells.index)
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

    def cell(value: Untyped) -> object:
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


def write_table(
    table: Table,
    added: pd.DataFrame,
    output: str | os.PathLike[str] | TextIO,
    *,
    columns: Sequence[Column] = (),
) -> None:
    """Writes a table with the `added` columns beside it, atomically.

    Args:
        table: From `read_table`.
        added: A row for each of the table's.
        output: By its extension, xlsx, Parquet, tabs for .tsv, or else CSV, in UTF-8; or an open
            text file, for CSV.
        columns: How a model reads them. In xlsx and Parquet, its categories keep their spelling.
            A table without a header is written with their names.

    Examples:
        >>> _ = Path("houses.csv").write_text("id,area\\n007,54.5\\n008,71\\n")
        >>> table, added = fastsb.tabular.read_table("houses.csv"), pd.DataFrame({"a": [1, 2]})
        >>> fastsb.tabular.write_table(table, added, "priced.xlsx")
    """
    if len(added) != len(table):
        raise ValueError(f"added must have the table's {len(table):,} rows, got {len(added):,}")
    if not table.has_header:
        table = match_columns(table, columns)
    whole = table.extended(added)
    if not isinstance(output, str | os.PathLike):
        return output.writelines(csv_chunks(whole.frame))
    check_format(path := Path(output))
    suffix = path.suffix.lower()
    if suffix not in (".xlsx", ".parquet"):
        chunks = csv_chunks(whole.frame, "\t" if suffix == ".tsv" else ",")
        return write_atomically(path, (chunk.encode() for chunk in chunks))
    if suffix == ".xlsx" and len(table) > _XLSX_ROWS:
        raise ValueError(f"xlsx holds {_XLSX_ROWS:,} rows, got {len(table):,}; write a .csv file")
    cells = [*_typed_cells(table, columns, suffix), *(c for _, c in added.items())]
    typed = [
        _typed(cell_value, table.has_points, may_mix=suffix == ".xlsx") for cell_value in cells
    ]
    write_atomically(path, (_xlsx if suffix == ".xlsx" else _parquet)(whole.names, typed))
