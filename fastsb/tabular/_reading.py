"""Table files: delimited text, xlsx and Parquet, told apart by their contents."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsb import _checks
from fastsb.tabular._delimited import read_delimited
from fastsb.tabular._grid import check_bytes, check_size
from fastsb.tabular._parquet_size import expanded_bytes
from fastsb.tabular._table import Table
from fastsb.tabular._workbook import read_workbook

_MOST_BYTES = 1 << 30
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an .xls or a password-protected workbook; save it as plain .xlsx",
    b"\x1f\x8b": "compressed; unpack it",
    b"%PDF": "a PDF; export the table as CSV",
}


def _read_parquet(data: bytes) -> Table:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows, len(file.schema_arrow))
        for size in expanded_bytes(data):
            check_bytes(size, 2 * _MOST_BYTES, "its data, unpacked,")
        frame = file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is not a whole Parquet file ({error}); save it again") from error
    frame = frame.loc[:, [not name.startswith("__index_level_") for name in frame.columns]]
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return Table(frame.rename(columns=str.strip).dropna(how="all"), in_file=True)


def read_table(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    years_from: int | None = None,
) -> Table:
    """Reads CSV, xlsx or Parquet, for `split_target` or an estimator's predictions.

    Rows are numbered as a spreadsheet shows them. Text cells stay text.

    Args:
        header: False if the first row is data: the columns are then column_1, column_2 and so on.
            True if it has names, even such as look like data. By default it must not look like
            data. Parquet always has names.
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
    if not isinstance(
        header, bool | np.bool_ | None
    ):  # In pandas, header=0 means the opposite of False.
        raise TypeError(f"header must be True, False or None, got {header!r}")
    header = None if header is None else bool(header)
    if years_from is not None:
        years_from = _checks.integer("years_from", years_from, 1000, 9900)
    try:
        with Path(path).open("rb") as file:
            check_bytes(os.fstat(file.fileno()).st_size, _MOST_BYTES, "a table")
            data = file.read() if file.seekable() else file.read(_MOST_BYTES + (1 << 20))
        check_bytes(len(data), _MOST_BYTES, "a table")
        for start, problem in _FOREIGN.items():
            if data.startswith(start):
                raise ValueError(f"it must be CSV, xlsx or Parquet, and is {problem}")
        if data.startswith(b"PK\3\4"):
            table = read_workbook(data, sheet, header)
        elif data.startswith(b"PAR1\x15"):
            table = _read_parquet(data)
        else:
            table = read_delimited(data, header)
        if not len(table):
            raise ValueError(
                "it must have a row of data, and has none"
                if header is False
                else "it must have a header and at least one row below it, and has not; pass "
                "--no-header (header=False) if its only row is data"
            )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    table.given, table.years_from = given, years_from
    return table
