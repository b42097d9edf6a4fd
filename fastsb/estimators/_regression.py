"""The steps of a regressor's fit. `SBRegressor._learn` takes them in order."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsb._metrics import LEVEL, coverage, row_crps, score_regression
from fastsb.estimators import _ablation, _presets
from fastsb.estimators._bins import NEVER
from fastsb.estimators._calibration import (
    NoiseModel,
    conformal_level,
    fit_noise,
    grid_step,
    reach,
    target_moments,
    weighted_quantile,
)
from fastsb.estimators._cross_fitting import Candidate, CrossFitter, Plan
from fastsb.estimators._folds import Rows, effective_rows
from fastsb.estimators._predictive import PredictiveDistribution
from fastsb.estimators._predictor import (
    RegressionOutputs,
    RegressionPredictor,
    pool_members,
    pool_scales,
    pool_variances,
)
from fastsb.estimators._search import Mix, Runs
from fastsb.estimators._target_model import TargetModel
from fastsb.estimators._target_range import TargetRange, atoms_of, observed_ends, remote_rows

_NOISE_EPOCHS, _NOISE_SHARE = 12, 0.2  # The share is a share of the time that is left.
# Below this ratio of the largest target to the least, a logarithm changes little.
_LEAST_RATIO = 3.0
_LEAST_INFLATION, _CORRECTIONS = 0.1, (0.7, 16.0)
_REMOTE_WEIGHT, JUDGED_LEVELS = 1e-9, 40
_RANGE_MARGIN = 0.05  # This is a share of the range of the held-out predictions.


def _standardised(y: np.ndarray, centre: float, scale: float) -> np.ndarray:
    """Return the standardised target.

    It is rounded as the networks see it, so that the target's unit changes no later result.
    """
    return ((y - centre) / scale).astype(np.float32).astype(np.float64)


class RegressionRuns(Runs):
    """Trains networks on the body of the targets, which is all but the remote ones.

    Attributes:
        is_remote: Which of the fitter's rows have a remote target.
        body: The fitter's folds, in which those rows have a usual target and next to no weight.
        scored: Likewise for the rows that are scored.
    """

    def __init__(self, fitter: CrossFitter) -> None:
        folds, self.is_remote = fitter.folds, remote_rows(fitter.folds.y)
        y = np.where(self.is_remote, np.quantile(folds.y, 0.5, method="lower"), folds.y)
        self.body = replace(
            folds, y=y, weights=np.where(self.is_remote, _REMOTE_WEIGHT, 1) * folds.weights
        )
        self.scored = self.body.first(len(fitter.out_of_fold.y))
        self.centre, self.scale = map(float, target_moments(y, self.body.weights))
        super().__init__(
            fitter, _standardised(y, self.centre, self.scale)[:, None], self.body.weights
        )

    def train(self, plan: Plan) -> Candidate:
        y, weights, centre, scale = self.body.y, self.body.weights, self.centre, self.scale
        is_skewed = 0 < y.min() < y.max() / _LEAST_RATIO and np.median(y) < centre
        if not (is_skewed and plan.hyperparameters.log_target):
            plan = plan.without_logarithm()
            return self.fitter.train(
                plan, "gaussian", self.targets[:, 0], weights, self.gates(plan)
            )
        log_centre, log_scale = target_moments(np.log(y / scale), weights)
        logs, roots = _standardised(np.log(y / scale), log_centre, log_scale), np.sqrt(y / centre)
        # Weighted by the root of y, a log-normal's mean logarithm is the logarithm of its mean.
        weights = weights * roots / roots.mean()
        ensemble, draws, _ = self.fitter.train(plan, "gaussian", logs, weights, self.gates(plan))
        highest, scored = float(logs.max()) + 1, self.scored
        # The exponential of a mean logarithm falls short of the mean.
        growth = (log_scale * draws[:, 0, :, 0].double().clamp(max=highest)).exp().mean(0).numpy()
        gain = (scored.weights @ (scored.y / scale)) / (scored.weights @ growth)
        ensemble.link = draws.new_tensor([gain, log_scale, -centre / scale, highest])
        return Candidate(ensemble, ensemble.linked(draws), plan)

    def error(self, draws: Tensor) -> Tensor:
        return draws[:, 0] - torch.from_numpy(self.targets[: draws.shape[2]])


class HeldOut(NamedTuple):
    """Out-of-fold predictions, in standard units.

    Each scored row is predicted by the pair of members that did not train on it.

    Attributes:
        members: (2, rows) predictions of the body's mean.
        variance: The variance between the networks.
    """

    members: Tensor
    variance: Tensor
    probabilities: Tensor | None = None
    remote_share: Tensor | None = None
    log_scale: Tensor | None = None

    def outputs(
        self, predictor: RegressionPredictor, rows: slice = slice(None)
    ) -> RegressionOutputs:
        zeros = torch.zeros_like(variance := self.variance[rows])
        log_scale = zeros if self.log_scale is None else self.log_scale[rows]
        share = zeros if self.remote_share is None else self.remote_share[rows]
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        stds = predictor.calibration.stds(variance, log_scale)
        body = predictor.body(self.members[:, rows].mean(0), probabilities)
        return predictor.outputs(body, *stds, share)

    def distribution(
        self, predictor: RegressionPredictor, rows: slice = slice(None)
    ) -> PredictiveDistribution:
        return predictor.distribution([out.numpy() for out in self.outputs(predictor, rows)])


def new_predictor(
    runs: RegressionRuns, mix: Mix, possible: TargetRange, *, learns_ends: bool
) -> tuple[RegressionPredictor, HeldOut]:
    """Return a predictor of the body's mean, whose noise is yet to be fitted."""
    members = pool_members(mix.draws, mix.shares)
    held_out = HeldOut(members, pool_variances(mix.draws, mix.shares, mean := members.mean(0)))
    unit = NoiseModel(1.0, 1.0, 0.0, 0.0, 0.0, 0.0, df=200.0, skew=1.0)
    predictor = RegressionPredictor(
        runs.fitter.encoder, mix.ensembles, mix.shares, unit, units=(runs.centre, runs.scale)
    )
    y, weights = runs.body.y[~runs.is_remote], runs.body.weights[~runs.is_remote]
    least, most = float(mean.min()), float(mean.max())
    predictor.target_range, predictor.target_model = (
        possible,
        TargetModel(
            ends=observed_ends(y, weights) if learns_ends else (-math.inf, math.inf),
            familiar=(least, most, _RANGE_MARGIN * max(most - least, 1.0)),
            atoms=(*atoms_of(y, weights).tolist(),),
        ),
    )
    return predictor, held_out


def correct_total(predictor: RegressionPredictor, runs: RegressionRuns, held_out: HeldOut) -> None:
    """Scale the predictions of an amount that reaches down towards zero, to add up to its total."""
    scored, zero = runs.scored, -runs.centre / runs.scale
    if not 0 <= scored.y.min() < runs.centre / 4:
        return
    mean = predictor.body(held_out.members.mean(0), held_out.probabilities).mean.numpy()
    actual, predicted = (scored.weights @ (z - zero) for z in (runs.targets[: len(mean), 0], mean))
    gain = float(np.clip(actual / max(predicted, 1e-30), 0.5, 2))
    predictor.target_model = replace(predictor.target_model, gain=gain, offset=zero * (1 - gain))


def add_noise(
    predictor: RegressionPredictor, runs: RegressionRuns, held_out: HeldOut
) -> tuple[HeldOut, float]:
    """Fit the size of a pair's errors and their skewed t.

    The number that is also returned is the factor by which all the members' errors are smaller.
    """
    fitter, scored = runs.fitter, runs.scored
    mean = predictor.body(held_out.members.mean(0), held_out.probabilities).mean
    members = (held_out.members - held_out.members.mean(0) + mean).numpy()
    residuals, is_body = runs.targets[: len(mean), 0] - members, ~runs.is_remote[: len(mean)]
    sizes = np.abs(residuals.mean(0))
    sizes = sizes / max(np.median(sizes), 0.01 * sizes.mean(), 1e-30) * 0.75
    steps, depth = fitter.short_run(_NOISE_EPOCHS), fitter.noise_depth
    plan = Plan("noise", _presets.NOISE, steps, depth, seconds=_NOISE_SHARE)
    scales = fitter.train(plan, "residual_scale", sizes, scored.weights)
    log_scale, step = pool_scales(scales.draws), grid_step(scored.y) / runs.scale
    groups = None if scored.groups is None else scored.groups[is_body]
    body = residuals[:, is_body], held_out.variance[is_body], log_scale[is_body]
    of_pair, of_all = fit_noise(*body, scored.weights[is_body], step, groups=groups)
    predictor.calibration, predictor.scales = of_pair, scales.ensemble if of_pair.slope else None
    return held_out._replace(log_scale=log_scale), of_all.noise_scale / of_pair.noise_scale


def lead(scores: np.ndarray, others: np.ndarray, weights: np.ndarray) -> float:
    """Return by how many standard errors these scores are the lower."""
    gains = weights * (others - scores) / (others.max() or 1)
    return float(gains.sum() / (np.linalg.norm(gains - gains.mean()) + 1e-30))


def held_out_scores(
    predictive: PredictiveDistribution, y: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    shape = {f"coverage_{p}": coverage(predictive, y, p / 100, weights) for p in (50, 99)}
    return score_regression(predictive._allowing(y), y, weights) | shape


def add_blanks(predictor: RegressionPredictor, runs: RegressionRuns) -> None:
    """Measure the effect of blanks.

    Each adds the least variance with which the intervals cover as many rows as before.
    """
    fitter = runs.fitter
    folds = runs.scored.first(_ablation.count_rows(fitter))
    weights, shape, route = folds.weights, predictor.shape, fitter.held_out_route(len(folds.y))

    def predict(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        outputs = predictor(x, route)
        errors = folds.y - outputs.location.numpy()
        return errors / predictor.scale, outputs.scale.numpy() / predictor.scale

    usual, usual_std = predict(x := fitter.first_rows[: len(weights)])
    level = np.average(reach(usual, shape) <= usual_std, weights=weights)

    def measure(blanked: Tensor) -> _ablation.Finding:
        errors, std = predict(blanked)
        shift = np.average(errors - usual, weights=weights)
        lacking = weighted_quantile(reach(errors - shift, shape) ** 2 - std**2, weights, level)
        rise = np.average((errors - shift) ** 2 - usual**2, weights=weights)
        return _ablation.Finding(
            rise, shift, max(float(lacking), 0), torch.from_numpy(errors - usual)
        )

    blanks, predictor.importances = _ablation.ablate(fitter, x, measure)
    predictor.blanks = blanks

    def correction(count: int) -> float:
        """Return the correction for rows with this many blanks, since summed variances only
        approximate their joint effect.
        """
        errors, std = predict(blanked := blanks.with_random_blanks(x, count))
        added = blanks(blanked)[2].numpy() + 1e-12
        factors = 1 + (reach(errors, shape) ** 2 - std**2) / added
        return float(np.clip(weighted_quantile(factors, weights, level), *_CORRECTIONS))

    if (most := int(blanks.watched.sum())) > 1:
        counts = np.unique(np.geomspace(2, most, 5).round().astype(int)).tolist()
        factors = np.interp(
            range(len(blanks.by_count)), [1, *counts], [1, *map(correction, counts)]
        )
        blanks.by_count = torch.from_numpy(factors)


def calibrate(predictor: RegressionPredictor, rows: Rows) -> dict[str, float]:
    """Scale the intervals to rows that no member has seen, and return the scores on those.

    Bins cannot be scaled. They stay if they still cover those rows and have the better score.
    """
    y, weights = rows.y, rows.weights
    location, scale = predictor.run(rows.x)[3:5]
    level = conformal_level(weights, rows.groups)
    factor = weighted_quantile(reach(y - location, predictor.shape) / scale, weights, level)
    predictor.inflation *= max(float(factor), _LEAST_INFLATION)
    if (bins := predictor.target_model.bins) is not None and bins.in_use:
        binned = predictor.distribution(predictor.run(rows.x))
        predictor.use_bins(NEVER)
        scaled = row_crps(predictor.distribution(predictor.run(rows.x)), y, JUDGED_LEVELS)
        error = math.sqrt(LEVEL * (1 - LEVEL) / effective_rows(weights))
        covers = coverage(binned, y, LEVEL, weights) > LEVEL - 2 * error
        if covers and lead(row_crps(binned, y, JUDGED_LEVELS), scaled, weights) > -2:
            predictor.use_bins(bins.least_mass)
    return held_out_scores(predictor.distribution(predictor.run(rows.x)), y, weights)
