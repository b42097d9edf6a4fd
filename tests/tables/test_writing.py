import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fastsb._tables import _writing
from fastsb._tables._reading import read_table
from fastsb._tables._writing import extended, write_table

TEXT = '=id,Prediction,n\n007,=1+1,-1.5\n-,"@a, ""b""\rc",\n12,-2+3,3\n'


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "_CHUNK_ROWS", 2)
    (tmp_path / "in.csv").write_bytes(TEXT.encode())
    added = {"prediction": np.array(["+a", "b", "c"]), "std": np.array([0.1, 2, 1 / 3])}
    return extended(read_table(tmp_path / "in.csv"), added)


def test_csv_holds_no_formula(frame, tmp_path):
    write_table(tmp_path / "out.csv", frame, True)
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=id", "Prediction", "n", "prediction_2", "std"],
            ["007", "'=1+1", "-1.5", "'+a", "0.1"],
            ["-", '\'@a, "b"\rc', "", "b", "2.0"],
            ["12", "'-2+3", "3", "c", repr(1 / 3)],
        ]


def test_rows_end_in_a_line_feed_and_plain_cells_have_no_quotes():
    frame = pd.DataFrame({"id": ["007", "a\nb"], "std": [0.5, np.nan]})
    assert "".join(_writing.csv_chunks(frame)) == 'id,std\n007,0.5\n"a\nb",\n'


def test_xlsx_keeps_text_as_text(frame, tmp_path):
    write_table(tmp_path / "out.xlsx", frame, True)
    header, first, *_ = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    found = [(cell.value, cell.data_type) for cell in (header[0], *first)]
    assert found == [
        ("=id", "s"),
        ("007", "s"),
        ("=1+1", "s"),
        (-1.5, "n"),
        ("+a", "s"),
        (0.1, "n"),
    ]


def test_parquet_keeps_the_values(frame, tmp_path):
    write_table(tmp_path / "out.parquet", frame, True)
    assert pd.read_parquet(tmp_path / "out.parquet").iloc[0].tolist() == [
        "007",
        "=1+1",
        -1.5,
        "+a",
        0.1,
    ]


def test_a_failure_halfway_leaves_the_old_file(frame, tmp_path, monkeypatch):
    def chunks(*_):
        yield "half"
        raise OSError("no space left")

    monkeypatch.setattr(_writing, "csv_chunks", chunks)
    with pytest.raises(OSError, match="no space"):
        write_table(tmp_path / "in.csv", frame, True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [TEXT.encode()]
