"""Scores a fitted estimator on a table, beside baselines that learn from its training table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastsb._metrics import score_classes, score_regression
from fastsb._tables._table import Table
from fastsb.estimators import SBClassifier, SBRegressor
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._problems import truth
from fastsb.experiments import _baselines

_FEWEST_TRAINING_ROWS = 10


class Evaluation(NamedTuple):
    """`predicted` has each model's distribution, or its class probabilities."""

    y: np.ndarray
    weights: np.ndarray
    predicted: dict[str, Any]

    def scores(self) -> dict[str, dict[str, float]]:
        score = score_classes if self.classifies else score_regression
        return {name: score(p, self.y, self.weights) for name, p in self.predicted.items()}

    @property
    def classifies(self) -> bool:
        return isinstance(self.predicted["fastsb"], np.ndarray)


def _compared(
    estimator: SBEstimator, table: Table, train: Table, y: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[str, Any]]:
    if len(y) < _FEWEST_TRAINING_ROWS:
        raise ValueError(
            f"the baselines need {_FEWEST_TRAINING_ROWS} training rows, got {len(y)}; omit --train"
        )
    used = [column for column in estimator.columns_ if column.used]
    x, rows = (np.column_stack(estimator._read(each)) for each in (train, table))
    categories = [i for i, column in enumerate(used) if column.kind == "category"]
    classes = len(getattr(estimator, "classes_", ()))
    for name in ("linear", "boosted_trees"):
        model = getattr(_baselines, name)(categories, y, bool(classes))
        if classes:
            yield name, _baselines.fit_probabilities(model, x, y, weights, classes + 1)(rows)
        else:
            yield name, _baselines.fit_conformal(model, x, y, weights)(rows)


def evaluate(
    estimator: SBEstimator,
    table: Table,
    train: Table | None = None,
    target: str | None = None,
    weight: str | None = None,
) -> Evaluation:
    y, weights = truth(estimator, table, target, weight)
    predicted: dict[str, Any] = {}
    if isinstance(estimator, SBRegressor):
        predicted["fastsb"] = estimator.predict_dist(table)
    elif isinstance(estimator, SBClassifier):  # with a last column for the classes that it lacks
        predicted["fastsb"] = np.pad(estimator.predict_proba(table), ((0, 0), (0, 1)))
    if train is not None:
        try:
            known = truth(estimator, train, target, weight)
            predicted.update(_compared(estimator, table, train, *known))
        except ValueError as error:
            raise ValueError(f"the training table: {error}") from error
    return Evaluation(y, weights, predicted)
