import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fastsb.tabular import _writing, read_table, write_table

TEXT = '=id,Prediction,n\n007,=1+1,-1.5\n-,"@a, ""b""\rc",\n12,-2+3,3\n'


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "_CHUNK_ROWS", 2)
    (tmp_path / "in.csv").write_bytes(TEXT.encode())
    added = {"prediction": np.array(["+a", "b", "c"]), "std": np.array([0.1, 2, 1 / 3])}
    return read_table(tmp_path / "in.csv"), pd.DataFrame(added)


def test_csv_holds_no_formula(parts, tmp_path):
    write_table(*parts, tmp_path / "out.csv")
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


def test_xlsx_keeps_text_as_text(parts, tmp_path):
    write_table(*parts, tmp_path / "out.xlsx")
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


def test_parquet_keeps_the_values(parts, tmp_path):
    write_table(*parts, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").iloc[0].tolist() == [
        "007",
        "=1+1",
        -1.5,
        "+a",
        0.1,
    ]


def test_a_failure_halfway_leaves_the_old_file(parts, tmp_path, monkeypatch):
    def chunks(*_):
        yield "half"
        raise OSError("no space left")

    monkeypatch.setattr(_writing, "csv_chunks", chunks)
    with pytest.raises(OSError, match="no space"):
        write_table(*parts, tmp_path / "in.csv")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [TEXT.encode()]


def test_csv_gives_back_every_float_as_a_float():
    rng = np.random.default_rng(0)
    values = rng.normal(size=200) * 10.0 ** rng.integers(-12, 20, 200)
    values = [*values.tolist(), 3.0, 12_345_678_901.5]
    _, *lines = "".join(_writing.csv_chunks(pd.DataFrame({"x": values}))).split()
    assert [*map(float, lines)] == values
    assert lines[-2:] == ["3.0", "12345678901.5"]


def test_typed_cells_are_spelt_as_text_and_hold_no_formula():
    frame = pd.DataFrame(
        {
            "time": pd.to_datetime(["1960-01-01 00:00:00", "2024-05-06 07:08:09", None]),
            "level": pd.Categorical(["=a", None, "-1"]),
            "mixed": [1, True, ["a\tb"]],
            "count": pd.array([-1, None, 3], "Int64"),
        }
    )
    assert "".join(_writing.csv_chunks(frame, "\t")).splitlines()[1:] == [
        "1960-01-01\t'=a\t1\t-1",
        "2024-05-06 07:08:09\t\tTrue\t",
        "\t-1\t['a\\tb']\t3",
    ]
