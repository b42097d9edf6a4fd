"""Rare levels, wide tables, short series, repeated rows and single records."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastsb
from fastsb import SBRegressor
from fastsb.estimators import evaluate
from tests.estimators.data import QUICK, classifier, covered, everything, houses, plane, regressor

pytestmark = pytest.mark.filterwarnings("ignore:column .*(level|outside|looks like)")
SHORT = {"steps": 300, "width": 16, "random_state": 0}


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


def shops(rows, seed, size):
    draw, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(2, 400))
    shop, item = draw.integers(400, size=(2, rows))
    x = pd.DataFrame(
        {
            "a": draw.normal(size=rows),
            "shop": [f"s{k}" for k in shop],
            "item": [f"i{k}" for k in item],
        }
    )
    return x, 2 * x.a + size * (effects[0, shop] + effects[1, item]) + 0.5 * draw.normal(size=rows)


def test_random_ids_cost_nothing():
    (x, y), (new, truth) = shops(2000, 0, size=0), shops(2000, 1, size=0)
    with_ids, without = (SBRegressor(**SHORT).fit(own, y) for own in (x, x[["a"]]))
    assert rmse(with_ids, new, truth) < 1.02 * rmse(without, new[["a"]], truth)


def test_the_effects_of_rare_levels_are_learned_and_do_not_leak(tmp_path):
    fastsb.save(SBRegressor(**SHORT).fit(*shops(2500, 0, size=1)), tmp_path / "model")
    model, (new, truth) = fastsb.load(tmp_path / "model"), shops(2000, 1, size=1)
    assert rmse(model, new, truth) < 0.75  # It is 1.5 without the levels.
    assert model.held_out_["rmse"] > rmse(model, new, truth)
    assert 0.87 < covered(model, new, truth).mean() < 0.96


@pytest.mark.full
def test_onnx_looks_up_rare_levels(tmp_path):
    model, (x, _) = SBRegressor(**QUICK).fit(*shops(2500, 0, size=1)), shops(50, 1, size=1)
    fastsb.export_onnx(model, tmp_path / "model")
    feed = {name: values.to_numpy() for name, values in x.items()}
    found = onnxruntime.InferenceSession(tmp_path / "model").run(["mean"], feed)[0]
    assert_allclose(found, model.predict(x), atol=1e-3)


def test_a_few_useful_columns_are_found_among_hundreds():
    draw = np.random.default_rng(0)
    x = draw.normal(size=(1150, 300))
    y = x[:, :3].sum(1) + x[:, 3] ** 2 + 0.5 * draw.normal(size=1150)
    model = SBRegressor(**SHORT).fit(x[:150], y[:150])
    assert rmse(model, x[150:], y[150:]) < 0.9  # No linear model gets below 1.5.
    assert 0.85 < covered(model, x[150:], y[150:]).mean() < 0.97


def series(days, seed=0):
    day = pd.date_range("2021-01-01", periods=days)
    return pd.DataFrame({"day": day}), np.random.default_rng(seed).normal(size=days)


@pytest.mark.parametrize("order", ["day", None])
def test_a_short_seasonal_series_is_forecast_better_than_by_a_constant(order):
    x, noise = series(600)
    y = 10 * np.sin(2 * np.pi * np.arange(600) / 365) + noise
    model = SBRegressor(**SHORT).fit(x[:450], y[:450], order=order)
    assert rmse(model, x[450:], y[450:]) < 0.5 * np.sqrt(np.mean((y[450:] - y[:450].mean()) ** 2))


def test_a_trend_still_goes_on():
    x, noise = series(300)
    y = 0.1 * np.arange(300) + noise
    assert rmse(SBRegressor(**SHORT).fit(x[:220], y[:220], order="day"), x[220:], y[220:]) < 2


def test_the_baselines_get_the_calendar():
    x, noise = series(500)
    y = 20 - 10 * (x.day.dt.day_of_week > 4) + noise
    scores = evaluate(
        SBRegressor(**QUICK).fit(x[:400], y[:400]), x[400:], y[400:], train=(x[:400], y[:400])
    ).scores
    assert scores["boosted_trees"]["rmse"] < 1.5
    assert scores["linear"]["rmse"] < 0.7 * scores["constant"]["rmse"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_often_repeated_row_leaves_the_calibration_on():
    (x, y), (new, truth) = plane(900), plane(2000, seed=1)
    x[:300], y[:300] = 0, 0
    assert covered(SBRegressor(**SHORT).fit(x, y), new, truth).mean() > 0.8


def test_counted_rows_of_a_few_kinds_give_their_shares():
    x, y = pd.DataFrame({"kind": [*"aabbcc"]}), [0, 1] * 3
    model = fastsb.SBClassifier(**SHORT).fit(x, y, sample_weight=[900, 100, 500, 500, 200, 800])
    assert_allclose(model.predict_proba(x[::2])[:, 1], [0.1, 0.5, 0.8], atol=0.03)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_column_of_groups_is_no_input():
    x, y = plane(120)
    x = pd.DataFrame(x, columns=[*"abc"])
    model = SBRegressor(**QUICK).fit(x.assign(site=np.arange(120) // 2), y, groups="site")
    assert_array_equal(model.predict(x), model.predict(x.assign(site=-1000)))


@pytest.mark.full
def test_onnx_with_correlated_columns(tmp_path):
    draw = np.random.default_rng(0)
    x = draw.normal(size=(400, 1)) + 0.1 * draw.normal(size=(400, 6))
    fastsb.export_onnx(model := SBRegressor(**QUICK).fit(x, x.sum(1)), tmp_path / "model")
    x[np.arange(6), np.arange(6)] = np.nan
    with pytest.warns(UserWarning, match="is blank"):
        expected = model.predict(x)
    assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "model").run(["mean"], {"input": x})[0],
        expected,
        atol=1e-3,
    )


@pytest.mark.parametrize("make", [regressor, classifier])
def test_records_are_read_as_a_frame_is(make):
    model, x = make(), houses(2000, seed=1)[0]
    expected, records = everything(model, x)[:20], x[:20].to_dict("records")
    assert_array_equal(everything(model, records), expected)
    assert_array_equal(everything(model, dict(reversed(records[5].items()))), expected[5:6])
    columns = {name: [record[name] for record in records] for name in x}
    assert_array_equal(everything(model, columns), expected)
    as_text = records[0] | {"area": str(records[0]["area"]), "sold": str(records[0]["sold"].date())}
    assert_array_equal(everything(model, as_text), expected[:1])
    with pytest.raises(ValueError, match="'area' is not in the table"):
        model.predict({name: value for name, value in records[0].items() if name != "area"})
    with pytest.warns(UserWarning, match="'city' has a level that fit did not learn"):
        model.predict(records[0] | {"city": "Oslo"})
