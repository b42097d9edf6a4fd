"""A first row of data is never taken for a header, and a header of numbers can be read."""

import pickle

import numpy as np
import pandas as pd
import pytest

from fastsb.tabular import match_columns, read_table, split_target

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sample(kinds, rows=40, seed=0):
    generator = np.random.default_rng(seed)
    makers = {
        "f": lambda: generator.normal(size=rows).round(3),
        "i": lambda: generator.integers(0, 5, rows),
        "n": lambda: generator.integers(0, 5000, rows),
        "l": lambda: generator.choice(["red", "green", "blue"], rows),
        "t": lambda: [f"name {n}" for n in generator.permutation(rows)],
        "d": lambda: pd.date_range("2020-01-01", periods=rows).strftime("%d.%m.%Y"),
        "$": lambda: [f"(${n:,}.50)" for n in generator.integers(1, 9999, rows)],
    }
    return pd.DataFrame({k: makers[kind]() for k, kind in enumerate(kinds)})


@pytest.fixture
def read(tmp_path):
    def read(content, names=False, suffix="csv", **options):
        path = tmp_path / f"t.{suffix}"
        if isinstance(content, str):
            path.write_text(content)
        else:
            write = content.to_csv if suffix == "csv" else content.to_excel
            write(path, header=names, index=False)
        return read_table(path, **options)

    return read


@pytest.mark.parametrize("kinds", ["ffff", "iii", "nn", "lll", "tl", "td", "t$", "tfldi", "f"])
def test_a_first_row_of_data_is_refused_or_kept(read, kinds):
    for seed in range(5):
        with pytest.raises(ValueError, match=r"row 1 .* looks like data.*--no-header"):
            read(sample(kinds, seed=seed))
    table = read(frame := sample(kinds), header=False)
    assert table.frame.to_numpy().tolist() == frame.astype(str).to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n",
        "0,0,0\n" + "0.5,1.5,2.5\n0.7,1.1,2.9\n" * 5,
        "1,5;2,5\n3,5;4,5\n",
        "a,x\na,x\n",
        "?,2.5,NA\n1.5,2.0,7\n",
        "trace,2.5,0.3,7.5\n1.5,2.0,0.1,7\n",
        "Readings\n1.5,2.5,3\n1.2,2.0,7\n",
    ],
)
def test_odd_first_rows_are_data_too(read, text):
    with pytest.raises(ValueError, match="--no-header"):
        read(text)


def test_a_workbook_without_a_header(read):
    with pytest.raises(ValueError, match="--no-header"):
        read(sample("fli"), suffix="xlsx")
    table = read(sample("fli"), suffix="xlsx", header=False)
    assert (table.names, len(table)) == (["column_1", "column_2", "column_3"], 40)


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        ("fff", "0 1 2"),
        ("ffl", "0 1 2"),
        ("iiiiii", "0 1 2 3 4 5"),
        ("tnn", "country 2019 2020"),
        ("fff", "401.5 455.2 610.8"),
        ("nnnnnnnnl", "401 407 420 433 450 471 502 540 class"),
        ("iiiif", "1 2 3 4 score"),
        ("tff", "shop 2024-01-01 2024-02-01"),
        ("lll", "a b red"),
        ("tt", "name city"),
    ],
)
def test_a_clear_header_needs_no_option(read, kinds, names):
    table = read(sample(kinds), names.split())
    assert (table.names, len(table)) == (names.split(), 40)


def test_an_unclear_header_is_read_on_request(read):
    with pytest.raises(ValueError, match=r"--header \(header=True\)"):
        read(sample("iii"), ["3", "1", "2"])
    assert read(sample("iii"), ["3", "1", "2"], header=True).names == ["3", "1", "2"]
    with pytest.raises(TypeError, match="header must be True, False or None, got 0"):
        read(sample("iii"), header=0)


def test_a_sparse_first_row_is_data_and_a_title_is_not(read):
    rows = "1.5,,,\n" + "2.5,3,red,4\n" * 9
    with pytest.warns(UserWarning, match="above row 2 are taken for a title"):
        assert read("Readings\n" + rows, header=False).frame.index[0] == 2
    assert len(read(rows, header=False)) == 10


@pytest.mark.parametrize(
    ("text", "names"),
    [("7,1,2\n", "y a b"), (",1,2\n", "y a b"), ("7,,2\n", "y a b"), ("1,2\n", "a b")],
)
def test_columns_are_matched_by_position_with_or_without_the_target(read, text, names):
    X, _, _ = split_target(read(sample("fff"), ["y", "a", "b"]), "y")
    table = match_columns(read(text, header=False), [*X.columns.values()], X.targets)
    assert table.names == names.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [("1\n", "2 input columns in order"), ("1,2,3,4\n", "all 3"), ("1,2,\n", "column 3 is empty")],
)
def test_columns_that_may_be_shifted_are_refused(read, text, message):
    X, _, _ = split_target(read(sample("fff"), header=False), "1")
    with pytest.raises(ValueError, match=message):
        match_columns(read(text, header=False), [*X.columns.values()])


def test_a_table_that_a_release_pickled_has_a_header(read):
    table = read("a,b\n1,2\n")
    del table.has_header, table.aliases, table.years_from
    restored = pickle.loads(pickle.dumps(table))
    assert (restored.has_header, restored.aliases, restored.years_from) == (True, {}, None)
