import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastsb import SBRegressor
from tests.estimators.data import QUICK, covered, houses, plane, regressor


def test_a_table_of_mixed_columns():
    model, (x, y) = regressor(), houses(3000, seed=1)
    kinds = ["ignored", "number", "category", "date", "number", "category"]
    assert [column.kind for column in model.columns_] == kinds
    error = np.sqrt(np.mean((model.predict(x) - y) ** 2))
    assert error < 120
    assert model.held_out_["rmse"] == pytest.approx(error, rel=0.2)
    assert 0.86 < covered(model, x, y).mean() < 0.94
    assert model.held_out_["coverage"] == pytest.approx(0.9, abs=0.02)
    assert model.depth_posterior_.shape == (17,)
    assert model.depth_posterior_.sum() == pytest.approx(1)
    assert model.depth_ == (model.keep_rates_ >= 0.05).sum()


def test_the_model_is_unsure_of_what_it_has_not_seen():
    model, (x, _) = regressor(), houses(100, seed=1)
    usual, noise = model.predict_uncertainty(x)
    assert_allclose(np.hypot(usual, noise), model.predict(x, return_std=True)[1])
    for strange in (x.assign(city="Oslo"), x.assign(area=900.0)):
        assert model.predict_uncertainty(strange)[0].mean() > 2 * usual.mean()
    assert np.isfinite(model.predict(x.assign(area=None, city=None, sold=pd.NaT))).all()


def test_varying_noise_is_recovered():
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (12_000, 2))
    noise = 0.3 * np.exp(1.2 * x[:, 1])
    y = np.sin(3 * x[:, 0]) + noise * generator.normal(size=len(x))
    model = SBRegressor(steps=600, width=24, random_state=0).fit(x[:2000], y[:2000])
    x, y, noise = x[2000:], y[2000:], noise[2000:]
    inside, found = covered(model, x, y), model.predict_uncertainty(x)[1]
    for region in (x[:, 1] < -0.5, abs(x[:, 1]) < 0.5, x[:, 1] > 0.5):
        assert 0.86 < inside[region].mean() < 0.94
        assert np.median(found[region] / noise[region]) == pytest.approx(1, abs=0.2)


def test_even_noise_stays_even():
    noise = regressor().predict_uncertainty(houses(500, seed=1)[0])[1]
    assert noise.std() < 0.15 * noise.mean()


def test_an_integer_target_earns_no_density_spike():
    x, y = plane(400)
    y = np.digitize(y, [-4, -1, 3]).astype(float)
    predictive = SBRegressor(**{**QUICK, "steps": 200}).fit(x, y).predict_dist(x)
    grid = np.linspace(-1, 4, 501)[:, None]
    assert predictive.pdf(grid).max() < 1 / min(1, 2 * np.std(y - predictive.mean())) * 1.05


def test_weights_choose_between_conflicting_rows():
    x, _ = plane(200)
    y = np.arange(200) % 2 * 10 + x[:, 0]
    model = SBRegressor(**{**QUICK, "steps": 100}).fit(x, y, np.where(y > 5, 0.9, 0.1))
    assert model.predict(x).mean() == pytest.approx(9, abs=0.6)


def test_too_few_rows_to_calibrate():
    x, y = plane(8)
    with pytest.warns(UserWarning, match="only 8 distinct rows.* too few to calibrate"):
        model = SBRegressor(**QUICK).fit(x, y)
    with pytest.warns(UserWarning, match="level 0.9 needs at least 9 rows"):
        model.predict_interval(x)
    with pytest.warns(UserWarning, match="level 0.999 needs at least 999 rows"):
        regressor().predict_interval(houses(3)[0], confidence_level=0.999)


def test_reaching_max_depth_warns():
    with pytest.warns(UserWarning, match="reached max_depth=1"):
        assert SBRegressor(**QUICK, max_depth=1).fit(*plane(50)).depth_ == 1


def test_nothing_to_learn():
    x, y = plane(50)
    assert_allclose(SBRegressor(**QUICK).fit(x, np.full(50, 3.0)).predict(x), 3)
    with pytest.warns(UserWarning, match="every column is constant"):
        model = SBRegressor(**QUICK).fit(0 * x, y)
    assert_allclose(model.predict(x), y.mean(), atol=0.3 * y.std())


X, Y = plane(30)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, (X, np.r_[Y[:-1], np.nan]), "no NaN or blank, got one in row 29"),
        ({}, (X, ["a"] * 30), "'a' is not a number.*SBClassifier"),
        ({}, (np.r_[X[1:], [[0, np.inf, 0]]], Y), "column '1', row 29: 'inf' is infinite"),
        ({}, (X, Y, -np.ones(30)), "not negative, got -1.0 at position 0"),
        ({"max_depth": 0}, (X, Y), "max_depth must be at least 1"),
        ({"n_jobs": 0}, (X, Y), "n_jobs must be a number of threads"),
    ],
)
def test_a_failed_fit_says_why_and_keeps_the_old_one(options, data, message):
    model = SBRegressor(steps=1, width=4).fit(X, Y)
    before = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(*data)
    assert_array_equal(model.set_params(n_jobs=None).predict(X), before)


def test_a_percentage_is_no_level():
    with pytest.raises(ValueError, match=r"between 0 and 1, such as 0\.9, got 90"):
        regressor().predict_interval(houses(3)[0], 90)
