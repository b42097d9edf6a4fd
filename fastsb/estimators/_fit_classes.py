"""Fits a classifier, and scales its temperature on held-out rows."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from fastsb._metrics import score_classes
from fastsb.estimators._folds import TO_ALL_MEMBERS
from fastsb.estimators._predictor import ClassPredictor, TemperatureScaling, pool_classes
from fastsb.estimators._search import CrossFitter, search
from fastsb.training import CategoricalLikelihood

_FITTED_CELLS = 200_000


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


def fit_classification(fitter: CrossFitter) -> tuple[ClassPredictor, dict[str, float]]:
    """The predictor and its held-out scores. The folds' y holds class numbers."""
    out_of_fold, classes = fitter.out_of_fold, fitter.outputs
    y, weights = torch.from_numpy(out_of_fold.y).long(), torch.from_numpy(out_of_fold.weights)
    truth = F.one_hot(y, classes).double()
    found, shares = search(
        fitter, CategoricalLikelihood, fitter.folds.y, error=lambda d: d.softmax(3).mean(1) - truth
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
