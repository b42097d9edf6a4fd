"""What must not change a prediction."""

import pickle
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fastsb
from fastsb import SBClassifier, SBRegressor
from tests.estimators.data import QUICK, classifier, everything, houses, plane, regressor

X, Y = plane(129)  # one row more than a batch


def fitted(x=X, y=Y, weights=None, **options):
    return SBRegressor(**{**QUICK, **options}).fit(x, y, weights)


@pytest.fixture(scope="module")
def expected():
    return everything(fitted(), X)


@pytest.mark.parametrize("make", [regressor, classifier])
def test_a_row_alone_shuffled_chunked_and_reloaded(make, tmp_path):
    model, (x, _) = make(), houses(700, seed=1)
    whole, order = everything(model, x), np.random.default_rng(0).permutation(700)
    assert_array_equal(everything(model, x.iloc[order]), whole[order])
    for part in (slice(0, 1), slice(5, 6), slice(699, 700), slice(3, 20), slice(100, 613)):
        assert_array_equal(everything(model, x.iloc[part]), whole[part])
    fastsb.save(model, tmp_path / "model")
    for copy in (model, fastsb.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(everything(copy, x), whole)


@pytest.mark.parametrize("make", [regressor, classifier])
@pytest.mark.parametrize("threads", [1, 3])
def test_rows_among_many_chunks(make, threads):
    model, (x, _) = make(), houses(5000, seed=1)
    alone = everything(model, x.iloc[3000:3400])
    torch.set_num_threads(threads)
    assert_array_equal(everything(model, x)[3000:3400], alone)


@pytest.mark.parametrize("classes", [2, 19])
def test_a_rows_probabilities_with_few_or_many_classes(classes):
    model, (x, _) = SBClassifier(**QUICK).fit(X, Y.argsort().argsort() % classes), plane(1500)
    whole = everything(model, x)
    for part in (slice(0, 1), slice(1499, 1500), slice(7, 200)):
        assert_array_equal(everything(model, x[part]), whole[part])


@pytest.mark.parametrize("seed", [None, 3])
def test_no_global_generator_is_touched(seed, tmp_path):
    def states():
        return pickle.dumps(
            (torch.get_rng_state().numpy(), np.random.get_state(), random.getstate())
        )

    before, model = states(), fitted(random_state=seed)
    model.predict_dist(X).sample(2)
    fastsb.save(model, tmp_path / "model")
    fastsb.load(tmp_path / "model").predict(X)
    assert states() == before


def test_the_callers_torch_settings_and_the_threads(expected):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            found = everything(fitted(n_jobs=2), X)
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_allclose(found, expected, atol=1e-3)


def test_the_seed_decides(expected):
    assert_array_equal(everything(fitted(X[::-1], Y[::-1]), X), expected)
    assert np.abs(everything(fitted(random_state=1), X) - expected).max() > 1e-3


def test_a_column_of_targets(expected):
    with pytest.warns(UserWarning, match="column-vector"):
        assert_array_equal(everything(fitted(y=Y[:, None]), X), expected)


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 1e12), (1e-9, 0), (1e200, 0)])
def test_units_and_constant_columns(expected, scale, shift):
    """The shifts leave each standardised value the same float32. Training magnifies a last bit."""
    x = np.column_stack([X * [1e-8, 1, 1e10] + [0, 1e3, -1e12], np.full(len(X), 7e8)])
    found = everything(fitted(x, scale * Y + shift), x)
    assert_allclose((found - shift * np.array([1, 0, 0, 0, 1, 1])) / scale, expected, atol=1e-6)


def test_a_whole_weight_is_so_many_copies():
    weights = np.arange(len(Y)) % 3
    copies = fitted(X.repeat(weights, 0), Y.repeat(weights))
    assert_array_equal(everything(fitted(weights=weights), X), everything(copies, X))
