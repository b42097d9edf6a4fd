import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fastsb import SBClassifier
from fastsb.training import expected_calibration_error
from tests.estimators.data import QUICK, band, classifier, houses, plane


def test_text_labels():
    model, (x, price) = classifier(), houses(2000, seed=1)
    assert model.classes_.tolist() == ["high", "low", "mid"]
    accuracy = model.score(x, band(price))
    assert accuracy > 0.88
    assert model.held_out_["accuracy"] == pytest.approx(accuracy, abs=0.05)
    probabilities = model.predict_proba(x)
    assert_allclose(probabilities.sum(1), 1)
    assert_allclose(sum(model.predict_uncertainty(x)), stats.entropy(probabilities, axis=1))


def test_known_probabilities_are_recovered():
    x, _ = plane(11_000)
    truth = special.expit(1.5 * x[:, 0])
    y = np.random.default_rng(1).random(len(x)) < truth
    model = SBClassifier(**{**QUICK, "steps": 300}).fit(x[:1000], y[:1000])
    probabilities = model.predict_proba(x[1000:])
    assert model.predict(x).dtype == bool
    assert np.abs(probabilities[:, 1] - truth[1000:]).mean() < 0.05
    ideal = LogisticRegression().fit(x[:1000], y[:1000]).predict_proba(x[1000:])  # the true family
    ours, theirs = (
        expected_calibration_error(p, y[1000:].astype(int)) for p in (probabilities, ideal)
    )
    assert ours < theirs + 0.01
    assert log_loss(y[1000:], probabilities) < log_loss(y[1000:], ideal) + 0.01


def test_a_class_of_one_row():
    x, y = plane(60)
    labels = pd.Series(np.where(y > 0, "a", "b")).mask(y == y.max(), "rare").astype("category")
    assert (SBClassifier(**QUICK).fit(x, labels).predict_proba(x) > 0).all(0).tolist() == [True] * 3


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 4, "got one class"),
        ([0.5, 1.5, 0.1, 2], "continuous; use SBRegressor"),
        (np.array(["a", 1, "a", 1], object), "all numbers or all text, got int, str"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(ValueError, match=message):
        SBClassifier().fit(plane(4)[0], y)
