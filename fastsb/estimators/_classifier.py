"""The classifier."""

import math
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from torch import Tensor

from fastsb._container import Header, Tensors
from fastsb._metrics import score_classes
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._folds import TO_ALL_MEMBERS
from fastsb.estimators._predictor import ClassPredictor, TemperatureScaling, pool_classes
from fastsb.estimators._search import CrossFitter, search
from fastsb.tabular import as_text

_FITTED_CELLS = 200_000
_MOST_CLASSES = 200


def _fit_temperature(
    draws: list[Tensor], shares: list[float], y: Tensor, weights: Tensor, label_smoothing: float
) -> TemperatureScaling:
    """Maximises the log-likelihood of all the members, as one member's and a pair's foretell it."""

    def cost(log_inverse_temperature: float) -> float:
        pair, _ = pool_classes(
            draws, shares, TemperatureScaling(math.exp(log_inverse_temperature), label_smoothing)
        )
        truth = pair[:, torch.arange(len(y)), y]
        one, two = truth.log().mean(0) @ weights, truth.mean(0).log() @ weights
        # Half of the way only: the gain of the logarithm falls faster than that of a variance.
        return 2 * log_inverse_temperature**2 - float(two + TO_ALL_MEMBERS / 2 * (two - one))

    best = minimize_scalar(cost, bounds=(-3, 2), method="bounded", options={"xatol": 0.01})
    return TemperatureScaling(math.exp(best.x), label_smoothing)


class SBClassifier(ClassifierMixin, SBEstimator):
    """Predicts calibrated class probabilities, from networks that infer their own depth.

    Its parameters and attributes are those of `SBRegressor`, and:

    Attributes:
        classes_: The labels, sorted: numbers, booleans or text.
        held_out_: "accuracy", "log_likelihood", "brier" and "ece", on rows that the networks had
            not seen.
    """

    classes_: np.ndarray
    _stored_type = "SBClassifier"

    def _encode_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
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
        return codes.astype(np.float64), {"classes_": np.asarray(classes, y.dtype)}

    def _train(self, fitter: CrossFitter) -> tuple[ClassPredictor, dict[str, float]]:
        """The predictor and its held-out scores. The folds' y holds class numbers."""
        out_of_fold, classes = fitter.out_of_fold, fitter.outputs
        y, weights = torch.from_numpy(out_of_fold.y).long(), torch.from_numpy(out_of_fold.weights)
        truth = F.one_hot(y, classes).double()
        found, shares = search(
            fitter,
            "categorical",
            fitter.folds.y,
            error=lambda d: d.softmax(3).mean(1) - truth,
        )
        draws, few = [candidate.draws for candidate in found], slice(_FITTED_CELLS // classes)
        label_smoothing = 1 / (len(fitter.folds.y) + 2)
        scaling = _fit_temperature(
            [d[:, :, few] for d in draws], shares, y[few], weights[few], label_smoothing
        )
        chunks = zip(*(d.split(few.stop, 2) for d in draws), strict=True)
        held_out = np.concatenate([pool_classes(c, shares, scaling)[0].mean(0) for c in chunks])
        predictor = ClassPredictor(fitter.encoder, [c.ensemble for c in found], shares, scaling)
        return predictor, score_classes(held_out, y.numpy(), out_of_fold.weights)

    def _to_stored(self) -> tuple[Header, Tensors]:
        fields, tensors = super()._to_stored()
        dtype = "U" if self.classes_.dtype.kind == "U" else self.classes_.dtype.name
        return fields | {"classes": self.classes_.tolist(), "class_dtype": dtype}, tensors

    @classmethod
    def _from_stored(cls, fields: Header, tensors: Tensors) -> Self:
        estimator = super()._from_stored(fields, tensors)
        estimator.classes_ = np.array(fields["classes"], fields["class_dtype"])
        return estimator

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes), in the order of `classes_`."""
        return self._run(X)[0]

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_uncertainty(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The entropy of the probabilities, in nats, as two parts that add up to it: from the
        networks' disagreement, and from the noise that each network expects."""
        _, model, noise = self._run(X)
        return model, noise

    def predict_frame(self, X: Any) -> pd.DataFrame:
        """A row for each of X: the "prediction", and "probability_CLASS" for each class."""
        probabilities = self.predict_proba(X)
        names = [f"probability_{as_text(label)}" for label in self.classes_]
        frame = pd.DataFrame(probabilities, columns=names)
        frame.insert(0, "prediction", self.classes_[probabilities.argmax(1)])
        return frame
