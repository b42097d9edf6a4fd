"""Groups, time, and calibration on rows of the user's own."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_validate

import fastsb
from fastsb import SBClassifier, SBRegressor
from fastsb.estimators._dependence import split_in_time
from fastsb.estimators._folds import Rows, make_folds
from fastsb.tabular import Column
from tests.estimators.data import QUICK, covered, plane

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:column .*(level|outside)")
SHORT = {"steps": 150, "width": 16, "random_state": 0}


def panel(people, first=0):
    """Six rows of each person, whose own effect is four times the noise."""
    generator, person = np.random.default_rng(first), np.arange(people).repeat(6)
    born, height, effect = generator.normal(size=(3, people))[:, person]
    hours = generator.normal(size=len(person))
    x = pd.DataFrame({"nr": [f"p{first + i}" for i in person], "born": born, "height": height})
    return x.assign(hours=hours), hours + effect + 0.25 * generator.normal(size=len(person))


def test_new_subjects_get_the_stated_coverage_only_with_groups():
    (x, y), new = panel(150), panel(500, first=1000)
    with pytest.warns(UserWarning, match="'nr' looks like the id .* pass it as groups="):
        leaky = SBRegressor(**SHORT).fit(x, y)
    model = SBRegressor(**SHORT).fit(x, y, groups="nr")
    error = np.sqrt(np.mean((model.predict(new[0]) - new[1]) ** 2))
    assert leaky.held_out_["rmse"] < 0.6 * error
    assert model.held_out_["rmse"] == pytest.approx(error, rel=0.15)
    assert 0.86 < covered(model, *new).mean() < 0.94


def test_labels_that_belong_to_a_subject_score_as_chance():
    x, _ = panel(120)
    labels = np.random.default_rng(1).integers(2, size=120).repeat(6)
    model = SBClassifier(**SHORT).fit(x, labels, groups=x.nr)
    assert model.held_out_["accuracy"] < 0.65


@pytest.mark.parametrize("count", [2, 3, 40])
def test_a_group_is_held_out_whole_and_every_member_has_rows(count):
    (x, y), groups = plane(200), np.arange(200) % count
    _, folds = make_folds(Rows(x, y, np.ones(200), groups), np.random.default_rng(0))
    assert pd.Series(folds.held_out_pair).groupby(folds.groups).nunique().max() == 1
    assert (folds.pairs.flatten().bincount() < len(folds.y)).all()
    assert folds.effective_rows == pytest.approx(count, rel=0.01)


def test_a_splitters_groups_are_routed_to_the_estimator():
    (x, y), groups = plane(120), np.arange(120) // 2
    options = {"cv": GroupKFold(2), "params": {"groups": groups}, "return_estimator": True}
    with sklearn.config_context(enable_metadata_routing=True):
        found = cross_validate(SBRegressor(steps=4, width=4), x, y, **options)
    assert [model._rows for model in found["estimator"]] == [30, 30]


def test_with_an_order_the_scores_and_the_intervals_are_of_later_rows():
    x, y = plane(800)
    noise = np.random.default_rng(1).normal(size=200)
    y = y + np.r_[np.zeros(600), noise / noise.std()]
    shuffle, days = np.random.default_rng(2).permutation(800), pd.date_range("2020", periods=800)
    model = SBRegressor(**SHORT).fit(x[shuffle], y[shuffle], order=days[shuffle].astype(str))
    assert model.held_out_["rmse"] == pytest.approx(np.hypot(1, 0.3), rel=0.15)
    x, y = plane(2000, seed=3)
    assert 0.86 < covered(model, x, y + np.random.default_rng(4).normal(size=2000)).mean() < 0.95


def test_rows_of_one_time_stay_together_and_later_levels_are_new():
    times, codes = np.arange(12) // 4, np.array([1.0] * 10 + [2.0] * 2)
    rows = Rows(codes[:, None], times, np.ones(12), order=times)
    early, late = split_in_time(rows, [Column("c", "category", ("a", "b"))])
    assert (early.y.max(), late.y.min(), late.x[:, 0].tolist()) == (1, 2, [1, 1, 0, 0])
    assert codes[-1] == 2


def test_calibrate_scales_the_intervals_and_survives_a_file(tmp_path):
    model, (x, y) = SBRegressor(**QUICK).fit(*plane(100)), plane(3000, seed=1)
    y, before = y + 2 * np.random.default_rng(2).normal(size=3000), model.predict(x)
    fastsb.save(model.calibrate(x[:1000], y[:1000]), tmp_path / "model")
    assert_array_equal(model.predict(x), before)
    assert 0.87 < covered(fastsb.load(tmp_path / "model"), x[1000:], y[1000:]).mean() < 0.93
    assert model.held_out_["rmse"] == pytest.approx(np.sqrt(np.mean((before - y)[:1000] ** 2)))
    once = model.predict_interval(x)
    assert_allclose(model.calibrate(x[:1000], y[:1000]).predict_interval(x), once)
    with pytest.raises(ValueError, match="at least 20 rows, got 5"):
        model.calibrate(x[:5], y[:5])


def test_calibrate_tempers_a_classifier():
    (x, y), (new, truth) = plane(200), plane(2000, seed=1)
    model = SBClassifier(**QUICK).fit(x, y > 0)
    labels = (truth > 0) ^ (np.random.default_rng(2).random(2000) < 0.25)
    assert model.predict_proba(new).max(1).mean() > 0.85
    model.calibrate(new[:1000], labels[:1000])
    assert model.predict_proba(new).max(1).mean() == pytest.approx(0.72, abs=0.05)
    assert 0.87 < model.predict_set(new)[range(1000, 2000), 1 * labels[1000:]].mean() < 0.93


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.arange(29)}, r"groups must name a column of X or have shape \(30,\)"),
        ({"groups": "who"}, "groups 'who' is not in the table"),
        ({"groups": np.zeros(30)}, "at least 2 groups"),
        ({"groups": [*range(29), None]}, "row 29: .* is no group"),
        ({"order": [*range(29), np.nan]}, "row 29: .* is no time"),
        ({"order": ["soon"] * 30}, "must be numbers or dates"),
        ({"order": np.ones(30)}, "30 rows at 1 times"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        SBRegressor(**QUICK).fit(*plane(30), **options)
