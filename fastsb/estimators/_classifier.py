"""The classifier."""

import math
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from fastsb import _checks
from fastsb._container import Header, Tensors
from fastsb.estimators import _classification
from fastsb.estimators._argument_types import ClassWeight, RandomState, TableLike
from fastsb.estimators._base import SBEstimator, Scores, Target
from fastsb.estimators._cross_fitting import CrossFitter
from fastsb.estimators._folds import Rows
from fastsb.estimators._predictor import ClassPredictor
from fastsb.estimators._search import learn_rare_levels, search
from fastsb.estimators._several_targets import for_each_target, listed, stacked
from fastsb.tabular import Features, as_text

_MOST_CLASSES = 200


def _class_weights(
    wanted: ClassWeight | None, classes: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Return the weight of each class. `totals` holds the summed weights of each class's rows."""
    if isinstance(wanted, str):
        _checks.choice("class_weight", wanted, ("balanced",))
        return totals.mean() / totals
    if not isinstance(wanted, dict | None):
        raise TypeError(f"class_weight must be 'balanced' or a dict by class, got {wanted!r}")
    given, labels = wanted or {}, classes.tolist()
    if (unknown := {*given} - {*labels}) and {*labels} - {*given}:
        raise ValueError(f"class_weight must name classes of y, {labels}, got {unknown.pop()!r}")
    return np.array([_checks.number("a class_weight", given.get(c, 1.0), 0.0) for c in labels])


class SBClassifier(ClassifierMixin, SBEstimator):
    """Predicts calibrated class probabilities, from networks that infer their own depth.

    Its parameters and attributes are those of `SBRegressor`, without the target's range, and:

    Args:
        class_weight: A dict from classes to the factor on their rows' weights, or "balanced" to
            make all classes count alike. Probabilities and scores are then of rows so weighted.

    Attributes:
        classes_: The labels, sorted: numbers, booleans or text.
        held_out_: "accuracy", "log_likelihood", "brier" and "ece", on rows that the networks had
            not seen.

    Examples:
        >>> X, y = fastsb.datasets.spirals(200)
        >>> fastsb.SBClassifier(steps=50).fit(X, y).predict_proba(X[:5]).shape
        (5, 2)
    """

    _predictor: ClassPredictor
    _stored_type = "SBClassifier"

    def __init__(
        self,
        *,
        class_weight: ClassWeight | None = None,
        max_depth: int = 16,
        width: int | None = None,
        steps: int | None = None,
        time_limit: float | None = None,
        device: torch.device | str = "cpu",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: RandomState = None,
    ) -> None:
        self.class_weight, self.max_depth, self.width = class_weight, max_depth, width
        self.steps, self.time_limit, self.device = steps, time_limit, device
        self.n_jobs, self.verbose, self.random_state = n_jobs, verbose, random_state

    def _encode_target(self, table: Features, y: np.ndarray, weights: np.ndarray) -> Target:
        if y.dtype == object and pd.api.types.infer_dtype(y) != "string":
            y = pd.Series(y).infer_objects().to_numpy()
        if y.dtype.kind not in "biufUO" or (y.dtype == object and {*map(type, y)} - {str, np.str_}):
            kinds = ", ".join(sorted({type(label).__name__ for label in y}))
            raise ValueError(f"Unknown label type: y must be all numbers or all text, got {kinds}")
        if y.dtype.kind == "f" and type_of_target(y, "y") == "continuous":
            raise ValueError("Unknown label type: y is continuous; use SBRegressor for amounts")
        codes, classes = pd.factorize(y, sort=True)
        if not 2 <= len(classes) <= _MOST_CLASSES:
            count = "one class" if len(classes) == 1 else f"{len(classes):,}"
            remedy = "add rows of another" if len(classes) == 1 else "merge some, or use regression"
            raise ValueError(
                f"the target must have 2 to {_MOST_CLASSES} classes, got {count}; {remedy}"
            )
        classes = np.asarray(classes, y.dtype)
        return Target(codes.astype(np.float64), self._weighted(classes, codes, weights), classes)

    def _weighted(self, classes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.maximum(np.bincount(y, weights, len(classes)), 1e-300)
        weights = weights * _class_weights(self.class_weight, classes, totals)[y]
        if not weights.any():
            raise ValueError(
                f"class_weight must be positive for some class, got {self.class_weight}"
            )
        return weights

    def _learn(self, fitter: CrossFitter, target: Target) -> tuple[ClassPredictor, Scores]:
        runs, scored = _classification.ClassRuns(fitter), fitter.out_of_fold
        learn_rare_levels(runs)
        predictor, held_out = _classification.new_predictor(runs, search(runs))
        _classification.add_blanks(predictor, fitter)
        return predictor, _classification.held_out_scores(
            predictor, held_out, scored.y, scored.weights
        )

    def _calibrate(self, predictor: ClassPredictor, rows: Rows) -> Scores:
        return _classification.calibrate(predictor, rows)

    def _to_stored(self) -> tuple[Header, Tensors]:
        fields, tensors = super()._to_stored()
        if isinstance(self.class_weight, dict):  # The keys of a JSON object could only be text.
            fields["parameters"]["class_weight"] = [*self.class_weight.items()]
        if "estimators" not in fields:
            dtype = "U" if self.classes_.dtype.kind == "U" else self.classes_.dtype.name
            fields.update(classes=self.classes_.tolist(), class_dtype=dtype)
        return fields, tensors

    @classmethod
    def _from_stored(cls, fields: Header, tensors: Tensors) -> Self:
        estimator = super()._from_stored(fields, tensors)
        if isinstance(estimator.class_weight, list):
            estimator.class_weight = dict(estimator.class_weight)
        if "estimators" not in fields:
            estimator.classes_ = np.array(fields["classes"], fields["class_dtype"])
        return estimator

    @for_each_target(listed)
    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return the probabilities (rows, classes), in the order of `classes_`."""
        return self._run(X, point_only=True)[0]

    @for_each_target(stacked)
    def predict(self, X: TableLike) -> np.ndarray:
        """Return the most probable label of each row, with shape (rows,)."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _set_threshold(self, level: float, *, per_class: bool = False) -> float | list[float]:
        """Return the least probability of a class in a set, or that of each class."""
        scores, of_classes = self._predictor.conformal_scores, self._predictor.class_scores
        if not (of_classes if per_class else scores):
            raise ValueError(
                "sets need scores of held-out rows, and this estimator was stored without them; "
                "call calibrate(X, y) with rows that it has not seen, or fit it again"
            )
        if per_class:  # A class with too few rows to tell is in every set.
            ranks = (
                math.floor((1 - level) * (len(class_scores) + 1) + 1e-9)
                for class_scores in of_classes
            )
            return [
                class_scores[rank - 1] if rank else 0.0
                for class_scores, rank in zip(of_classes, ranks, strict=True)
            ]
        missed = 1 - level * (1 + 1 / self._rows)
        return scores[math.floor(missed * len(scores))] if missed > 0 else 0.0

    def _sets(
        self, probabilities: np.ndarray, confidence_level: float, per_class: bool
    ) -> np.ndarray:
        level, per_class = (
            self._level(confidence_level, "a set"),
            _checks.boolean("per_class", per_class),
        )
        threshold = self._set_threshold(level, per_class=per_class)
        return probabilities >= np.minimum(probabilities.max(1, keepdims=True), threshold)

    @for_each_target(listed)
    def predict_set(
        self, X: TableLike, confidence_level: float = 0.9, *, per_class: bool = False
    ) -> np.ndarray:
        """Return conformal sets, as booleans (rows, classes). Each has the most probable class.

        Args:
            confidence_level: The sets hold the true class at least this often.
            per_class: Make that hold among the rows of each class, a rare one too. It takes larger
                sets.

        Examples:
            >>> X, y = fastsb.datasets.spirals(200)
            >>> model = fastsb.SBClassifier(steps=50).fit(X, y)
            >>> possible = model.classes_[model.predict_set(X)[0]]  # for the first row
        """
        return self._sets(self.predict_proba(X), confidence_level, per_class)

    @for_each_target(stacked)
    def explain(self, X: TableLike, label: object = None) -> pd.DataFrame:
        """Return each column's contribution to the log-odds of a class, as `SBRegressor.explain`.

        Args:
            label: The class. By default it is the second of two, or else each row's prediction.

        Examples:
            >>> X, y = fastsb.datasets.spirals(200)
            >>> fastsb.SBClassifier(steps=50).fit(X, y).explain(X[:5]).shape
            (5, 3)
        """
        check_is_fitted(self)
        labels = self.classes_.tolist()
        if label is not None and label not in labels:
            raise ValueError(f"label must be one of the classes {labels}, got {label!r}")
        default = 1 if len(labels) == 2 else None
        return self._explained(X, special.logit, default if label is None else labels.index(label))

    @for_each_target(stacked)
    def predict_uncertainty(self, X: TableLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the entropy of the probabilities, in nats, as two parts (rows,) that add up to it.

        The first comes from the networks' disagreement, and the second from the noise that each
        network expects.
        """
        _, model, noise = self._run(X)
        return model, noise

    @for_each_target(stacked)
    def predict_frame(
        self, X: TableLike, *, set_level: float | None = None, per_class: bool = False
    ) -> pd.DataFrame:
        """Return a DataFrame with a row for each of X: the "prediction", and "probability_CLASS"
        for each class. With a `set_level`, "in_set_CLASS" has what `predict_set` gives.
        """
        probabilities = self.predict_proba(X)
        columns = {"probability": probabilities}
        if set_level is not None:
            columns["in_set"] = self._sets(probabilities, set_level, per_class)
        frames = [
            pd.DataFrame(values, columns=[f"{kind}_{as_text(label)}" for label in self.classes_])
            for kind, values in columns.items()
        ]
        frame = pd.concat(frames, axis=1)
        frame.insert(0, "prediction", self.classes_[probabilities.argmax(1)])
        return frame
