"""The regressor learns point masses, several peaks and heavy tails."""

import functools
import json
import pickle

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special

import fastsb
from tests.estimators.data import covered, everything

pytestmark = pytest.mark.filterwarnings("ignore:the target .* is far from", "ignore:column .*blank")


def zeros(x, draw):
    return (draw.random(len(x)) < special.expit(x[:, 0] - 1.5)) * draw.lognormal(
        7 + 0.3 * x[:, 1], 0.8
    )


def peaks(x, draw):
    return x[:, 0] + draw.choice([-4, 4], len(x)) + 0.4 * draw.normal(size=len(x))


def shifting_peaks(x, draw):
    return np.where(draw.random(len(x)) < special.expit(2 * x[:, 0]), -4, 4) + 0.4 * draw.normal(
        size=len(x)
    )


def claims(x, draw):
    is_large = draw.random(len(x)) < 0.004 * np.exp(x[:, 0])
    return np.where(is_large, draw.uniform(1e5, 3e5, len(x)), draw.gamma(4, 250, len(x)))


def censored(x, draw):
    return np.maximum(2 * x[:, 0] + x[:, 1] + 0.2 * draw.normal(size=len(x)), 0)


def counts(x, draw):
    return 1.0 * draw.poisson(np.exp(0.8 * x[:, 0] - 0.5))


TARGETS = zeros, peaks, shifting_peaks, claims, censored, counts
each_target = pytest.mark.parametrize("target", TARGETS)


def rows(target, count, seed):
    draw = np.random.default_rng(seed)
    return (x := draw.normal(size=(count, 3))), target(x, draw)


@functools.cache
def fitted(target):
    return fastsb.SBRegressor(steps=400, width=16, random_state=0).fit(*rows(target, 1500, 0))


@each_target
@pytest.mark.long_grid
def test_every_quantile_is_calibrated(target):
    (x, y), levels = rows(target, 4000, 1), np.r_[0.01, np.arange(1, 10) / 10, 0.99]
    quantiles = fitted(target).predict_quantiles(x, levels)
    tolerance = 0.012 + 0.08 * np.sqrt(levels * (1 - levels))
    assert ((y[:, None] < quantiles).mean(0) < levels + tolerance).all()
    assert ((y[:, None] <= quantiles).mean(0) > levels - tolerance).all()
    assert y.min() < 0 or quantiles.min() >= 0


@each_target
def test_the_prediction_is_the_mean_and_the_totals_add_up(target):
    model, (x, y) = fitted(target), rows(target, 1500, 0)
    predictive, levels = model.predict_dist(x[:40]), (np.arange(20_000) + 0.5) / 20_000
    assert_array_equal(predictive.mean(), model.predict(x[:40]))
    gaps = predictive.ppf(levels[:, None]).mean(0) - predictive.mean()
    assert np.abs(gaps).mean() < 0.02 * y.std()
    assert abs(model.predict(x).mean() - y.mean()) < 0.1 * np.abs(y).mean()


@each_target
def test_its_methods_describe_one_distribution(target):
    predictive, levels = (
        fitted(target).predict_dist(rows(target, 30, 1)[0]),
        np.linspace(0.001, 0.999, 50)[:, None],
    )
    quantiles = predictive.ppf(levels)
    assert (np.diff(quantiles, axis=0) >= 0).all()
    assert (predictive.cdf(quantiles) >= levels - 1e-4).all()
    assert (predictive.cdf(quantiles - 1e-6) <= levels + 1e-4).all()
    assert_allclose(predictive.cdf(quantiles) + predictive.sf(quantiles), 1)
    assert np.isfinite(predictive.logpdf(quantiles)).all()
    copy = pickle.loads(stored := pickle.dumps(predictive))
    assert_array_equal(copy.ppf(levels), quantiles)
    assert b"estimators._" not in stored


@pytest.mark.parametrize("target", [zeros, peaks, shifting_peaks, claims])
def test_the_density_is_the_slope_of_the_cdf(target):
    predictive = fitted(target).predict_dist(np.array([[1.0, 0, 0]]))
    grid = np.unique(predictive.ppf(np.linspace(0.7, 0.9999, 100_000)[:, None]))[1:, None]
    area = integrate.trapezoid(predictive.pdf(grid)[:, 0], grid[:, 0])
    assert area == pytest.approx(np.ptp(predictive.cdf(grid)), abs=0.01)


def test_zero_has_its_probability():
    x, _ = rows(zeros, 2000, 1)
    predictive = fitted(zeros).predict_dist(x)
    assert (
        np.abs(predictive.cdf(0) - special.expit(1.5 - x[:, 0])).mean() < 0.06
    )  # A constant is off by 0.12.
    assert_allclose(predictive.pdf(0), predictive.cdf(0), atol=1e-3)


@each_target
def test_a_row_is_the_same_alone_and_after_a_file(target, tmp_path):
    model, x = fitted(target), rows(target, 100, 1)[0]
    x[3, 0] = np.nan
    fastsb.save(model, tmp_path / "model")
    assert_array_equal(everything(fastsb.load(tmp_path / "model"), x), everything(model, x))
    assert_array_equal(everything(model, x[7:8]), everything(model, x)[7:8])


def test_a_blank_and_a_shift_still_get_their_coverage():
    model, (x, y) = (
        pickle.loads(pickle.dumps(fitted(shifting_peaks))),
        rows(shifting_peaks, 3000, 1),
    )
    assert covered(model, np.c_[np.full(3000, np.nan), x[:, 1:]], y).mean() > 0.85
    model.calibrate(x[:1000], 2 * y[:1000])
    assert 0.86 < covered(model, x[1000:], 2 * y[1000:]).mean() < 0.94


@pytest.mark.full
@each_target
def test_onnx_gives_the_same_quantiles(target, tmp_path):
    model, (x, y) = fitted(target), rows(target, 50, 1)
    fastsb.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found, metadata = session.run(None, {"input": x}), session.get_modelmeta().custom_metadata_map
    assert_allclose(
        np.column_stack(found[:6]), everything(model, x), rtol=1e-3, atol=1e-3 * y.std()
    )
    if "percentiles" in metadata:
        found.append(found[0][:, None] + np.outer(found[1], json.loads(metadata["percentiles"])))
    expected = model.predict_quantiles(x, np.arange(1, 100) / 100)
    assert_allclose(found[6], expected, rtol=1e-2, atol=1e-2 * y.std())
