"""Trains ensembles from a few presets, and weighs them by their held-out error."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from fastsb.estimators._column_gates import column_gates
from fastsb.estimators._cross_fitting import Candidate, CrossFitter, Plan
from fastsb.estimators._folds import TO_ALL_MEMBERS
from fastsb.estimators._network import MEMBERS, FittedEnsemble
from fastsb.estimators._presets import FOR_RESIDUALS, PRESETS
from fastsb.nn import standard_error

_SMALLEST_WEIGHT, _PRIOR_ROWS = 0.08, 20
# A second long run needs this share of the mix, and this many standard errors of gain.
_MIN_MIX_SHARE, _MIN_STANDARD_ERRORS = 0.25, 1.5
_MOST_DIRECTIONS, _LEAST_RARE_SHARE = 3, 0.02
# With more rows for each feature than this, overfitting to noise does little harm.
_FEWEST_TO_SELECT, _ROWS_PER_FEATURE = 20, 50
_TRIALS_SHARE, _LONG_SHARE = 0.4, 0.45  # These are shares of the time that is left.


class Runs:
    """Trains one task's networks on a fitter's rows.

    Attributes:
        targets: (rows, outputs) standardised numbers, or the indicators of the classes.
    """

    def __init__(self, fitter: CrossFitter, targets: np.ndarray, weights: np.ndarray) -> None:
        self.fitter, self.targets, self.weights = fitter, targets, weights
        self._gates: dict[str, np.ndarray] = {}

    def train(self, plan: Plan) -> Candidate:
        raise NotImplementedError

    def error(self, draws: Tensor) -> Tensor:
        """Map a candidate's draws to the errors (2, rows, outputs) whose squares are minimised."""
        raise NotImplementedError

    def gates(self, plan: Plan) -> np.ndarray | None:
        """Return each member's gates on the numeric features, if the plan has any."""
        if (method := plan.hyperparameters.selection) is None:
            return None
        if method not in self._gates:
            fitter, rows = self.fitter, len(self.targets)
            x, learns = (
                fitter.x[:rows, : fitter.encoder.layout.dense].numpy(),
                np.ones((rows, MEMBERS), bool),
            )
            np.put_along_axis(learns, fitter.folds.pairs[:rows].numpy(), False, 1)
            y = _main_directions(self.targets)
            self._gates[method] = column_gates(method, x, y, self.weights[:rows], learns)
        return self._gates[method]


class Mix(NamedTuple):
    """The runs that an estimator keeps, and their shares of its prediction."""

    candidates: list[Candidate]
    shares: list[float]

    @property
    def ensembles(self) -> list[FittedEnsemble]:
        return [candidate.ensemble for candidate in self.candidates]

    @property
    def draws(self) -> list[Tensor]:
        return [candidate.draws for candidate in self.candidates]

    @property
    def best(self) -> Candidate:
        return self.candidates[int(np.argmax(self.shares))]


def _main_directions(values: np.ndarray) -> np.ndarray:
    """Reduce the classes' columns, which add up to a constant, to their first few components."""
    if values.shape[1] <= 2:
        return values[:, -1:]
    axes = np.linalg.eigh(np.cov(values.T))[1]
    return values @ axes[:, -min(_MOST_DIRECTIONS, values.shape[1] - 1) :]


def learn_rare_levels(runs: Runs) -> None:
    """If many rows have rare levels, give the fitter their statistics from a first short run."""
    fitter = runs.fitter
    if any(rows.mean() > _LEAST_RARE_SHARE for rows in fitter.rare_levels().values()):
        plan = _trial(fitter, FOR_RESIDUALS, _TRIALS_SHARE / len(PRESETS))._replace(name="levels")
        errors = runs.error(runs.train(plan).draws).mean(0).numpy()
        fitter.add_level_statistics(_main_directions(-errors))


def _error_products(errors: list[Tensor], weights: np.ndarray) -> np.ndarray:
    """Return a matrix G such that w'Gw estimates the squared error of all the members, mixed with
    weights w.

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
    """Return the weights on the simplex that minimise w'Gw.

    Those too small to be worth their cost become zero.
    """
    values, vectors = np.linalg.eigh(products)
    values = np.maximum(values, 1e-6 * np.abs(values).max() + 1e-30)
    root = (vectors * np.sqrt(values / values.max())).T
    # The minimum of |Rw|² + (Σw - 1)² over w ≥ 0 is a multiple of the one on the simplex.
    weights = nnls(np.vstack([root, np.ones(len(root))]), np.r_[np.zeros(len(root)), 1])[0]
    weights[weights < _SMALLEST_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()


def _trial(fitter: CrossFitter, name: str, seconds: float) -> Plan:
    preset = PRESETS[name]
    steps = fitter.short_run(preset.epochs) if preset.epochs else fitter.trial_steps
    return Plan(name, preset.hyperparameters, steps, preset.depth, preset.width, seconds)


def _trials(fitter: CrossFitter) -> list[Plan]:
    features = fitter.encoder.layout.dense
    is_wide = features >= _FEWEST_TO_SELECT and len(fitter.x) < _ROWS_PER_FEATURE * features
    names = [n for n, preset in PRESETS.items() if is_wide or not preset.hyperparameters.selection]
    return [
        _trial(fitter, name, _TRIALS_SHARE / (len(names) - i * _TRIALS_SHARE))
        for i, name in enumerate(names)
    ]


def _is_clearly_better(errors: Tensor, others: Tensor, weights: np.ndarray) -> bool:
    gains = (others.mean(0).square() - errors.mean(0).square()).sum(1) * torch.from_numpy(weights)
    return len(gains) > 1 and bool(gains.mean() > _MIN_STANDARD_ERRORS * standard_error(gains))


def search(runs: Runs) -> Mix:
    """Try each preset briefly, train the best at length, and mix all of those runs.

    The long run finds the depth. A deeper trial that is of use is trained again at that depth, and
    stays only if it has much of the mix and is clearly the better.
    """
    fitter, options = runs.fitter, runs.fitter.options
    weights = runs.weights[: len(fitter.out_of_fold.y)]

    def products(candidates: list[Candidate]) -> np.ndarray:
        matrix = _error_products([runs.error(candidate.draws) for candidate in candidates], weights)
        # A few rows cannot tell close runs apart, and an even mix of those is the safer guess.
        return matrix + _PRIOR_ROWS / len(weights) * matrix.diagonal().min() * np.eye(
            len(candidates)
        )

    plans, trials = _trials(fitter), list[Candidate]()
    reserve = (1 - _TRIALS_SHARE) * options.seconds_left
    reserve = reserve or math.inf  # No further trial fits in a time that has run out already.
    while len(trials) < len(plans) and (len(trials) < 2 or options.seconds_left >= reserve):
        trials.append(runs.train(plans[len(trials)]))
    ranked = (plans[i] for i in products(trials).diagonal().argsort())
    best = next(plan for plan in ranked if not plan.hyperparameters.linear)
    # A preset that stops early does so because the signal is weak, and more steps would not help.
    steps = min(fitter.steps, 4 * fitter.trial_steps) if PRESETS[best.name].epochs else fitter.steps
    name, seconds = f"{best.name}, at length", _LONG_SHARE
    trials.append(runs.train(Plan(name, best.hyperparameters, steps, depth=None, seconds=seconds)))
    shares = _mix(products(trials))
    used = np.flatnonzero(shares[:-1])
    for i in used:
        if trials[i].depth > trials[-1].depth and options.seconds_left:
            again = runs.train(plans[i]._replace(depth=trials[-1].depth))
            errors = runs.error(trials[i].draws), runs.error(again.draws)
            if shares[i] < _MIN_MIX_SHARE or not _is_clearly_better(*errors, weights):
                trials[i] = again
    kept = [*(trials[i] for i in used), trials[-1]]
    # If the long run has overfitted, six more members of medium length help most.
    if (
        (top := shares.argmax()) in used
        and not PRESETS[plans[top].name].epochs
        and options.seconds_left
    ):
        plan = plans[top]._replace(
            steps=1.7 * fitter.trial_steps, depth=trials[top].depth, seconds=_LONG_SHARE
        )
        kept.append(runs.train(plan))
    shares = _mix(products(kept))
    return Mix([kept[i] for i in np.flatnonzero(shares)], shares[shares > 0].tolist())
