"""Fits a regression: the mean first, then the size and the shape of its held-out errors."""

import numpy as np
import torch

from fastsb._metrics import coverage, moments, score_regression
from fastsb.estimators._calibration import fit_noise, grid_step
from fastsb.estimators._folds import ResidualScaleLoss
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import RegressionPredictor, pool_means, pool_scales
from fastsb.estimators._search import NOISE_PRESET, CrossFitter, search
from fastsb.training import GaussianLikelihood

_NOISE_EPOCHS = 12


def target_moments(y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    if y.min() == y.max():
        return float(y[0]), 1e-9 * (abs(float(y[0])) or 1.0)
    return moments(y, weights)


def fit_regression(fitter: CrossFitter) -> tuple[RegressionPredictor, dict[str, float]]:
    """The predictor and its held-out scores."""
    folds, y, weights = fitter.folds, fitter.out_of_fold.y, fitter.out_of_fold.weights
    centre, scale = map(float, target_moments(folds.y, folds.weights))
    # As the networks see it, so that the target's unit does not reach the calibration's last bits.
    z = ((folds.y - centre) / scale).astype(np.float32).astype(np.float64)
    truth = torch.from_numpy(z[: len(y)])
    found, shares = search(
        fitter, GaussianLikelihood, z, error=lambda draws: draws[:, 0] - truth[:, None]
    )
    pair, spread = pool_means([candidate.draws for candidate in found], shares)
    residuals = (truth - pair).numpy()

    sizes = np.abs(residuals.mean(0))
    sizes = fitter.out_of_fold.packed(
        sizes / max(np.median(sizes), 0.01 * sizes.mean(), 1e-30) * 0.75
    )
    steps = fitter.short_run(_NOISE_EPOCHS)
    scales = fitter.train("noise", NOISE_PRESET, ResidualScaleLoss(), y=sizes, steps=steps)
    g = pool_scales(scales.draws)
    of_pair, noise = fit_noise(residuals, spread, g, weights, grid_step(y) / scale)

    model_std, noise_std = (scale * std.numpy() for std in of_pair.stds(spread, g))
    mean = centre + scale * pair.mean(0).numpy()
    held_out = PredictiveDistribution(mean, model_std, noise_std, of_pair.shape)
    scores = score_regression(held_out, y, weights)
    scores |= {f"coverage_{p}": coverage(held_out, y, p / 100, weights) for p in (50, 99)}
    ensembles, varying = [c.ensemble for c in found], scales.ensemble if noise.slope else None
    parts = fitter.encoder, ensembles, shares, noise
    return RegressionPredictor(*parts, scales=varying, units=(centre, scale)), scores
