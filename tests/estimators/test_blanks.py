"""Blanks and levels that training never had, and the importances that come from them."""

import functools

import numpy as np
import pandas as pd
import pytest

from fastsb import SBClassifier, SBRegressor
from tests.estimators.data import covered

pytestmark = pytest.mark.filterwarnings("ignore:column .*(blank|level)")


def rows(count, seed):
    generator = np.random.default_rng(seed)
    a, b, idle, noise, jitter = generator.normal(size=(5, count))
    kind = generator.integers(4, size=count)
    x = pd.DataFrame({"a": a, "twin": a + 0.05 * jitter, "b": b, "idle": idle})
    return x.assign(kind=np.array([*"pqrs"])[kind]), 2 * a + b**2 + 0.8 * kind + 0.2 * noise


@functools.cache
def model():
    return SBRegressor(steps=300, width=24, random_state=0).fit(*rows(1000, 0))


@pytest.mark.parametrize(
    ("blank", "error"),
    [("a", 0.2), ("idle", 0.2), ("b", 1.43), ("kind", 0.92), ("a twin", 2), ("a twin b kind", 2.6)],
)
def test_the_intervals_widen_as_far_as_they_should(blank, error):
    """`error` is the least RMSE that the other columns allow."""
    x, y = rows(3000, 1)
    x = x.assign(**dict.fromkeys(blank.split(), np.nan))
    assert 0.86 < covered(model(), x, y).mean() < 0.94
    assert np.ptp(model().predict_interval(x), axis=1).mean() < 1.6 * 3.29 * error


def test_a_new_level_is_like_a_blank_and_the_warning_says_so():
    x, y = rows(3000, 1)
    with pytest.warns(UserWarning, match="'kind' has a level .* uncertainty is raised"):
        assert 0.86 < covered(model(), x.assign(kind="t"), y).mean() < 0.94


def test_importances():
    shares = dict(zip(model().feature_names_in_, model().feature_importances_, strict=True))
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["b"] > shares["kind"] > 0.05 > 0.005 > shares["idle"]


def test_a_classifier_without_its_one_useful_column_gives_the_base_rate():
    x, _ = rows(600, 0)
    x, labels = x[["b", "idle"]], x.b > 0.7
    fitted = SBClassifier(steps=100, width=16, random_state=0).fit(x, labels)
    assert fitted.feature_importances_[0] > 0.95
    found = fitted.predict_proba(x.assign(b=np.nan))[:, 1]
    assert found == pytest.approx(labels.mean(), abs=0.05)
