"""Scores a fitted estimator on held-out rows, beside baselines fitted on its training rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.utils.validation import check_is_fitted

from fastsb._metrics import score_classes, score_regression
from fastsb._types import Option, Options
from fastsb._warnings import warn
from fastsb.estimators import _baselines
from fastsb.estimators._argument_types import TableLike, TargetLike
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import RegressionPredictor
from fastsb.estimators._torch_settings import on_cpu
from fastsb.estimators._validation import labelled
from fastsb.tabular import Labelled, Table

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

    Estimator = SBClassifier | SBRegressor

_FEWEST_TRAINING_ROWS = 10


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        task: "regression" or "classification".
        rows: The number that were scored.
        scores: For "fastsb" and each baseline: "rmse", "log_likelihood", "crps" and the "coverage"
            of the 90% intervals; or "accuracy", "log_likelihood", "brier" and "ece", with "auc" and
            "average_precision" if the rows have two classes or more. The baseline "constant"
            ignores X; without training rows, it is fitted to the scored ones.
        confusion: For each actual class, the summed weights of its rows by their predicted class,
            in the order of `classes_`. A further row has the classes that the model lacks.
    """

    task: str
    rows: int
    scores: dict[str, dict[str, float]]
    confusion: list[list[float]] | None = None


def _ranking_scores(
    probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the AUC and the average precision of the second of two classes, or their means over
    one class against the rest.
    """
    if len(present := np.unique(y)) < 2:
        return {}
    classes = [1] if probabilities.shape[1] == 3 and 1 in present else present
    return {
        name: float(
            np.mean([score(y == k, probabilities[:, k], sample_weight=weights) for k in classes])
        )
        for name, score in (("auc", roc_auc_score), ("average_precision", average_precision_score))
    }


def _confusion(probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    matrix = np.zeros(((classes := probabilities.shape[1] - 1) + 1, classes))
    np.add.at(matrix, (y, probabilities.argmax(1)), weights)
    return matrix if matrix[-1].any() else matrix[:-1]


def _warn_of_impossible(estimator: "Estimator", y: np.ndarray) -> None:
    possible = cast(RegressionPredictor, estimator._predictor).target_range
    if (wrong := possible.nearest(y) != y).any():
        warn(
            f"the model predicts {possible}, and {wrong.sum():,} targets are not, such as "
            f"{y[wrong][0]:g}; the scores ignore that range. Declare another when you fit"
        )


def _baseline_predictions(
    estimator: "Estimator", train: Labelled, test: Table
) -> Iterator[tuple[str, np.ndarray | PredictiveDistribution]]:
    table, y, weights = train
    if len(y) < _FEWEST_TRAINING_ROWS:
        raise ValueError(
            f"the baselines need {_FEWEST_TRAINING_ROWS} training rows, got {len(y)}; omit --train"
        )
    used = [column for column in estimator.columns_ if column.used]
    cycles = estimator._predictor.encoder.layout.cycles
    x, rows = (
        _baselines.with_calendar(estimator._read(rows_table), cycles)
        for rows_table in (table, test)
    )
    categories = [i for i, column in enumerate(used) if column.kind == "category"]
    classes = len(getattr(estimator, "classes_", ()))
    for name in ("linear", "boosted_trees"):
        model = getattr(_baselines, name)(categories, y, bool(classes))
        if classes:
            yield name, _baselines.fit_probabilities(model, x, y, weights, classes + 1)(rows)
        else:
            possible = cast(RegressionPredictor, estimator._predictor).target_range
            yield name, _baselines.fit_conformal(model, x, y, weights, possible=possible)(rows)


def evaluate(
    estimator: "Estimator",
    X: TableLike,
    y: TargetLike | None = None,
    *,
    sample_weight: ArrayLike | str | None = None,
    train: Option = None,
    plot: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores a fitted `SBRegressor` or `SBClassifier`. Rows without a target are left out.

    Args:
        X: What `predict` takes, or a table from `fastsb.tabular.read_table`.
        y: The targets (rows,), or the name of their column in X; by default, the name in `fit`.
        sample_weight: Likewise for the rows' weights.
        train: The training rows, on which a linear model and boosted trees are fitted for
            comparison: a table with the same columns, or a tuple (X, y) or (X, y, sample_weight).
        plot: A .png, .pdf or .svg file to draw the predictions, the residuals, the calibration, the
            columns' importance, the depth and the effects of the main columns in.

    Examples:
        >>> X, y = fastsb.datasets.periodic(300)
        >>> model = fastsb.SBRegressor(steps=50).fit(X[:200], y[:200])
        >>> sorted(fastsb.estimators.evaluate(model, X[200:], y[200:]).scores)
        ['constant', 'fastsb']
    """
    # This import is late because matplotlib is slow to load.
    from fastsb.estimators._evaluation_figure import save_evaluation
    from fastsb.estimators.plots import check_figure

    if not isinstance(estimator, SBEstimator):
        raise TypeError(
            f"estimator must be an SBRegressor or an SBClassifier, got {type(estimator).__name__}"
        )
    check_is_fitted(estimator)
    if hasattr(estimator, "estimators_"):
        raise ValueError(
            f"estimator must have one target, got {len(estimator.estimators_)}; evaluate each of "
            "its estimators_"
        )
    if plot is not None:
        check_figure(Path(plot))
    table, targets, weights = labelled(estimator, X, y, sample_weight)
    predicted: Options = {}
    known = table, targets, weights
    # An extra last column stands for the classes that the model lacks.
    if hasattr(estimator, "classes_"):
        predicted["fastsb"] = np.pad(estimator.predict_proba(table), ((0, 0), (0, 1)))
    else:
        predicted["fastsb"] = estimator.predict_dist(table)
    if train is not None:
        names = [value if isinstance(value, str) else None for value in (y, sample_weight)]
        rows, train_y, train_weight, *_ = (
            (*train, None, None) if isinstance(train, tuple) else (train, *names)
        )
        try:
            known = labelled(estimator, cast(TableLike, rows), train_y, train_weight)
            with on_cpu(estimator.n_jobs):
                predicted.update(_baseline_predictions(estimator, known, table))
        except ValueError as error:
            raise ValueError(f"the training table: {error}") from error
    rows, confusion = len(targets), None
    if hasattr(estimator, "classes_"):
        classes = len(estimator.classes_) + 1
        predicted["constant"] = _baselines.constant_probabilities(*known[1:], rows, classes)
        scores = {
            name: score_classes(p, targets, weights) | _ranking_scores(p, targets, weights)
            for name, p in predicted.items()
        }
        confusion = _confusion(predicted["fastsb"], targets, weights).tolist()
    else:
        _warn_of_impossible(estimator, targets)
        possible = predicted["fastsb"]._range
        predicted["constant"] = _baselines.constant_distribution(*known[1:], rows, possible)
        predicted = {name: p._allowing(targets) for name, p in predicted.items()}
        scores = {name: score_regression(p, targets, weights) for name, p in predicted.items()}
    if plot is not None:
        save_evaluation(
            Path(plot),
            estimator,
            predicted,
            table=table,
            y=targets,
            weights=weights,
            confusion=confusion,
        )
    return Evaluation("classification" if confusion else "regression", rows, scores, confusion)
