import numpy as np
import pytest
import torch
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

import fastsb
from fastsb import SBRegressor
from fastsb.estimators import evaluate
from fastsb.estimators._cross_fitting import CrossFitter, FitOptions, Plan
from fastsb.estimators._embedding import Hyperparameters
from fastsb.estimators._folds import Rows
from fastsb.estimators._regression import RegressionRuns
from fastsb.estimators._target_range import remote_rows, target_range
from fastsb.tabular import Column
from tests.estimators.data import QUICK, covered, plane

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NORMAL = np.random.default_rng(0).normal(size=500)


@pytest.mark.parametrize(
    ("declared", "y", "expected"),
    [
        ("auto", NORMAL, (-inf, inf, False)),
        ("auto", np.exp(NORMAL), (-inf, inf, False)),
        ("auto", NORMAL.clip(0), (0, inf, False)),
        ("auto", NORMAL.clip(-1, 1), (-inf, inf, False)),
        ("auto", np.random.default_rng(0).poisson(0.5, 500) * 1.0, (0, inf, True)),
        ("auto", np.arange(500) % 5 + 1.0, (0, inf, True)),
        ("auto", np.linspace(0, 0.97, 500), (-inf, inf, False)),
        ("auto", np.arange(10.0), (-inf, inf, False)),
        ("real", np.arange(500.0), (-inf, inf, False)),
        ("count", np.arange(10.0), (0, inf, True)),
        ((None, 9), NORMAL, (-inf, 9, False)),
    ],
)
def test_the_range(declared, y, expected):
    assert target_range(declared, y) == expected


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("positive", "y must be numbers from 0; got -0.132"),
        ("count", "whole numbers from 0; got 0.12573"),
        ((1, 0), "low < high"),
        ("whole", "target_range must be"),
    ],
)
def test_a_range_that_does_not_fit(declared, message):
    with pytest.raises(ValueError, match=message):
        target_range(declared, NORMAL)


def counts(rows, seed):
    x, y = plane(rows, seed)
    return x, np.random.default_rng(seed).poisson(np.exp(0.7 + 0.35 * y))


def test_all_that_is_predicted_of_a_count_is_possible(tmp_path):
    fastsb.save(SBRegressor(**QUICK | {"steps": 150}).fit(*counts(800, 0)), tmp_path / "model")
    model, (x, y) = fastsb.load(tmp_path / "model"), counts(3000, 1)
    predictive = model.predict_dist(x)
    for values in (model.predict_interval(x), model.predict_quantiles(x), predictive.sample(5)):
        assert_array_equal(values, values.round().clip(0))
    assert model.predict(x).min() >= 0
    assert 0.87 < covered(model, x, y).mean() < 0.94
    few, grid = model.predict_dist(x[:9]), np.arange(-1.0, 3000)[:, None]
    assert_allclose(few.pdf(grid).cumsum(0), few.cdf(grid), atol=1e-12)
    assert_allclose(few.cdf(grid) + few.sf(grid), 1)
    assert (few.cdf(few.ppf(0.7) - 1) < 0.7).all()
    assert (few.cdf(few.ppf(0.7)) >= 0.7).all()
    with pytest.warns(
        UserWarning, match="predicts whole numbers from 0, and 3,000 targets are not"
    ):
        assert np.isfinite(evaluate(model, x, y - 0.5).scores["fastsb"]["log_likelihood"])


@pytest.mark.parametrize(
    ("bounded", "low"),
    [(lambda y: np.exp(y / 2), 0), (lambda y: y.clip(-1, 1), -1)],
    ids=["positive", "piled up"],
)
def test_a_learned_end_holds_for_familiar_rows_and_leaves_the_log_likelihood_finite(bounded, low):
    x, y = plane(200)
    predictive = SBRegressor(**QUICK).fit(x, bounded(y)).predict_dist(x)
    declared = SBRegressor(**QUICK, target_range=(low, None)).fit(x, bounded(y))
    assert predictive.ppf(1e-9).min() >= low
    assert np.isfinite(predictive.logpdf(low - 0.5)).all()
    assert np.isneginf(declared.predict_dist(x).logpdf(low - 0.5)).all()


@pytest.mark.parametrize(("start", "slope"), [(30, 6.6), (54, -5)], ids=["near 100", "near 0"])
def test_no_undeclared_end_stops_what_the_inputs_call_for(start, slope):
    generator = np.random.default_rng(0)
    x, new = generator.uniform(0, 10, (600, 1)), generator.uniform(11.5, 13, (600, 1))
    y, truth = (start + slope * own[:, 0] + generator.normal(size=600) for own in (x, new))
    model = SBRegressor(**QUICK | {"steps": 300}).fit(x, y)
    assert not 0 <= np.median(model.predict(new)) <= 100
    assert covered(model, new, truth).mean() > 0.7


def test_a_value_that_a_guessed_count_rules_out_is_named():
    x, y = counts(200, 0)
    predictive = SBRegressor(**QUICK).fit(x, y).predict_dist(x[:3])
    with pytest.warns(UserWarning, match="whole numbers from 0.*for 1 of these.*target_range="):
        assert np.isfinite(predictive.logpdf([2, -1, 0])).tolist() == [True, False, True]


def test_effects_that_multiply_are_learned_and_stay_positive():
    (x, y), (new, truth) = plane(400), plane(2000, seed=1)
    model = SBRegressor(**QUICK | {"steps": 200}).fit(x, np.exp(y / 3))
    assert model.predict(new).mean() == pytest.approx(np.exp(truth / 3).mean(), rel=0.05)
    assert model.predict_interval(new, 0.99).min() > 0


def test_a_run_on_the_logarithm_predicts_the_mean_and_not_the_median():
    x, _ = plane(2000)
    y = np.exp(x[:, 0] + 0.8 * np.random.default_rng(1).normal(size=2000))
    options = FitOptions(max_depth=2, width=8, steps=None, verbose=False, seed=0)
    columns = [Column(name, "number") for name in "abc"]
    fitter = CrossFitter(Rows(x, y, np.ones(2000)), columns=columns, outputs=1, options=options)
    own = Hyperparameters(linear=True, log_target=True, lr=0.03, weight_decay=0.1)
    ensemble = RegressionRuns(fitter).train(Plan("", own, steps=200, depth=0)).ensemble
    draws = ensemble.outputs(fitter.encoder(torch.eye(3).double()))
    found = y.mean() + y.std() * draws[:, 0].mean(0)
    assert_allclose(found[:, 0].detach(), np.exp(np.array([1, 0, 0]) + 0.8**2 / 2), rtol=0.1)


def test_one_mistyped_target_counts_in_the_mean_and_spoils_no_interval():
    (x, y), (new, truth), options = plane(200), plane(1000, seed=1), QUICK | {"steps": 150}
    with pytest.warns(UserWarning, match="far from all .* 1 of 200 rows: row 199 has 9999"):
        model = SBRegressor(**options).fit(x, np.r_[y[:-1], 9999])
    clean = SBRegressor(**options).fit(x, y).predict_quantiles(new)
    assert np.abs(model.predict_quantiles(new) - clean).mean() < 0.1
    assert 0.85 < covered(model, new, truth).mean() < 0.95
    assert model.predict(x).sum() == pytest.approx(9999 + y[:-1].sum(), rel=0.02)
    assert model.held_out_["rmse"] > 500


def test_long_tails_and_rare_events_are_not_remote():
    assert not remote_rows(np.exp(1.5 * NORMAL)).any()
    assert not remote_rows(np.r_[np.zeros(498), 7, 9]).any()
    assert remote_rows(np.r_[NORMAL, -999, -999, 50]).nonzero()[0].tolist() == [500, 501, 502]
