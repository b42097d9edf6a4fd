"""From a table's folds to a calibrated predictor of numbers."""

import numpy as np
import torch
from torch import Tensor

from fastsb._metrics import coverage, score_regression
from fastsb.estimators import _ablation, _presets
from fastsb.estimators._calibration import (
    conformal_level,
    fit_noise,
    grid_step,
    reach,
    target_moments,
    weighted_quantile,
)
from fastsb.estimators._cross_fitting import Candidate, CrossFitter, Plan
from fastsb.estimators._folds import Rows
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import RegressionPredictor, pool_means, pool_scales
from fastsb.estimators._search import Task, search
from fastsb.estimators._target_range import TargetRange

_NOISE_EPOCHS, _NOISE_SHARE = 12, 0.2  # the share is of the time that is left
_LEAST_RATIO = 3.0  # of the largest target to the least, for its logarithm to differ from it
_LEAST_INFLATION, _CORRECTIONS = 0.1, (0.7, 16.0)


def _standardised(y: np.ndarray, centre: float, scale: float) -> np.ndarray:
    """As the networks see it, so that the target's unit stays out of the calibration's bits."""
    return ((y - centre) / scale).astype(np.float32).astype(np.float64)


def _task(fitter: CrossFitter, centre: float, scale: float) -> Task:
    folds, scored = fitter.folds, fitter.out_of_fold
    z, logs = _standardised(folds.y, centre, scale), None
    truth = torch.from_numpy(z[: len(scored.y)])
    if 0 < folds.y.min() < folds.y.max() / _LEAST_RATIO and np.median(folds.y) < centre:
        log_centre, log_scale = target_moments(np.log(folds.y / scale), folds.weights)
        logs = _standardised(np.log(folds.y / scale), log_centre, log_scale)
        # Weighted by the root of y, a log-normal's mean logarithm is the logarithm of its mean.
        roots = np.sqrt(folds.y / centre)
        log_weights = folds.weights * roots / roots.mean()

    def train(plan: Plan) -> Candidate:
        if logs is None or not plan.hyperparameters.log_target:
            return fitter.train(plan.without_logarithm(), "gaussian", z, folds.weights)
        ensemble, draws = fitter.train(plan, "gaussian", logs, log_weights)
        highest = float(logs.max()) + 1
        # The exponential of a mean logarithm falls short of the mean.
        growth = (log_scale * draws[:, 0, :, 0].double().clamp(max=highest)).exp().mean(0).numpy()
        gain = (scored.weights @ (scored.y / scale)) / (scored.weights @ growth)
        ensemble.link = draws.new_tensor([gain, log_scale, -centre / scale, highest])
        return Candidate(ensemble, ensemble.linked(draws))

    return Task(train, error=lambda draws: draws[:, 0] - truth[:, None])


def _scores(
    predictive: PredictiveDistribution, y: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    shape = {f"coverage_{p}": coverage(predictive, y, p / 100, weights) for p in (50, 99)}
    return score_regression(predictive._allowing(y), y, weights) | shape


def _add_blanks(predictor: RegressionPredictor, fitter: CrossFitter) -> None:
    """A blank's variance is the least with which the intervals cover as many rows as before."""
    folds = fitter.out_of_fold.first(_ablation.count_rows(fitter))
    weights, shape = folds.weights, predictor.calibration.shape
    networks = predictor.held_out_networks(folds.pairs)

    def predict(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        mean, model, noise = (out.numpy() for out in predictor(x, networks))
        return (folds.y - mean) / predictor.scale, np.hypot(model, noise) / predictor.scale

    usual, usual_std = predict(x := fitter.first_rows[: len(weights)])
    level = np.average(reach(usual, shape) <= usual_std, weights=weights)

    def measure(blanked: Tensor) -> _ablation.Finding:
        errors, std = predict(blanked)
        shift = np.average(errors - usual, weights=weights)
        lacking = weighted_quantile(reach(errors - shift, shape) ** 2 - std**2, weights, level)
        rise = np.average((errors - shift) ** 2 - usual**2, weights=weights)
        return _ablation.Finding(rise, shift, max(lacking, 0), torch.from_numpy(errors - usual))

    predictor.blanks, predictor.importances = _ablation.ablate(fitter, x, measure)

    def correction(count: int) -> float:
        """Of the summed variances, which only approximate what several blanks do together."""
        errors, std = predict(blanked := blanks.with_random_blanks(x, count))
        added = blanks(blanked)[2].numpy() + 1e-12
        factors = 1 + (reach(errors, shape) ** 2 - std**2) / added
        return float(np.clip(weighted_quantile(factors, weights, level), *_CORRECTIONS))

    if (most := int((blanks := predictor.blanks).watched.sum())) > 1:
        counts = np.unique(np.geomspace(2, most, 5).round().astype(int)).tolist()
        factors = np.interp(
            range(len(blanks.by_count)), [1, *counts], [1, *map(correction, counts)]
        )
        blanks.by_count = torch.from_numpy(factors)


def train(
    fitter: CrossFitter, possible: TargetRange
) -> tuple[RegressionPredictor, dict[str, float]]:
    """The predictor and its held-out scores."""
    scored = fitter.out_of_fold
    y, weights = scored.y, scored.weights
    centre, scale = map(float, target_moments(fitter.folds.y, fitter.folds.weights))
    found, shares = search(fitter, _task(fitter, centre, scale))
    pair, spread = pool_means([candidate.draws for candidate in found], shares)
    pair = pair.clamp(*((end - centre) / scale for end in possible[:2]))
    residuals = _standardised(y, centre, scale) - pair.numpy()

    sizes = np.abs(residuals.mean(0))
    sizes = sizes / max(np.median(sizes), 0.01 * sizes.mean(), 1e-30) * 0.75
    steps, depth = fitter.short_run(_NOISE_EPOCHS), fitter.noise_depth
    plan = Plan("noise", _presets.NOISE, steps, depth, seconds=_NOISE_SHARE)
    scales = fitter.train(plan, "residual_scale", sizes, weights)
    g, step = pool_scales(scales.draws), grid_step(y) / scale
    of_pair, noise = fit_noise(residuals, spread, g, weights, step, groups=scored.groups)

    parts = fitter.encoder, [candidate.ensemble for candidate in found], shares, of_pair
    varying = scales.ensemble if noise.slope else None
    predictor = RegressionPredictor(*parts, scales=varying, units=(centre, scale))
    predictor.target_range = possible
    _add_blanks(predictor, fitter)
    predictor.calibration = noise

    model_std, noise_std = (scale * std.numpy() for std in of_pair.stds(spread, g))
    mean = centre + scale * pair.mean(0).numpy()
    held_out = PredictiveDistribution(mean, model_std, noise_std, of_pair.shape, possible)
    return predictor, _scores(held_out, y, weights)


def distribution(
    predictor: RegressionPredictor, outputs: list[np.ndarray]
) -> PredictiveDistribution:
    mean, model, noise = outputs
    return PredictiveDistribution(
        mean, model, noise, predictor.calibration.shape, predictor.target_range
    )


def calibrate(predictor: RegressionPredictor, rows: Rows) -> dict[str, float]:
    """Scales the intervals to rows that no member has seen, and returns the scores on those."""
    mean, model, noise = predictor.run([*rows.x.T], len(rows.y))
    needed = reach(rows.y - mean, predictor.calibration.shape) / np.hypot(model, noise)
    level = conformal_level(rows.weights, rows.groups)
    factor = max(float(weighted_quantile(needed, rows.weights, level)), _LEAST_INFLATION)
    predictor.inflation *= factor
    return _scores(
        distribution(predictor, [mean, factor * model, factor * noise]), rows.y, rows.weights
    )
