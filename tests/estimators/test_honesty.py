"""Held-out scores do not leak, declared categories keep their spelling, and odd rows get a word."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastsb
from fastsb.tabular import Table, infer_columns
from fastsb.tabular._columns import level_codes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def regressor(x, y, steps=5):
    return fastsb.SBRegressor(steps=steps, width=8, random_state=0).fit(x, y)


@pytest.mark.parametrize("by", ["weight", "copies", "copies with an identifier"])
def test_repeated_rows_of_noise_score_as_chance(by):
    generator = np.random.default_rng(0)
    x, y = pd.DataFrame(generator.normal(size=(400, 20))), np.arange(400) % 10 == 0
    x, weights = x.rename(columns=str), np.where(y, 5, 1)
    if by != "weight":
        rows = np.repeat(np.arange(400), weights)
        x, y, weights = x.iloc[rows], y[rows], None
    model = fastsb.SBClassifier(steps=200, width=32, random_state=0)
    if "identifier" in by:
        with pytest.warns(UserWarning, match="ignores 2 of 22 columns: 'name'.*'id'"):
            model.fit(x.assign(name=[f"n{row}" for row in rows], id=rows), y)
    else:
        model.fit(x, y, sample_weight=weights)
    assert model.held_out_["accuracy"] < 0.72  # always saying no gets 0.64


def test_copies_make_no_level_unless_nothing_else_tells_the_rows_apart():
    frame = pd.DataFrame({"x": range(20), "kind": ["a", "b"] * 9 + ["c", "d"]})
    y, weights = np.zeros(20), np.full(20, 3.0)
    assert infer_columns(Table(frame), {0: None, 1: None}, y, weights)[1].levels == ("a", "b")
    assert infer_columns(Table(frame), {1: None}, y, weights)[1].levels == ("a", "b", "c", "d")


def test_the_effects_of_common_levels_keep_their_size():
    codes = np.arange(200) % 4
    x = pd.DataFrame({"region": pd.Categorical(codes)})
    y = 10.0 * codes + np.random.default_rng(0).normal(size=200)
    model = fastsb.SBRegressor(steps=400, width=16, random_state=0).fit(x, y)
    assert np.polyfit(range(4), model.predict(x[:4]), 1)[0] == pytest.approx(10, abs=0.6)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_a_default_fit_predicts_each_level_as_well_as_its_rows_allow(seed):
    """A level's 40 rows give its mean to within a standard error of 0.16, and the noise is 1."""
    codes = np.arange(280) % 7
    x = pd.DataFrame({"region": pd.Categorical(codes)})
    y = 10.0 * codes + np.random.default_rng(seed).normal(size=280)
    model = fastsb.SBRegressor(random_state=seed).fit(x, y)
    assert abs(model.predict(x[:7]) - y.reshape(40, 7).mean(0)).max() < 0.16
    assert model.held_out_["rmse"] < 1.2


def test_a_categorical_keeps_levels_that_are_spelt_like_blanks(tmp_path):
    values, codes = (
        np.array(["NA", "-", "?", "null", "1.1", "1.10", None], object),
        np.arange(280) % 7,
    )
    x = pd.DataFrame({"region": pd.Categorical(values[codes])})
    model = regressor(x, 10.0 * codes + np.random.default_rng(0).normal(size=280), steps=400)
    fastsb.save(model, tmp_path / "model")
    for new in (x[:7], x[:7].astype(object)):
        errors = fastsb.load(tmp_path / "model").predict(new) - 10 * np.arange(7)
        assert abs(errors).max() < 1  # the noise of one row
    assert model.columns_[0].levels == ("", "-", "1.1", "1.10", "?", "NA", "null")


@pytest.mark.parametrize(
    ("cells", "levels", "verbatim", "codes"),
    [
        (["NA", "n/a", None], ("", "NA"), True, [2, 1, 1]),
        (["NA", None], ("", "EU"), False, [1, 1]),
        (["na", None], ("EU", "NA"), True, [0, 0]),
        (["1.10", "1,1", "2.0"], ("1.1", "2"), True, [0, 1, 2]),
        (["1.10"], ("1.1",), False, [1]),
        ([1.1], ("1.10", "2"), True, [1]),
        (["ab", "Ab", "AB"], ("AB", "ab"), False, [2, 0, 1]),
    ],
)
def test_a_cell_takes_the_level_that_it_can_only_mean(cells, levels, verbatim, codes):
    assert level_codes(Table(pd.DataFrame({"c": cells})), 0, levels, verbatim).tolist() == codes


def table(rows=60):
    return pd.DataFrame(
        {
            "size": np.linspace(0, 10, rows),
            "gappy": np.where(np.arange(rows) % 5, np.arange(rows), np.nan),
            "city": ["Rome", "Oslo"] * (rows // 2 - 1) + ["Rome", "Bern"],
            "local": pd.date_range("2024-01-01", periods=rows, freq="7h"),
            "zoned": pd.date_range("2024-01-01", periods=rows, freq="5h", tz="Asia/Tokyo"),
        }
    )


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    fastsb.save(regressor(table(), np.arange(60.0)), path := tmp_path_factory.mktemp("m") / "model")
    return fastsb.load(path)


def test_rows_like_the_training_rows_get_no_warning(fitted):
    x = table().assign(size=np.linspace(-4, 14, 60), gappy=np.nan)
    as_text = x.astype({"local": str, "zoned": str})
    assert_array_equal(fitted.predict(x), fitted.predict(as_text))


@pytest.mark.parametrize(
    ("name", "change", "finding"),
    [
        ("size", lambda c: c.mask(c > 9), "is blank.* 6 of 60 rows, from row 54"),
        ("size", lambda c: c.mask(c == 0, -5.1), "is far outside .*0 to 10, in 1 of 60"),
        ("city", lambda c: c.mask(c == "Rome"), "is blank.* 30 of 60"),
        ("city", lambda c: c.replace("Oslo", "Olso"), "has a level .*'Olso', in 29 of 60"),
        ("local", lambda c: c + pd.Timedelta(days=99), "is far .*2024-01-01 to 2024-01-18, in 60"),
        ("local", lambda c: c.dt.tz_localize("UTC"), "has a time zone.* 60 of 60"),
        ("local", lambda c: c.dt.strftime("%Y-%m-%dT%H:%M+09:00"), "has a time zone"),
        ("zoned", lambda c: c.dt.tz_localize(None), "has no time zone.* 60 of 60"),
    ],
)
def test_a_row_unlike_them_is_named_once(fitted, name, change, finding):
    x = table()
    x[name] = change(x[name])
    with pytest.warns(UserWarning, match=f"^column '{name}' {finding}") as caught:
        fitted.predict_interval(x)
    assert [warning.filename for warning in caught] == [__file__]


def test_fit_warns_of_times_with_and_without_a_zone():
    times = [f"2024-01-{1 + i // 2:02} 10:00{'Z' * (i % 4 == 0)}" for i in range(40)]
    with pytest.warns(UserWarning, match="'t' has a time zone in 10 rows and none in 30"):
        regressor(pd.DataFrame({"t": times}), np.arange(40.0))


def test_fit_warns_of_a_remote_target_but_not_of_a_long_tail():
    x = np.random.default_rng(0).normal(size=(200, 1))
    y = pd.Series(np.exp(x[:, 0]), name="price")
    regressor(x, y)
    with pytest.warns(
        UserWarning,
        match="'price' is far from all its other values in 1 of 200 rows: row 7 has -9999",
    ):
        regressor(x, y.mask(y.index == 7, -9999))


def test_predict_needs_no_column_that_fit_ignored():
    x = table().assign(constant=1)[["constant", "size", "gappy"]]
    with pytest.warns(UserWarning, match=r"ignores 1 of 3 columns: 'constant' \(constant\)"):
        model = regressor(x, np.arange(60.0))
    assert_array_equal(model.predict(x[["size", "gappy"]]), model.predict(x))
    for wrong in (["constant", "size"], ["gappy", "size"]):
        with pytest.raises(ValueError, match="feature names"):
            model.predict(x[wrong])


def test_a_stored_model_reads_two_digit_years_as_in_training(tmp_path):
    days = pd.date_range("1950-01-13", "1999-12-31", periods=60).normalize()
    x = pd.DataFrame({"built": days.strftime("%m/%d/%y")})
    model = regressor(x, np.arange(60.0))
    fastsb.save(model, tmp_path / "model")
    stored = fastsb.load(tmp_path / "model")
    assert_array_equal(stored.predict(x[:3]), model.predict(pd.DataFrame({"built": days[:3]})))
