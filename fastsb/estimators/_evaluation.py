"""Scores a fitted estimator on held-out rows, beside baselines fitted on its training rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from fastsb._metrics import score_classes, score_regression
from fastsb.estimators import _baselines
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._validation import as_frame
from fastsb.tabular import Labelled, Table, read_target

_FEWEST_TRAINING_ROWS = 10


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        task: "regression" or "classification".
        rows: The number that were scored.
        scores: For "fastsb" and each baseline: "rmse", "log_likelihood", "crps" and the "coverage"
            of the 90% intervals; or "accuracy", "log_likelihood", "brier" and "ece".
    """

    task: str
    rows: int
    scores: dict[str, dict[str, float]]


def _labelled(estimator: SBEstimator, X: Any, y: Any, sample_weight: Any) -> Labelled:
    """Values that were passed beside X become columns of its table, under names that it lacks."""
    table = X if isinstance(X, Table) else Table(as_frame(X))
    if not (table is X or isinstance(y, str | None) or isinstance(sample_weight, str)):
        table, used = estimator._locate(X)  # by scikit-learn's rules, as `predict` would
        frame = table.frame.iloc[:, [*used]]
        table = Table(frame.set_axis([column.name for column in used.values()], axis=1))
    names = {"y": y, "sample_weight": sample_weight}
    for role, values in names.items():
        if not isinstance(values, str | None):
            check_consistent_length(table.frame, values)
            table = table.extended(pd.DataFrame({role: column_or_1d(np.asarray(values))}))
            names[role] = table.names[-1]
    classes = getattr(estimator, "classes_", None)
    name, weight = names.values()
    return read_target(table, estimator.target_, classes, name=name, weight=weight)


def _baseline_predictions(
    estimator: SBEstimator, train: Labelled, test: Table
) -> Iterator[tuple[str, Any]]:
    table, y, weights = train
    if len(y) < _FEWEST_TRAINING_ROWS:
        raise ValueError(
            f"the baselines need {_FEWEST_TRAINING_ROWS} training rows, got {len(y)}; omit --train"
        )
    used = [column for column in estimator.columns_ if column.used]
    x, rows = (np.column_stack(estimator._read(each)) for each in (table, test))
    categories = [i for i, column in enumerate(used) if column.kind == "category"]
    classes = len(getattr(estimator, "classes_", ()))
    for name in ("linear", "boosted_trees"):
        model = getattr(_baselines, name)(categories, y, bool(classes))
        if classes:
            yield name, _baselines.fit_probabilities(model, x, y, weights, classes + 1)(rows)
        else:
            yield name, _baselines.fit_conformal(model, x, y, weights)(rows)


def evaluate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    train: Any = None,
    plot: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores a fitted `SBRegressor` or `SBClassifier`. Rows without a target are left out.

    Args:
        X: What `predict` takes, or a table from `fastsb.tabular.read_table`.
        y: The targets (rows,), or the name of their column in X; by default, the name in `fit`.
        sample_weight: Likewise for the rows' weights.
        train: The training rows, on which a linear model and boosted trees are fitted for
            comparison: a table with the same columns, or a tuple (X, y) or (X, y, sample_weight).
        plot: A .png, .pdf or .svg file to draw the calibration and the depth in.

    >>> evaluate(model, x_test, y_test, train=(x_train, y_train)).scores["linear"]["rmse"]
    """
    from fastsb.estimators.plots import check_figure, save_evaluation  # matplotlib is slow to load

    if not isinstance(estimator, SBEstimator):
        raise TypeError(
            f"estimator must be an SBRegressor or an SBClassifier, got {type(estimator).__name__}"
        )
    check_is_fitted(estimator)
    if plot is not None:
        check_figure(Path(plot))
    table, targets, weights = _labelled(estimator, X, y, sample_weight)
    predicted: dict[str, Any] = {}
    if classifies := hasattr(estimator, "classes_"):  # a last column is for the classes it lacks
        predicted["fastsb"] = np.pad(estimator.predict_proba(table), ((0, 0), (0, 1)))
    else:
        predicted["fastsb"] = estimator.predict_dist(table)
    if train is not None:
        names = [value if isinstance(value, str) else None for value in (y, sample_weight)]
        rows, train_y, train_weight, *_ = (
            (*train, None, None) if isinstance(train, tuple) else (train, *names)
        )
        try:
            known = _labelled(estimator, rows, train_y, train_weight)
            predicted.update(_baseline_predictions(estimator, known, table))
        except ValueError as error:
            raise ValueError(f"the training table: {error}") from error
    if plot is not None:
        save_evaluation(Path(plot), estimator, predicted, y=targets, weights=weights)
    score = score_classes if classifies else score_regression
    scores = {name: score(p, targets, weights) for name, p in predicted.items()}
    return Evaluation("classification" if classifies else "regression", len(targets), scores)
