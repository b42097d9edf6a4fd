"""`explain`, and sets that hold for each class."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastsb
from fastsb import SBClassifier, SBRegressor
from fastsb.cli import main
from tests.estimators.data import QUICK, classifier, houses, plane, regressor

SHORT = {"steps": 300, "width": 24, "random_state": 0}


def exact_shapley_values(predict, x, background):
    columns, values = x.shape[1], np.zeros(x.shape)
    for present in map(np.array, itertools.product([False, True], repeat=columns)):
        mixed = np.where(present, x[:, None], background).reshape(-1, columns)
        worth, size = predict(mixed).reshape(len(x), -1).mean(1), present.sum()
        for k in range(columns):
            others = size - present[k]
            values[:, k] += (
                (1 if present[k] else -1) * worth / columns / math.comb(columns - 1, others)
            )
    return values


def test_the_contributions_are_shapley_values():
    draw = np.random.default_rng(0)
    x = draw.normal(size=(1000, 5))
    y = 2 * x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + 0.1 * draw.normal(size=1000)
    model = SBRegressor(**SHORT).fit(x, y)
    found, expected = model.explain(x[:20]), exact_shapley_values(model.predict, x[:20], x[:500])
    assert np.abs(found.to_numpy()[:, :-1] - expected).mean() < 0.03 * y.std()
    assert_allclose(found.baseline, y.mean(), atol=0.05 * y.std())


def test_they_add_up_and_do_not_depend_on_the_other_rows(tmp_path):
    x = houses(40, seed=1)[0].set_axis(range(100, 140))
    fastsb.save(regressor(), tmp_path / "model")
    found = fastsb.load(tmp_path / "model").explain(x)
    assert_allclose(found.sum(axis=1), regressor().predict(x), rtol=1e-6)
    pd.testing.assert_frame_equal(regressor().explain(x[7:8]), found[7:8])
    dates = [f"sold ({part})" for part in ("trend", "weekday", "season")]
    assert [*found] == ["id", "area", "city", *dates, "rooms", "garden", "baseline"]
    assert found.std().idxmax() == "area"


def test_a_date_splits_into_its_trend_its_season_and_its_weekday():
    days, x = np.arange(1100), pd.DataFrame({"day": pd.date_range("2020-01-01", periods=1100)})
    parts = {
        "trend": days / 200,
        "season": 2 * np.sin(days / 58.13),
        "weekday": 3.0 * (x.day.dt.day_of_week > 4),
    }
    y = sum(parts.values()) + 0.2 * np.random.default_rng(0).normal(size=1100)
    found = SBRegressor(**SHORT).fit(x, y).explain(x)
    for name, effect in parts.items():
        assert np.std(found[f"day ({name})"] - effect) < 0.3 * effect.std()


def test_a_classifier_explains_log_odds():
    (x, _), model = houses(30, seed=1), classifier()
    odds = special.logit(model.predict_proba(x))
    assert_allclose(model.explain(x).sum(axis=1), odds.max(1), atol=1e-6)
    assert_allclose(model.explain(x, "low").sum(axis=1), odds[:, 1], atol=1e-6)
    with pytest.raises(ValueError, match="label must be one of the classes"):
        model.explain(x, "tiny")


def test_a_model_file_holds_no_training_row():
    x, y = plane(100)
    reference = SBRegressor(**QUICK).fit(x, y)._predictor.reference.numpy()
    assert (reference[:, None] == x).all(2).any(1).mean() < 0.02


def test_sets_can_hold_for_a_rare_class():
    (x, y), (new, truth) = plane(3000), plane(20_000, seed=1)
    draw = np.random.default_rng(2)
    labels, rare = (draw.random(len(own)) < special.expit(0.6 * own - 3.5) for own in (y, truth))
    model = SBClassifier(**QUICK).fit(x, labels)
    assert model.predict_set(new)[rare, 1].mean() < 0.5
    sets = model.predict_set(new, per_class=True)
    assert 0.85 < sets[rare, 1].mean() < 0.96
    assert sets[~rare, 0].mean() > 0.88


def test_the_command_adds_both(tmp_path):
    fastsb.save(classifier(), model := tmp_path / "model")
    (x := houses(20, seed=1)[0]).to_csv(table := tmp_path / "x.csv", index=False)
    out = tmp_path / "out.csv"
    assert not main(["predict", str(model), str(table), "--explain", "--per-class", "-o", str(out)])
    found = pd.read_csv(out)
    assert_allclose(found.effect_area, classifier().explain(x).area, atol=1e-4)
    assert (
        found.filter(like="in_set").to_numpy() == classifier().predict_set(x, per_class=True)
    ).all()
