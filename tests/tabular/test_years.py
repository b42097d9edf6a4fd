"""Two-digit years keep their order, mean the same in every file, and gain no invented century."""

import dataclasses
import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastsb.tabular import Table, _years, read_column, read_table, write_table
from fastsb.tabular._columns import infer_column

FORMS = ["%m/%d/%y", "%d.%m.%y", "%d-%m-%y %H:%M", "%d-%b-%y", "%d %B %y", "%b %d, %y"]


@pytest.fixture(autouse=True)
def _fixed_present(monkeypatch):
    monkeypatch.setattr(_years, "_this_year", lambda: 2027)


def dates(first, last):
    return pd.date_range(f"{first}-01-13", f"{last}-12-31", freq="131D")


def days(moments):
    return (pd.DatetimeIndex(moments) - pd.Timestamp(0)).days


def table(cells):
    return Table(pd.DataFrame({"day": cells}), in_file=True)


def trained(cells):
    return infer_column(table(cells), 0, np.ones(len(cells)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("span", [(1950, 1999), (1931, 2024), (1915, 1985), (2015, 2040)])
def test_a_column_is_read_in_order_and_new_rows_agree(span, form):
    moments = dates(*span)
    column = trained(cells := moments.strftime(form))
    assert column.years == span
    assert f"years taken as {span[0]} to {span[1]}" in str(column)
    assert_array_equal(read_column(table(cells), 0, column), days(moments))
    for new in (cells[:1], moments[:1], moments[:1].strftime("%Y-%m-%d")):
        assert read_column(table(new), 0, column) == days(moments[:1])


def test_full_years_in_training_give_the_century():
    column = trained(dates(1820, 1890))
    assert read_column(table(["12/31/45"]), 0, column) == days(["1845-12-31"])


@pytest.mark.parametrize(("short", "year"), [("05", 2005), ("45", 1945), ("75", 1975)])
def test_a_new_year_lies_near_the_training_years(short, year):
    column = trained(dates(1950, 1999).strftime("%m/%d/%y"))
    assert read_column(table([f"12/31/{short}"]), 0, column) == days([f"{year}-12-31"])


@pytest.mark.parametrize(
    ("training", "cell", "message"),
    [
        (dates(1950, 1999).strftime("%m/%d/%y"), "12/31/25", "1950 to 1999, leave its century"),
        (dates(1930, 2005).strftime("%m/%d/%y"), "12/31/24", "1930 to 2005, leave its century"),
        (dates(1890, 2020), "12/31/10", "1890 to 2020, leave its century"),
        (dates(2040, 2060).strftime("%m/%d/%y"), "2050-01-01", "another century.* 1940 to 1960"),
    ],
)
def test_a_new_date_that_may_be_in_two_centuries_is_refused(training, cell, message):
    with pytest.raises(ValueError, match=f"row 0: '{cell}' .*{message}.*--years-from"):
        read_column(table([cell]), 0, trained(training))


@pytest.mark.parametrize(
    "cells",
    [
        dates(1910, 2020).strftime("%m/%d/%y"),
        ["12/31/55", "12/31/10"],
        ["12/31/1920", "12/31/05", "12/31/24"],
    ],
)
def test_a_column_without_a_clear_start_is_refused(cells):
    with pytest.raises(ValueError, match=r"two-digit year.*four digits, or pass --years-from"):
        trained(cells)


def test_full_and_short_years_in_one_column():
    column = trained(["12/31/1962", "12/31/85", None, "12/31/04"])
    assert (column.years, column.century_assumed) == ((1962, 2004), False)


def test_the_year_may_come_first():
    moments = dates(1960, 2010)
    column = trained(moments.strftime("%y-%m-%d"))
    assert read_column(table(["05-06-07"]), 0, column) == days(["2005-06-07"])
    recent = table(dates(2012, 2024).strftime("%y/%m/%d"))
    with pytest.raises(ValueError, match="year first or last; pass --dates ymd"):
        recent.days(0)
    recent.given = {"dates": "ymd"}
    assert_array_equal(recent.days(0)[0], days(dates(2012, 2024)))


def test_a_column_of_a_release_keeps_the_reading_of_pandas():
    cells = ["12/31/50", "12/31/99"]
    column = dataclasses.replace(trained(cells), years=None, century_assumed=False)
    assert_array_equal(
        read_column(table(cells), 0, column), days(pd.to_datetime(cells, format="mixed"))
    )


def test_only_a_stated_century_is_written(tmp_path):
    (source := tmp_path / "in.csv").write_text("built\n12/31/55\n01/15/99\n")
    added = pd.DataFrame({"prediction": [1, 2]})
    for suffix, read in {
        "xlsx": pd.read_excel,
        "csv": pd.read_csv,
        "parquet": pd.read_parquet,
    }.items():
        write_table(read_table(source), added, output := tmp_path / f"out.{suffix}")
        assert read(output).built.tolist() == ["12/31/55", "01/15/99"]
    write_table(read_table(source, years_from=1856), added, output := tmp_path / "out.xlsx")
    assert openpyxl.load_workbook(output).active["A2"].value == datetime.datetime(1955, 12, 31)
