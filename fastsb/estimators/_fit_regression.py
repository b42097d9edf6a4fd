"""Fits a regression: the mean first, then the size and the shape of its held-out errors."""

import numpy as np
import torch

from fastsb._metrics import coverage, moments, score_regression
from fastsb.estimators._distribution import PredictiveDistribution
from fastsb.estimators._losses import MeanLoss, ScaleLoss
from fastsb.estimators._noise import fit_noise, grid_step
from fastsb.estimators._predictors import MeanPredictor, pool_means, pool_scales
from fastsb.estimators._search import NOISE_RECIPE, Trainer, search

_NOISE_EPOCHS = 12


def units(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    if y.min() == y.max():
        return float(y[0]), 1e-9 * (abs(float(y[0])) or 1.0)
    return moments(y, weights)


def fit_regression(trainer: Trainer) -> tuple[MeanPredictor, dict[str, float]]:
    """The predictor and its held-out scores."""
    folds, judged = trainer.folds, trainer.judged
    centre, scale = map(float, units(folds.y, folds.weights))
    z = (folds.y - centre) / scale
    truth = torch.from_numpy(z[: len(judged.y)])
    found, shares = search(trainer, MeanLoss, z, 1, lambda draws: draws[:, 0] - truth[:, None])
    pair, spread = pool_means([candidate.draws for candidate in found], shares)
    residuals = (truth - pair).numpy()

    sizes = np.abs(residuals.mean(0))
    sizes = judged.packed(sizes / max(np.median(sizes), 0.01 * sizes.mean(), 1e-30) * 0.75)
    steps = trainer.short_run(_NOISE_EPOCHS)
    scales = trainer.train("noise", NOISE_RECIPE, ScaleLoss(), sizes, 1, steps)
    g = pool_scales(scales.draws)
    of_pair, noise = fit_noise(residuals, spread, g, judged.weights, grid_step(judged.y) / scale)

    stds = (scale * std.numpy() for std in of_pair.stds(spread, g))
    held_out = PredictiveDistribution(
        centre + scale * pair.mean(0).numpy(), next(stds), next(stds), of_pair.shape
    )
    scores = score_regression(held_out, judged.y, judged.weights)
    for percent in (50, 99):
        scores[f"coverage_{percent}"] = coverage(held_out, judged.y, percent / 100, judged.weights)
    ensembles, varying = [c.ensemble for c in found], scales.ensemble if noise.slope else None
    return MeanPredictor(trainer.encoder, ensembles, shares, varying, noise, centre, scale), scores
