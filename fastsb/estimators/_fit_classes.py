"""Fits a classifier, and tempers its probabilities on held-out rows."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from fastsb._metrics import score_classes
from fastsb.estimators._folds import TO_ALL_MEMBERS
from fastsb.estimators._losses import ClassLoss
from fastsb.estimators._predictors import ClassPredictor, Tempering, pool_classes
from fastsb.estimators._search import Trainer, search

_TEMPERED_CELLS = 200_000


def _temper(
    draws: list[Tensor], shares: list[float], y: Tensor, weights: Tensor, doubt: float
) -> Tempering:
    """Maximises the log-likelihood of all the members, as one member's and a pair's foretell it."""

    def cost(log_sharpness: float) -> float:
        pair, _ = pool_classes(draws, shares, Tempering(math.exp(log_sharpness), doubt))
        truth = pair[:, torch.arange(len(y)), y]
        one, two = truth.log().mean(0) @ weights, truth.mean(0).log() @ weights
        # Half of the way only: the gain of the logarithm falls faster than that of a variance.
        return 2 * log_sharpness**2 - float(two + TO_ALL_MEMBERS / 2 * (two - one))

    best = minimize_scalar(cost, bounds=(-3, 2), method="bounded", options={"xatol": 0.01})
    return Tempering(math.exp(best.x), doubt)


def fit_classes(trainer: Trainer, classes: int) -> tuple[ClassPredictor, dict[str, float]]:
    """The predictor and its held-out scores. The folds' y holds class numbers."""
    judged = trainer.judged
    y, weights = torch.from_numpy(judged.y).long(), torch.from_numpy(judged.weights)
    truth = F.one_hot(y, classes).double()
    found, shares = search(
        trainer, ClassLoss, trainer.folds.y, classes, lambda d: d.softmax(3).mean(1) - truth
    )
    draws, few = [candidate.draws for candidate in found], slice(_TEMPERED_CELLS // classes)
    doubt = 1 / (len(trainer.folds.y) + 2)
    tempering = _temper([d[:, :, few] for d in draws], shares, y[few], weights[few], doubt)
    chunks = zip(*(d.split(few.stop, 2) for d in draws), strict=True)
    held_out = np.concatenate([pool_classes(c, shares, tempering)[0].mean(0) for c in chunks])
    predictor = ClassPredictor(trainer.encoder, [c.ensemble for c in found], shares, tempering)
    return predictor, score_classes(held_out, y.numpy(), judged.weights)
