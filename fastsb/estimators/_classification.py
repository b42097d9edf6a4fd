"""From a table's folds to a calibrated predictor of classes. The folds' y holds class numbers."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from fastsb._metrics import score_classes
from fastsb.estimators import _ablation
from fastsb.estimators._calibration import weighted_quantile
from fastsb.estimators._cross_fitting import Candidate, CrossFitter, Plan
from fastsb.estimators._folds import TO_ALL_MEMBERS, Folds, Rows
from fastsb.estimators._predictor import ClassPredictor, TemperatureScaling, pool_classes
from fastsb.estimators._search import Task, search

_FITTED_CELLS, _SCORE_LEVELS, _LEAST_KEPT = 200_000, 1000, 1e-3
_SEARCH = {"bounds": (-3, 2), "method": "bounded", "options": {"xatol": 0.01}}


def _fit_temperature(
    draws: list[Tensor], shares: list[float], folds: Folds, label_smoothing: float
) -> TemperatureScaling:
    """Maximises the log-likelihood of all the members, as one member's and a pair's foretell it."""
    few = slice(_FITTED_CELLS // draws[0].shape[-1])
    y, weights = torch.from_numpy(folds.y[few]).long(), torch.from_numpy(folds.weights[few])

    def cost(log_inverse_temperature: float) -> float:
        scaling = TemperatureScaling(math.exp(log_inverse_temperature), label_smoothing)
        each = (scaling(d[:, 0, few])[:, torch.arange(len(y)), y] for d in draws)
        truth = torch.stack([share * p for share, p in zip(shares, each, strict=True)]).sum(0)
        one, two = truth.log().mean(0) @ weights, truth.mean(0).log() @ weights
        # Half of the way only: the gain of the logarithm falls faster than that of a variance.
        return 2 * log_inverse_temperature**2 - float(two + TO_ALL_MEMBERS / 2 * (two - one))

    return TemperatureScaling(math.exp(minimize_scalar(cost, **_SEARCH).x), label_smoothing)


def _task(fitter: CrossFitter, label_smoothing: float) -> Task:
    folds, scored = fitter.folds, fitter.out_of_fold
    truth = F.one_hot(torch.from_numpy(scored.y).long(), fitter.outputs).double()

    def train(plan: Plan) -> Candidate:
        """Each run gets its own temperature, or else an overconfident one would look useless."""
        plan = plan.without_logarithm()
        ensemble, draws = fitter.train(plan, "categorical", folds.y, folds.weights)
        factor = _fit_temperature([draws], [1.0], scored, label_smoothing).inverse_temperature
        ensemble.scale_outputs(factor)
        return Candidate(ensemble, draws * factor)

    return Task(train, error=lambda draws: draws.softmax(3).mean(1) - truth)


def _add_blanks(predictor: ClassPredictor, fitter: CrossFitter) -> None:
    """A blank leaves the share of the probabilities that gives the least Brier score."""
    folds = fitter.out_of_fold.first(_ablation.count_rows(fitter))
    truth, weights = np.eye(fitter.outputs)[folds.y.astype(int)], folds.weights
    networks = predictor.held_out_networks(folds.pairs)

    def brier(probabilities: np.ndarray) -> float:
        return float(np.average(np.square(probabilities - truth).sum(1), weights=weights))

    def best_share(probabilities: np.ndarray) -> float:
        own, wanted = probabilities - predictor.priors, truth - predictor.priors
        return float(weights @ (own * wanted).sum(1) / (weights @ np.square(own).sum(1) + 1e-30))

    usual = predictor(x := fitter.first_rows[: len(weights)], networks)[0].numpy()

    def measure(blanked: Tensor) -> _ablation.Finding:
        found = predictor(blanked, networks, with_entropy=False)[0].numpy()
        kept = np.clip(best_share(found) / max(best_share(usual), _LEAST_KEPT), _LEAST_KEPT, 1)
        return _ablation.Finding(brier(found) - brier(usual), math.log(kept))

    predictor.blanks, predictor.importances = _ablation.ablate(fitter, x, measure)


def _scored(
    predictor: ClassPredictor, probabilities: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Also keeps what `predict_set` needs of these rows."""
    own = probabilities[np.arange(len(y)), y := y.astype(np.int64)]
    levels = np.arange(_SCORE_LEVELS) / _SCORE_LEVELS
    predictor.conformal_scores = weighted_quantile(own, weights, levels).tolist()
    return score_classes(probabilities, y, weights)


def train(fitter: CrossFitter) -> tuple[ClassPredictor, dict[str, float]]:
    """The predictor and its held-out scores."""
    folds, scored = fitter.folds, fitter.out_of_fold
    label_smoothing = 1 / (len(folds.y) + 2)
    found, shares = search(fitter, _task(fitter, label_smoothing))
    draws = [candidate.draws for candidate in found]
    scaling = _fit_temperature(draws, shares, scored, label_smoothing)
    chunks = zip(*(d.split(_FITTED_CELLS // fitter.outputs, 2) for d in draws), strict=True)
    held_out = np.concatenate([pool_classes(c, shares, scaling)[0] for c in chunks])
    predictor = ClassPredictor(fitter.encoder, [c.ensemble for c in found], shares, scaling)
    counts = np.bincount(folds.y.astype(int), folds.weights, fitter.outputs) + 0.5
    predictor.priors = (counts / counts.sum()).tolist()
    _add_blanks(predictor, fitter)
    return predictor, _scored(predictor, held_out, scored.y, scored.weights)


def calibrate(predictor: ClassPredictor, rows: Rows) -> dict[str, float]:
    """Fits the temperature to rows that no member has seen, and returns the scores on those."""
    few = rows.take(slice(None, None, math.ceil(len(rows.y) * 20 / _FITTED_CELLS)))

    def cost(log_inverse_temperature: float) -> float:
        predictor.inflation = math.exp(-log_inverse_temperature)
        probabilities = predictor.run([*few.x.T], len(few.y), with_entropy=False)[0]
        logs = np.log(probabilities[np.arange(len(few.y)), few.y.astype(int)])
        return float(2 * log_inverse_temperature**2 - few.weights @ logs / few.weights.mean())

    predictor.inflation = math.exp(-minimize_scalar(cost, **_SEARCH).x)
    probabilities = predictor.run([*rows.x.T], len(rows.y), with_entropy=False)[0]
    return _scored(predictor, probabilities, rows.y, rows.weights)
