"""Trains ensembles from a few presets, and weighs them by their held-out error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from fastsb.estimators._cross_fitting import Candidate, CrossFitter, Plan
from fastsb.estimators._folds import TO_ALL_MEMBERS
from fastsb.estimators._presets import PRESETS
from fastsb.nn import standard_error

_SMALLEST_WEIGHT, _PRIOR_ROWS = 0.08, 20
_MUCH, _CLEAR = 0.25, 1.5  # of the mix; standard errors
_TRIALS_SHARE, _LONG_SHARE = 0.4, 0.45  # of the time that is left


class Task(NamedTuple):
    """`error` maps a candidate's draws to the errors (2, rows, outputs) whose squares are to be
    small."""

    train: Callable[[Plan], Candidate]
    error: Callable[[Tensor], Tensor]


def _error_products(errors: list[Tensor], weights: np.ndarray) -> np.ndarray:
    """G such that w'Gw estimates the squared error of all the members, mixed with weights w.

    Half the gap between a pair is distributed as the part of its mean's error that is the
    members' own, and that part falls as 1 / members. The rows measure that gain only to within a
    share of about 1 / sqrt(rows), so two such standard errors of it are not counted. Otherwise a
    run whose members are all far off would win whenever the estimate happened to flatter it.
    """
    root = torch.from_numpy(weights / weights.sum()).sqrt()[:, None]
    means = torch.stack([(e.mean(0) * root).flatten() for e in errors])
    gaps = torch.stack([((e[0] - e[1]) / 2 * root).flatten() for e in errors])
    credited = TO_ALL_MEMBERS * max(1 - 2 / math.sqrt(len(weights)), 0)
    return (means @ means.T - credited * gaps @ gaps.T).numpy()


def _mix(products: np.ndarray) -> np.ndarray:
    """The weights on the simplex that minimise w'Gw, without those too small to earn their cost."""
    values, vectors = np.linalg.eigh(products)
    values = np.maximum(values, 1e-6 * np.abs(values).max() + 1e-30)
    root = (vectors * np.sqrt(values / values.max())).T
    # The minimum of |Rw|² + (Σw - 1)² over w ≥ 0 is a multiple of the one on the simplex.
    weights = nnls(np.vstack([root, np.ones(len(root))]), np.r_[np.zeros(len(root)), 1])[0]
    weights[weights < _SMALLEST_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()


def _trials(fitter: CrossFitter) -> list[Plan]:
    plans = []
    for i, (name, preset) in enumerate(PRESETS.items()):
        steps = fitter.short_run(preset.epochs) if preset.epochs else fitter.trial_steps
        seconds = _TRIALS_SHARE / (len(PRESETS) - i * _TRIALS_SHARE)
        plans.append(Plan(name, preset.hyperparameters, steps, preset.depth, preset.width, seconds))
    return plans


def _is_clearly_better(errors: Tensor, others: Tensor, weights: np.ndarray) -> bool:
    gains = (others.mean(0).square() - errors.mean(0).square()).sum(1) * torch.from_numpy(weights)
    return len(gains) > 1 and bool(gains.mean() > _CLEAR * standard_error(gains))


def search(fitter: CrossFitter, task: Task) -> tuple[list[Candidate], list[float]]:
    """Tries each preset briefly, trains the best at length, and mixes all of those runs.

    The long run finds the depth. A deeper trial that is of use is trained again at that depth, and
    stays only if it has much of the mix and is clearly the better.
    """
    weights, options = fitter.out_of_fold.weights, fitter.options

    def products(found: list[Candidate]) -> np.ndarray:
        matrix = _error_products([task.error(candidate.draws) for candidate in found], weights)
        # A few rows cannot tell close runs apart, and an even mix of those is the safer guess.
        return matrix + _PRIOR_ROWS / len(weights) * matrix.diagonal().min() * np.eye(len(found))

    plans, found = _trials(fitter), list[Candidate]()
    reserve = (1 - _TRIALS_SHARE) * options.seconds_left
    reserve = reserve or math.inf  # No further trial fits in a time that has run out already.
    while len(found) < len(plans) and (len(found) < 2 or options.seconds_left >= reserve):
        found.append(task.train(plans[len(found)]))
    ranked = (plans[i] for i in products(found).diagonal().argsort())
    best = next(plan for plan in ranked if not plan.hyperparameters.linear)
    # A preset that stops early does so because the signal is weak, and more steps would not help.
    steps = min(fitter.steps, 4 * fitter.trial_steps) if PRESETS[best.name].epochs else fitter.steps
    name, seconds = f"{best.name}, at length", _LONG_SHARE
    found.append(task.train(Plan(name, best.hyperparameters, steps, depth=None, seconds=seconds)))
    shares = _mix(products(found))
    used = np.flatnonzero(shares[:-1])
    for i in used:
        if found[i].depth > found[-1].depth and options.seconds_left:
            again = task.train(plans[i]._replace(depth=found[-1].depth))
            errors = task.error(found[i].draws), task.error(again.draws)
            if shares[i] < _MUCH or not _is_clearly_better(*errors, weights):
                found[i] = again
    kept = [*(found[i] for i in used), found[-1]]
    # Where the long run went too far, six more members of middling length are what helps.
    if (
        (top := shares.argmax()) in used
        and not PRESETS[plans[top].name].epochs
        and options.seconds_left
    ):
        plan = plans[top]._replace(
            steps=1.7 * fitter.trial_steps, depth=found[top].depth, seconds=_LONG_SHARE
        )
        kept.append(task.train(plan))
    shares = _mix(products(kept))
    return [kept[i] for i in np.flatnonzero(shares)], shares[shares > 0].tolist()
