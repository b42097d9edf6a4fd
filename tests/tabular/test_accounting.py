"""Negative amounts as accountants write them are numbers, and labels that resemble them are not."""

import numpy as np
import pandas as pd
import pytest

from fastsb.tabular import Table, kind_of, read_table, split_target


def column(cells):
    return Table(pd.DataFrame({"amount": cells}))


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("(40.25)", -40.25),
        ("( 40.25 )", -40.25),
        ("(.5)", -0.5),
        ("(40)", -40),
        ("($1,234.50)", -1234.5),
        ("$(40.25)", -40.25),
        (" $   (40.25)", -40.25),
        ("(1.234,50 €)", -1234.5),
        ("(1\u202f234,50)\xa0€", -1234.5),
        ("(12%)", -0.12),
        ("(12,5 %)", -0.125),
        ("(12.5)%", -0.125),
        ("40.25-", -40.25),
        ("1.234,50- €", -1234.5),
        ("1.234,50 €-", -1234.5),
        ("$40.25−", -40.25),
        ("12%-", -0.12),
        ("–40.25", -40.25),
        (" $ -   ", 0),
    ],
)
def test_an_amount_has_its_sign(cell, value):
    table = column(["7", cell, None])
    assert kind_of(table, 0) == "number"
    np.testing.assert_array_equal(table.numbers(0)[0], [7, value, np.nan])


@pytest.mark.parametrize("cell", ["(-40)", "-(40)", "(40", "40)", "-40-", "(40)-", "(4%)%", "()"])
def test_a_doubtful_sign_is_refused(cell):
    with pytest.raises(ValueError, match=r"row 1: .* is not a number"):
        column(["7.5", cell]).numbers(0)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["(1)", "(2)", "(3)"], "category"),
        (["1", "2", "(1)", "(2)"] * 5, "category"),
        (["1", "1-", "2", "2-", "3"] * 5, "category"),
        ([f"({code})" for code in range(200, 260)] * 3, "category"),
        (["(555) 123", "(555) 124", "(556) 123"], "category"),
        (["(007)", "(012)", "15"], "category"),
        (["(1.50)", "(2.25)"] * 5, "number"),
        (["120", "(45)", "300", "(7)"], "number"),
        ([f"({n})" if n % 2 else str(n) for n in range(40)] * 3, "number"),
    ],
)
def test_labels_stay_labels(cells, kind):
    assert kind_of(column(cells), 0) == kind


def test_a_target_in_a_file(tmp_path):
    (path := tmp_path / "t.csv").write_text('x,profit\n1,"(1,200.50)"\n2,$30.00\n3,(4.00)\n')
    assert split_target(read_table(path), "profit")[1].tolist() == [-1200.5, 30, -4]
