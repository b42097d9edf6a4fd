"""Cells are judged by their shapes and their distinct parts, yet each keeps its own value."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastsb.tabular import Table
from fastsb.tabular._distinct import digit_shapes


def column(cells):
    return Table(pd.DataFrame({"a": cells}))


def test_a_shape_keeps_the_zeros_that_matter():
    texts = pa.array(["unused", "5", "07", "$2,340.50", "0.00", None, "9", "#DIV/0!"])[1:]
    shapes, codes = digit_shapes(texts)
    assert shapes.to_pylist() == ["1", "01", "$1,111.11", "0.00", "", "#DIV/0!"]
    assert codes.tolist() == [0, 1, 2, 3, 4, 0, 5]


@pytest.mark.parametrize("mark", ".,")
def test_each_number_has_its_exact_value_among_other_spellings(mark):
    rng, cells, expected = np.random.default_rng(0), ["n/a", "$ -"], [np.nan, 0]
    forms = {"{}": 1, " +{} ": 1, "−{}": -1, "(${})": -1, "{}- €": -1, "{} %": 100}
    for number in (rng.random(300) * 10.0 ** rng.integers(-3, 8, 300)).tolist():
        digits, form = format(number, rng.choice([",.2f", ".0f", ".17f"])), rng.choice([*forms])
        expected.append(float(digits.replace(",", "")) / forms[form])
        cells.append(form.format(digits.translate({ord("."): mark, ord(","): "\xa0"})))
    values, found_mark = column(cells).numbers(0)
    assert found_mark == mark
    assert_array_equal(values, expected)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S.%f",
        "%d/%m/%y %H:%M:%S.%f UTC",
        "%b %d, %Y  %I:%M:%S.%f %p",
        "%d.%m.%Y %H:%M:%S.%f%z",
    ],
)
def test_a_date_and_its_time_add_up(form):
    zone = datetime.timezone(datetime.timedelta(hours=-5.5 if "%z" in form else 0))
    start = datetime.datetime(2019, 12, 30, tzinfo=zone)
    moments = [start + k * datetime.timedelta(hours=25, microseconds=7) for k in range(50)]
    epoch, day = datetime.datetime.fromtimestamp(0, datetime.UTC), datetime.timedelta(1)
    days, _ = column([None, *(moment.strftime(form) for moment in moments)]).days(0)
    assert_array_equal(days, [np.nan, *((moment - epoch) / day for moment in moments)])


@pytest.mark.parametrize("time", ["24:00", "9:60", "13:00 PM"])
def test_a_time_that_no_clock_shows_names_its_row(time):
    with pytest.raises(ValueError, match=f"row 2: '2024-01-01 {time}' is not a date"):
        column(["2024-01-01 9:00", "2024-01-01 9:00", f"2024-01-01 {time}"]).days(0)


def test_a_lower_case_t_does_not_hide_the_order_of_day_and_month():
    days, order = column(["13/01/1970t12:00", "02/01/1970t06:00"]).days(0)
    assert (days.tolist(), order) == ([12.5, 1.25], "dmy")


def test_a_cell_with_an_impossible_time_does_not_leave_the_century_open():
    with pytest.raises(ValueError, match="row 2: '2024-01-01 10:61' is not a date"):
        column(["17.01.50 7:01", "19.01.50 8:15", "2024-01-01 10:61"]).days(0)
