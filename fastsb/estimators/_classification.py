"""The steps of a classifier's fit. The folds' y holds the numbers of the classes."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from fastsb._metrics import score_classes
from fastsb.estimators import _ablation
from fastsb.estimators._calibration import weighted_quantile
from fastsb.estimators._cross_fitting import Candidate, CrossFitter, Plan
from fastsb.estimators._folds import TO_ALL_MEMBERS, Folds, Rows, effective_rows
from fastsb.estimators._predictor import ClassPredictor, TemperatureScaling, pool_classes
from fastsb.estimators._search import Mix, Runs

_FITTED_CELLS, _SCORE_LEVELS, _LEAST_KEPT = 200_000, 1000, 1e-3
_SEARCH = {"bounds": (-3, 2), "method": "bounded", "options": {"xatol": 0.01}}


def _fit_temperature(
    draws: list[Tensor], shares: list[float], folds: Folds, label_smoothing: float
) -> TemperatureScaling:
    """Return the temperature that is best for all the members, extrapolated from the
    log-likelihoods of one member and of a pair.
    """
    few = slice(_FITTED_CELLS // draws[0].shape[-1])
    y, weights = torch.from_numpy(folds.y[few]).long(), torch.from_numpy(folds.weights[few])

    def cost(log_inverse_temperature: float) -> float:
        scaling = TemperatureScaling(math.exp(log_inverse_temperature), label_smoothing)
        true_class_probabilities = (
            scaling(d[:, 0, few])[:, torch.arange(len(y)), y] for d in draws
        )
        truth = torch.stack(
            [share * p for share, p in zip(shares, true_class_probabilities, strict=True)]
        ).sum(0)
        one, two = truth.log().mean(0) @ weights, truth.mean(0).log() @ weights
        # The extrapolation goes only half of the way, since a log-likelihood levels off sooner than
        # a variance does.
        return 2 * log_inverse_temperature**2 - float(two + TO_ALL_MEMBERS / 2 * (two - one))

    return TemperatureScaling(math.exp(minimize_scalar(cost, **_SEARCH).x), label_smoothing)


class ClassRuns(Runs):
    def __init__(self, fitter: CrossFitter) -> None:
        indicators = np.eye(fitter.outputs)[fitter.out_of_fold.y.astype(int)]
        super().__init__(fitter, indicators, fitter.out_of_fold.weights)
        self.label_smoothing = 1 / (len(fitter.folds.y) + 2)

    def train(self, plan: Plan) -> Candidate:
        """Train one run and fit its temperature.

        Without that, an overconfident run would look useless.
        """
        fitter, plan, folds = self.fitter, plan.without_logarithm(), self.fitter.folds
        ensemble, draws, _ = fitter.train(
            plan, "categorical", folds.y, folds.weights, self.gates(plan)
        )
        scaling = _fit_temperature([draws], [1.0], fitter.out_of_fold, self.label_smoothing)
        identity = torch.eye(fitter.outputs, dtype=torch.float32)
        ensemble.map_outputs(scaling.inverse_temperature * identity, 0 * identity[0])
        return Candidate(ensemble, draws * scaling.inverse_temperature, plan)

    def error(self, draws: Tensor) -> Tensor:
        return draws.softmax(3).mean(1) - torch.from_numpy(self.targets)


def add_blanks(predictor: ClassPredictor, fitter: CrossFitter) -> None:
    """Measure the effect of blanks.

    Each moves the probabilities towards the class shares, by the amount with the best Brier score.
    """
    folds = fitter.out_of_fold.first(_ablation.count_rows(fitter))
    truth, weights = np.eye(fitter.outputs)[folds.y.astype(int)], folds.weights
    route = fitter.held_out_route(len(weights))

    def brier(probabilities: np.ndarray) -> float:
        return float(np.average(np.square(probabilities - truth).sum(1), weights=weights))

    def best_share(probabilities: np.ndarray) -> float:
        deviations, wanted = probabilities - predictor.priors, truth - predictor.priors
        return float(
            weights
            @ (deviations * wanted).sum(1)
            / (weights @ np.square(deviations).sum(1) + 1e-30)
        )

    usual = predictor.point(x := fitter.first_rows[: len(weights)], route)[0].numpy()

    def measure(blanked: Tensor) -> _ablation.Finding:
        blanked_probabilities = predictor.point(blanked, route)[0].numpy()
        kept = np.clip(
            best_share(blanked_probabilities) / max(best_share(usual), _LEAST_KEPT), _LEAST_KEPT, 1
        )
        return _ablation.Finding(brier(blanked_probabilities) - brier(usual), math.log(kept))

    predictor.blanks, predictor.importances = _ablation.ablate(fitter, x, measure)


def held_out_scores(
    predictor: ClassPredictor, probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the scores of the held-out rows, and store the quantiles that `predict_set` needs."""
    true_probability = probabilities[np.arange(len(y)), y := y.astype(np.int64)]
    levels = np.arange(_SCORE_LEVELS) / _SCORE_LEVELS
    predictor.conformal_scores = weighted_quantile(true_probability, weights, levels).tolist()
    predictor.class_scores = []
    for rows in (y == label for label in range(probabilities.shape[1])):
        count = (
            min(round(effective_rows(weights[rows])), _SCORE_LEVELS) if weights[rows].any() else 0
        )
        levels = (np.arange(count) + 0.5) / max(count, 1)
        scores = (
            weighted_quantile(true_probability[rows], weights[rows], levels)
            if count
            else true_probability[:0]
        )
        predictor.class_scores.append(scores.tolist())
    return score_classes(probabilities, y, weights)


def new_predictor(runs: ClassRuns, mix: Mix) -> tuple[ClassPredictor, np.ndarray]:
    """Return the predictor with its temperature, and the held-out rows' probabilities."""
    fitter, draws, folds = runs.fitter, mix.draws, runs.fitter.folds
    scaling = _fit_temperature(draws, mix.shares, fitter.out_of_fold, runs.label_smoothing)
    chunks = zip(*(d.split(_FITTED_CELLS // fitter.outputs, 2) for d in draws), strict=True)
    held_out = np.concatenate([pool_classes(c, mix.shares, scaling)[0] for c in chunks])
    predictor = ClassPredictor(fitter.encoder, mix.ensembles, mix.shares, scaling)
    counts = np.bincount(folds.y.astype(int), folds.weights, fitter.outputs) + 0.5
    predictor.priors = (counts / counts.sum()).tolist()
    return predictor, held_out


def calibrate(predictor: ClassPredictor, rows: Rows) -> dict[str, float]:
    """Fit the temperature to rows that no member has seen, and return the scores on those."""
    few = rows.take(slice(None, None, math.ceil(len(rows.y) * 20 / _FITTED_CELLS)))

    def cost(log_inverse_temperature: float) -> float:
        predictor.inflation = math.exp(-log_inverse_temperature)
        probabilities = predictor.run(few.x, predictor.point)[0]
        logs = np.log(probabilities[np.arange(len(few.y)), few.y.astype(int)])
        return float(2 * log_inverse_temperature**2 - few.weights @ logs / few.weights.mean())

    predictor.inflation = math.exp(-minimize_scalar(cost, **_SEARCH).x)
    probabilities = predictor.run(rows.x, predictor.point)[0]
    return held_out_scores(predictor, probabilities, rows.y, rows.weights)
