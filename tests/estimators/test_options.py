"""Several targets, class weights, sets, quantiles, the time limit and the device."""

import itertools
import json
import pickle
import types

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fastsb
from fastsb import SBClassifier, SBRegressor
from fastsb.estimators import _cross_fitting, _options, evaluate
from tests.estimators.data import QUICK, band, classifier, houses, plane, regressor

X, Y = plane(150)
TARGETS = pd.DataFrame({"level": Y, "visits": np.abs(3 * X[:, 2]).round()})


def test_several_targets_are_each_as_if_alone(tmp_path):
    model = SBRegressor(**QUICK).fit(X, TARGETS)
    alone = SBRegressor(**QUICK).fit(X, TARGETS.visits)
    fastsb.save(model, tmp_path / "model")
    for copy in (model, fastsb.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict(X, return_std=True)[1][:, 1], alone.predict(X, True)[1])
        assert_array_equal(copy.predict_interval(X)[:, 1], alone.predict_interval(X))
        assert_array_equal(copy.predict_frame(X).visits_upper, alone.predict_frame(X).upper)
    assert model.predict_quantiles(X).shape == (150, 2, 3)
    assert (
        model.calibrate(X, TARGETS).estimators_[1].held_out_
        == alone.calibrate(X, TARGETS.visits).held_out_
    )
    with pytest.raises(ValueError, match="evaluate each of its estimators_"):
        evaluate(model, X, Y)
    assert model.fit(X, Y).predict(X).shape == (150,)


def test_several_labels_keep_their_types(tmp_path):
    labels = pd.DataFrame({"sign": np.where(Y > 0, "up", "down"), "big": 1 * (X[:, 2] > 0)})
    fastsb.save(SBClassifier(**QUICK).fit(X, labels), tmp_path / "model")
    model = fastsb.load(tmp_path / "model")
    assert [classes.tolist() for classes in model.classes_] == [["down", "up"], [0, 1]]
    assert (model.predict(X) == labels.to_numpy()).mean() > 0.85


@pytest.mark.full
def test_onnx_has_every_target_with_its_range_and_blanks(tmp_path):
    model, x = SBRegressor(**QUICK).fit(X, TARGETS), X.copy()
    x[::3, 0] = np.nan
    fastsb.export_onnx(model, tmp_path / "model")
    session = onnxruntime.InferenceSession(tmp_path / "model")
    found = session.run(
        ["level_lower", "level_upper", "visits_lower", "visits_upper"], {"input": x}
    )
    assert_allclose(np.column_stack(found), model.predict_interval(x).reshape(150, 4), atol=1e-4)
    mean, std = session.run(["level_mean", "level_std"], {"input": x})
    percentiles = json.loads(session.get_modelmeta().custom_metadata_map["level_percentiles"])
    assert_allclose(
        mean + std * percentiles[9], model.predict_quantiles(x, 0.1)[:, 0, 0], atol=1e-4
    )


def test_class_weights_are_sample_weights(tmp_path):
    labels = 1 * (Y > 2)
    weighted = SBClassifier(**QUICK).fit(X, labels, np.where(labels, 4.0, 1.0)).predict_proba(X)
    fastsb.save(SBClassifier(**QUICK, class_weight={1: 4}).fit(X, labels), tmp_path / "model")
    model = fastsb.load(tmp_path / "model")
    assert model.class_weight == {1: 4}
    assert_array_equal(model.predict_proba(X), weighted)
    balanced = SBClassifier(**QUICK, class_weight="balanced").fit(X, np.arange(150) % 6 == 0)
    assert balanced.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ValueError, match=r"must name classes of y, \[0, 1\], got 'yes'"):
        SBClassifier(class_weight={"yes": 2}).fit(X, labels)


def test_sets_cover_and_are_small():
    model, (x, price) = classifier(), houses(3000, seed=1)
    sets = model.predict_set(x, 0.98)
    assert sets[range(3000), np.searchsorted(model.classes_, band(price))].mean() > 0.96
    assert sets.sum(1).min() == 1
    assert 1 < sets.sum(1).mean() < 1.4


def test_quantiles():
    model, (x, price) = regressor(), houses(3000, seed=1)
    below = price.to_numpy()[:, None] <= model.predict_quantiles(x, [0.1, 0.5, 0.9])
    assert_allclose(below.mean(0), [0.1, 0.5, 0.9], atol=0.05)
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.predict_quantiles(x, [10, 90])


def test_a_time_limit_shortens_the_runs(monkeypatch):
    """On a clock by which a step takes 10 ms, and nothing else takes any time."""
    steps, real = [], _cross_fitting.fit

    def fit(model, likelihood, rows, **options):
        steps.append(options["epochs"] * -(-len(rows.x) // options["batch_size"]))
        real(model, likelihood, rows, **options)

    clock = types.SimpleNamespace(monotonic=lambda: sum(steps) / 100)
    for module, name, value in [
        *itertools.product([_cross_fitting, _options], ["time"], [clock]),
        (_cross_fitting, "fit", fit),
    ]:
        monkeypatch.setattr(module, name, value)
    model = SBRegressor(width=8, steps=10_000, time_limit=6, random_state=0).fit(*plane(256))
    assert 300 < sum(steps) <= 600
    assert model.score(X, Y) > 0.9


def test_a_time_limit_that_has_run_out_allows_only_the_first_trials(monkeypatch):
    runs, real = [], _cross_fitting.fit
    monkeypatch.setattr(_cross_fitting, "fit", lambda *a, **k: runs.append(real(*a, **k)))
    SBRegressor(width=8, time_limit=1e-9, random_state=0).fit(*plane(256))
    assert 2 <= len(runs) <= 5  # There are nine trials, and then the longer runs.


def test_a_device_that_is_not_there():
    with pytest.raises(ValueError, match="CUDA devices that torch sees, got 'cuda:99'"):
        SBRegressor(device="cuda:99").fit(X, Y)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_a_gpu():
    model = SBRegressor(steps=300, device="cuda", random_state=0).fit(*houses(400))
    assert model.score(*houses(500, seed=1)) > 0.98


@pytest.mark.full
def test_thousands_of_levels_are_kept_and_learned():
    generator, codes = np.random.default_rng(0), np.arange(15_000) % 3000
    effects, x = generator.normal(size=3000), pd.DataFrame({"shop": pd.Categorical(codes)})
    model = SBRegressor(random_state=0).fit(x, effects[codes] + 0.3 * generator.normal(size=15_000))
    assert len(model.columns_[0].levels) == 3000
    assert np.sqrt(np.mean((model.predict(x[:3000]) - effects) ** 2)) < 0.3
