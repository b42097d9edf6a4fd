"""Files that hold more, or less, than they appear to."""

import datetime

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from fastsb.tabular import _reading, _workbook, read_table

NOTES = pa.array(["x" * 2000] * 2000)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (NOTES, {}),
        (NOTES.dictionary_encode(), {}),
        (NOTES.cast(pa.large_binary()), {"row_group_size": 300}),
        (NOTES.cast(pa.binary(2000)), {}),
        (NOTES, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pa.ListArray.from_arrays(np.arange(0, 2001, 2), NOTES), {"row_group_size": 300}),
        (pa.StructArray.from_arrays([NOTES], ["note"]), {}),
        (pa.array([[0] * 1000] * 500), {}),
    ],
)
def test_repeated_values_count_towards_the_size_of_parquet(column, options, tmp_path, monkeypatch):
    parquet.write_table(pa.table({"note": column}), path := tmp_path / "t.parquet", **options)
    monkeypatch.setattr(_reading, "_MOST_BYTES", 3 << 20)
    assert len(read_table(path)) == len(column)
    monkeypatch.setattr(_reading, "_MOST_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="unpacked, must be at most 2 MiB"):
        read_table(path)


def test_repeated_text_counts_towards_the_size_of_a_workbook(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for text in ["note", *["x" * 30_000] * 40]:
        book.active.append([text])
    book.save(path := tmp_path / "t.xlsx")
    monkeypatch.setattr(_workbook, "_MOST_CHARACTERS", 1 << 20)
    with pytest.raises(ValueError, match="unpacked, must be at most 1 MiB"):
        read_table(path)


@pytest.mark.parametrize(("delimiter", "end"), [(",", "\n"), (";", "\r\n"), ("\t", "\r")])
def test_quotes_that_swallow_rows_are_named(delimiter, end, tmp_path):
    text = 'a,note,b\n1,first,1\n2,",2\n3,x,3\n4,",4\n5,last,5\n'
    (path := tmp_path / "t.csv").write_bytes(
        text.replace(",", delimiter).replace("\n", end).encode()
    )
    with pytest.warns(UserWarning, match="fold 2 lines .* from column 'note', row 3"):
        read_table(path)


@pytest.mark.filterwarnings("error")
def test_a_cell_of_several_lines_is_no_fault(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        'a,address,b\n1,"1 High St, Flat 2\nLeeds, UK",1\n2,x,2\n'
    )
    assert len(read_table(path)) == 2


def test_the_dates_that_stand_for_never_and_always(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,until\n1,9999-12-31\n2,1970-01-02\n3,1600-01-01\n")
    assert read_table(path).days(1)[0].tolist() == [2_932_896, 1, -135_140]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_dates_in_any_century(tmp_path, suffix):
    dates = [datetime.datetime(year, 2, 28, 6) for year in (1900, 2024, 2300, 2400, 9999)]
    dates[3] += datetime.timedelta(days=1)  # Of the whole centuries, only this is a leap year.
    path, rows = tmp_path / f"t{suffix}", [["a", "until"], *map(list, enumerate(dates))]
    if suffix == ".csv":
        path.write_text("a,until\n" + "".join(f"1,{d:%d.%m.%Y %H:%M}+0000\n" for d in dates))
    elif suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        parquet.write_table(pa.table({"a": range(5), "until": dates}), path)
    expected = [(d - datetime.datetime(1970, 1, 1)) / datetime.timedelta(days=1) for d in dates]
    assert read_table(path).days(1)[0].tolist() == expected
