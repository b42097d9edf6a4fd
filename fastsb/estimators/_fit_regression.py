"""Fits a regression: the mean first, then the size and the shape of its held-out errors."""

import numpy as np
import torch

from fastsb._metrics import coverage, moments, score_regression
from fastsb.estimators._calibration import fit_noise, grid_step
from fastsb.estimators._losses import ResidualScaleLoss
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
    folds, out_of_fold = fitter.folds, fitter.out_of_fold
    centre, scale = map(float, target_moments(folds.y, folds.weights))
    # As the networks see it, so that the target's unit does not reach the calibration's last bits.
    z = ((folds.y - centre) / scale).astype(np.float32).astype(np.float64)
    truth = torch.from_numpy(z[: len(out_of_fold.y)])
    found, shares = search(
        fitter, GaussianLikelihood, z, error=lambda draws: draws[:, 0] - truth[:, None]
    )
    pair, spread = pool_means([candidate.draws for candidate in found], shares)
    residuals = (truth - pair).numpy()

    sizes = np.abs(residuals.mean(0))
    sizes = out_of_fold.packed(sizes / max(np.median(sizes), 0.01 * sizes.mean(), 1e-30) * 0.75)
    steps = fitter.short_run(_NOISE_EPOCHS)
    scales = fitter.train(
        "noise", NOISE_PRESET, likelihood=ResidualScaleLoss(), y=sizes, steps=steps
    )
    g = pool_scales(scales.draws)
    of_pair, noise = fit_noise(
        residuals, spread, g, out_of_fold.weights, grid_step(out_of_fold.y) / scale
    )

    model_std, noise_std = (scale * std.numpy() for std in of_pair.stds(spread, g))
    mean = centre + scale * pair.mean(0).numpy()
    held_out = PredictiveDistribution(mean, model_std, noise_std, of_pair.shape)
    scores = score_regression(held_out, out_of_fold.y, out_of_fold.weights)
    for percent in (50, 99):
        scores[f"coverage_{percent}"] = coverage(
            held_out, out_of_fold.y, percent / 100, out_of_fold.weights
        )
    ensembles, varying = [c.ensemble for c in found], scales.ensemble if noise.slope else None
    return RegressionPredictor(
        fitter.encoder,
        ensembles,
        shares,
        scales=varying,
        calibration=noise,
        centre=centre,
        scale=scale,
    ), scores
