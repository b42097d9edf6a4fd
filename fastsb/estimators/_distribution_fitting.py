"""Fits the forms that a target's distribution may take besides a skewed t, and chooses one."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastsb._metrics import row_crps
from fastsb.estimators import _presets
from fastsb.estimators._bins import NEVER, Bins, bin_levels
from fastsb.estimators._cross_fitting import Candidate, Plan
from fastsb.estimators._predictor import (
    RegressionPredictor,
    pool_probabilities,
)
from fastsb.estimators._regression import JUDGED_LEVELS, HeldOut, RegressionRuns, lead
from fastsb.estimators._search import Mix
from fastsb.estimators._shapes import Histogram, fit_histogram, fit_remote_values

_FEWEST_FOR_BINS, _FEWEST_FOR_A_HISTOGRAM, _JUDGED_ROWS, _FEWEST_REMOTE_TO_PREDICT = (
    100,
    150,
    3000,
    5,
)
_LEAST_NOISE_FOR_BINS = 0.15  # With a smaller usual error, bins of the target are too coarse.
_BLENDS, _SMOOTHINGS = (0.0, 0.25, 0.5, 0.75, 1.0), (0.0, 1.0, 2.0)
_MUCH_MASS, _MUCH_OF_A_COUNT, _LIKELY_MASS = 0.03, 0.15, 0.3
_TIME_SHARE = 0.2  # A run may take this share of the time that is left.


def _calibrated_classes(
    candidate: Candidate, labels: np.ndarray, weights: np.ndarray, smoothings: list[np.ndarray]
) -> Tensor:
    """Fit a temperature, a smoothing over the classes and their totals to the held-out rows.

    All three are linear in the logits, so they go into the networks' last layer. Return the rows'
    probabilities.
    """
    logits, rows = candidate.draws[:, 0].numpy(), np.arange(len(labels))
    priors = np.bincount(labels, weights, logits.shape[2]) + 0.1
    log_priors, centre = np.log(priors / priors.sum()), logits.mean((0, 1))
    few = slice(_JUDGED_ROWS * 24 // logits.shape[2])

    def probabilities(matrix: np.ndarray, bias: np.ndarray, rows: slice) -> np.ndarray:
        mapped_logits = torch.from_numpy(
            ((logits[:, rows] - centre) @ matrix.T + bias).astype(np.float32)
        )
        return pool_probabilities(mapped_logits[:, None]).numpy() + 1e-30

    def with_totals(matrix: np.ndarray, rounds: int, rows: slice) -> np.ndarray:
        bias = log_priors
        for _ in range(rounds):
            totals = np.average(probabilities(matrix, bias, rows), 0, weights[rows])
            bias = bias + log_priors - np.log(totals)
        return bias

    def cost(matrix: np.ndarray) -> float:
        true_probability = probabilities(matrix, with_totals(matrix, 3, few), few)[
            rows[few], labels[few]
        ]
        return float(-weights[few] @ np.log(true_probability))

    matrix = min((0.8 * smoothing for smoothing in smoothings), key=cost)
    matrix = min((factor * matrix for factor in (0.1, 0.4, 0.7, 1.0, 1.25, 1.6, 2.5)), key=cost)
    bias = with_totals(matrix, 12, slice(None))
    candidate.ensemble.map_outputs(
        torch.from_numpy(matrix), torch.from_numpy(bias - matrix @ centre)
    )
    return torch.from_numpy(probabilities(matrix, bias, slice(None)))


def _plan_for_classes(runs: RegressionRuns, mix: Mix, name: str) -> Plan:
    """Return the plan for networks that predict classes of the target.

    It takes the input encoding of the best run for the mean.
    """
    fitter, best = runs.fitter, mix.best.plan
    hyperparameters = replace(best.hyperparameters, log_target=False, linear=False)
    return Plan(
        name, hyperparameters, min(best.steps, fitter.trial_steps), 1, 0.75, seconds=_TIME_SHARE
    )


def _largest_mass(predictor: RegressionPredictor, runs: RegressionRuns) -> float:
    y, weights, atoms = runs.scored.y, runs.scored.weights, predictor.target_model.atoms
    return max((float(np.average(y == atom, weights=weights)) for atom in atoms), default=0.0)


def add_bins(
    predictor: RegressionPredictor, runs: RegressionRuns, mix: Mix, held_out: HeldOut
) -> HeldOut:
    """Train networks to predict the bin of the target, unless the mean's are far more precise."""
    body, scored, learned = runs.body, runs.scored, predictor.target_model
    z, mean = runs.targets[: len(scored.y), 0], predictor.body(held_out.members.mean(0)).mean
    usual_error = np.average(np.abs(z - mean.numpy()), weights=scored.weights)
    is_precise = usual_error < _LEAST_NOISE_FOR_BINS * np.average(np.abs(z), weights=scored.weights)
    is_needless = (is_precise or not runs.fitter.options.seconds_left) and not learned.atoms
    if len(z) < _FEWEST_FOR_BINS or is_needless or not np.ptp(body.y):
        return held_out
    atoms, whole = np.array(learned.atoms), predictor.target_range.whole
    marginal = fit_histogram(
        body.y[~runs.is_remote], body.weights[~runs.is_remote], atoms, whole=whole
    )
    levels = bin_levels(marginal, atoms, len(body.y))
    if (count := len(levels) - 1) < 2:
        return held_out
    middles = (marginal.cdf(np.nextafter(body.y, -np.inf)) + marginal.cdf(body.y)) / 2
    labels, plan = np.searchsorted(levels[1:-1], middles), _plan_for_classes(runs, mix, "bins")
    run = runs.fitter.train(plan, "categorical", labels, body.weights, runs.gates(plan), count)
    gaps = np.subtract.outer(np.arange(count), np.arange(count))
    is_atom = np.isin(np.arange(count), labels[np.isin(body.y, atoms)]) & (not whole)
    gaps = np.where(is_atom | is_atom[:, None], 100 * gaps, gaps)  # An atom has no neighbours.
    kernels = [np.exp(-np.square(gaps / max(width, 0.01)) / 2) for width in _SMOOTHINGS]
    smoothings = [kernel / kernel.sum(1, keepdims=True) for kernel in kernels]
    probabilities = _calibrated_classes(run, labels[: len(z)], scored.weights, smoothings)
    bins = Bins(marginal, levels, (runs.centre, runs.scale), signal=float(mean.var()) + 1e-6)
    change = (bins.mean(probabilities) - mean).numpy()
    errors = [np.square(mean.numpy() + share * change - z) for share in _BLENDS]
    best = int(np.argmin([scored.weights @ run_errors for run_errors in errors]))
    # A blend costs each prediction a further ensemble. With a large point mass, that is run anyway.
    is_worth = lead(errors[best], errors[0], scored.weights) > 1
    blend = _BLENDS[best if is_worth or _largest_mass(predictor, runs) > _MUCH_OF_A_COUNT else 0]
    point_masses = np.unique(labels[np.isin(body.y, atoms)]).tolist()
    predictor.bin_logits = run.ensemble
    predictor.target_model = replace(
        learned, bins=replace(bins, blend=blend, point_masses=point_masses)
    )
    return held_out._replace(probabilities=probabilities)


def _error_histogram(errors: np.ndarray, weights: np.ndarray) -> tuple[Histogram, float]:
    """Return the errors' shape with mean 0 and variance 1, and their standard deviation."""
    histogram = fit_histogram(errors, weights)
    (means, squares), masses = histogram.moments(), histogram.masses
    mean = masses @ means
    # A slight tilt of the probabilities makes the mean zero, and leaves the peaks where they are.
    masses = masses * np.maximum(1 - mean * (means - mean) / (masses @ (means - mean) ** 2), 0.2)
    masses /= masses.sum()
    mean = float(masses @ means)
    std = math.sqrt(masses @ squares - mean**2)
    return histogram._replace(levels=masses.cumsum()[:-1]).standardised(mean, std), std


def choose_form(predictor: RegressionPredictor, runs: RegressionRuns, held_out: HeldOut) -> None:
    """Choose among the t, a histogram of the errors and the bins, by the held-out rows' CRPS."""
    few, learned, noise = slice(_JUDGED_ROWS), predictor.target_model, predictor.calibration
    y, weights = runs.scored.y, runs.scored.weights

    def scores() -> np.ndarray:
        return row_crps(held_out.distribution(predictor, few), y[few], JUDGED_LEVELS)

    predictor.use_bins(NEVER)
    best, outputs = scores(), held_out.outputs(predictor)
    errors = ((y - outputs.location.numpy()) / outputs.scale.numpy())[~runs.is_remote[: len(y)]]
    if len(np.unique(errors)) >= _FEWEST_FOR_A_HISTOGRAM:
        with_t = predictor.target_model
        histogram, std = _error_histogram(errors, weights[~runs.is_remote[: len(y)]])
        predictor.target_model = replace(with_t, histogram=histogram)
        predictor.calibration = replace(noise.scaled(std), floor=noise.floor * std)
        # The histogram has seen these rows, and so it must win clearly.
        if (
            lead(candidate_scores := scores(), best, weights[few]) > 2
            and candidate_scores @ weights[few] < 0.997 * best @ weights[few]
        ):
            best = candidate_scores
        else:
            predictor.target_model, predictor.calibration = with_t, noise
    if (bins := learned.bins) is None:
        return
    # The CRPS hardly notices a point mass, which only the bins can have, so they need no lead.
    enough = _MUCH_OF_A_COUNT if predictor.target_range.whole else _MUCH_MASS
    has_atoms = _largest_mass(predictor, runs) > enough
    options = {}
    for least_mass in (0.0, _LIKELY_MASS) if bins.point_masses else (0.0,):
        predictor.use_bins(least_mass)
        options[least_mass] = scores()
    least_mass = min(options, key=lambda option: options[option] @ weights[few])
    wins = lead(options[least_mass], best, weights[few]) > (-3 if has_atoms else 1)
    predictor.use_bins(least_mass if wins else NEVER)
    if not (wins or bins.moves_mean):
        predictor.bin_logits, predictor.target_model = (
            None,
            replace(predictor.target_model, bins=None),
        )


def add_remote_values(
    predictor: RegressionPredictor, runs: RegressionRuns, held_out: HeldOut
) -> HeldOut:
    """Give the remote targets their share of the distribution, by row if they are enough."""
    folds, is_remote, count = runs.fitter.folds, runs.is_remote, len(runs.scored.y)
    if not is_remote.any():
        return held_out
    remote = fit_remote_values(folds.y[is_remote], folds.weights[is_remote], runs.centre)
    share = float(np.average(is_remote, weights=folds.weights))
    predictor.target_model = replace(predictor.target_model, remote=remote, remote_share=share)
    if is_remote[:count].sum() < _FEWEST_REMOTE_TO_PREDICT:
        return held_out._replace(remote_share=torch.full_like(held_out.variance, share))
    labels, weights = is_remote.astype(np.int64), runs.fitter.out_of_fold.weights
    trials: list[tuple[float, int, Candidate, Tensor]] = []
    for name in _presets.FOR_RARE_EVENTS:
        preset = _presets.PRESETS[name]
        hyperparameters = replace(preset.hyperparameters, log_target=False)
        plan = Plan(
            "remote",
            hyperparameters,
            runs.fitter.trial_steps,
            preset.depth,
            preset.width,
            _TIME_SHARE,
        )
        run = runs.fitter.train(
            plan, "categorical", labels, folds.weights * share ** (-labels / 2), outputs=2
        )
        shares = _calibrated_classes(run, labels[:count], weights, [np.eye(2)])
        trials.append(
            (
                -weights @ shares[range(count), labels[:count]].log().numpy(),
                len(trials),
                run,
                shares,
            )
        )
    *_, run, shares = min(trials)
    predictor.remote_logits = run.ensemble
    return held_out._replace(remote_share=shares[:, 1])
