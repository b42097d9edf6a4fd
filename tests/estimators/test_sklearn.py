import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from fastsb import SBClassifier, SBRegressor
from tests.estimators.data import QUICK, plane

pytestmark = pytest.mark.filterwarnings("ignore:only .* distinct rows", "ignore:every column is")
ESTIMATORS = [kind(steps=12, width=16, max_depth=5) for kind in (SBRegressor, SBClassifier)]


@parametrize_with_checks(ESTIMATORS)
@pytest.mark.full
def test_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_column_names_must_agree(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.full
def test_a_grid_search_over_a_pipeline_in_two_processes():
    x, y = plane(120)
    pipeline = make_pipeline(StandardScaler(), SBRegressor(**QUICK))
    search = GridSearchCV(pipeline, {"sbregressor__steps": [1, 60]}, cv=2, n_jobs=2).fit(x, y)
    assert search.best_params_ == {"sbregressor__steps": 60}
    assert search.best_score_ > 0.9
    assert np.shape(search.best_estimator_.predict(x, return_std=True)) == (2, 120)
