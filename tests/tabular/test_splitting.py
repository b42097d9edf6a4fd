"""Arrow's reader, given blocks of regular text, splits a file as Python's strict reader does."""

import csv
import io
import random
import sys

import pytest

from fastsb.tabular import _grid, _rectangle, read_table

CELLS = ["1", "é", "", "  x", "x ", '"a,b"', ' "a, b"', '" a"', '""', '"x""y"', '5"', 'a""b']
CELLS += ['"two\nlines"', '"two\r\nlines"', '"two\rlines"', '", ""x"""', "\ufeffx"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Read a text whose rows after the second are not among those that decide the layout."""

    def read(text, block_bytes=16):
        monkeypatch.setattr(_rectangle, "_BLOCK_BYTES", block_bytes)
        (tmp_path / "table").write_bytes(text.encode())
        return read_table(tmp_path / "table", header=True).frame

    monkeypatch.setattr(_grid, "INSPECTED_ROWS", 2)
    monkeypatch.setattr(_rectangle, "_BYTES_PER_COLUMN", 0)
    return read


@pytest.mark.filterwarnings("ignore:.*fewer cells", "ignore:quotes fold")
@pytest.mark.parametrize("block_bytes", [5, 64, 4096])
@pytest.mark.parametrize("delimiter", ",\t ")
def test_cells_and_row_numbers_are_those_of_the_csv_module(read, delimiter, block_bytes):
    rng = random.Random(block_bytes)
    cells = [cell for cell in CELLS if cell != "x " or delimiter != " "]
    text = f"sep={delimiter}\n" + f"a{delimiter}b{delimiter}c\n1{delimiter}2{delimiter}3"
    for _ in range(60):
        row = rng.choices(cells, k=rng.choice([0, 1, 2, 3, 3, 3]))
        row += rng.choices(["", " ", '""'], k=rng.choice([0, 0, 2]))
        text += rng.choice(["\n", "\r\n", "\r"]) + delimiter.join(row)
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    expected = {n: [*row, None, None][:3] for n, row in enumerate(rows, 1) if n > 2 and any(row)}
    frame = read(text, block_bytes)
    actual = frame.to_numpy(object, na_value=None).tolist()
    assert dict(zip(frame.index, actual, strict=True)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('"a"b,1', "cannot be split"),
        ('5","a" ', "cannot be split"),
        ('1, "open', "cannot be split"),
        ("1,\0", "has NUL bytes"),
        ('1,2,,""""', "has 4 cells and the header has 2"),
        ("1,2" + "," * 70_000 + "3", "has 70002 cells"),
    ],
    ids=lambda value: value[:12],
)
def test_a_late_fault_names_its_row(read, row, message):
    with pytest.raises(ValueError, match=f"row 12 {message}"):
        read("a,b\n1,2\n" + '"3\n",4\n\n5,6\n' * 3 + row + "\n7,8\n")


def test_a_separator_that_is_not_ascii_is_refused(read):
    with pytest.raises(ValueError, match="must be an ASCII character other than a quote, got '§'"):
        read("sep=§\na§b\n1§2\n")


def test_a_regular_file_needs_no_slow_import(read, monkeypatch):
    for module in ("chardet", "clevercsv.detect_pattern"):
        monkeypatch.setitem(sys.modules, module, None)
    frame = read("\ufeffGröße;tags\r\n1,5;a|b\r\n2,5;c|d\r\n")
    assert frame.to_dict("list") == {"Größe": ["1,5", "2,5"], "tags": ["a|b", "c|d"]}


def test_blank_rows_and_repeated_headers_may_start_with_any_space(read):
    frame = read("é,b\n1,2\n\u00a0, \n\té ,b\né,3\n,4\n\u200b,\n\ufeffé,b\n,\n5,6\n")
    assert [*frame.index] == [2, 5, 6, 10]
