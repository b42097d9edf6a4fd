"""Trains ensembles from a few presets, and weighs them by their held-out error."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from fastsb.estimators._embedding import Hyperparameters
from fastsb.estimators._encoding import fit_encoder
from fastsb.estimators._folds import PAIRS, TO_ALL_MEMBERS, OutOfFoldLikelihood, make_folds
from fastsb.estimators._network import Ensemble, EnsembleSize
from fastsb.nn import drawing_from
from fastsb.tabular import Column
from fastsb.training import count_batches, fit

PRESETS = {
    "smooth": Hyperparameters(whiten=True, relevance=True, lr=0.03, weight_decay=0.1),
    "detailed": Hyperparameters(
        piecewise_linear=0.05, knot_dropout=0.15, relevance=True, lr=0.03, weight_decay=0.2
    ),
    "noisy": Hyperparameters(
        piecewise_linear=0.3, knot_dropout=0.3, jitter=0.15, lr=0.02, weight_decay=0.5
    ),
    "cautious": Hyperparameters(jitter=0.3, lr=0.01, weight_decay=1.0),
}
NOISE_PRESET = Hyperparameters(
    piecewise_linear=0.02, knot_dropout=0.3, jitter=0.1, relevance=True, lr=0.01, weight_decay=0.5
)
_SMALLEST_WEIGHT = 0.08
_TRIAL_DEPTH = 2
_CHUNK_ROWS, _SCORED_ROWS, _SCORED_CELLS = 2048, 100_000, 2_000_000


class FitOptions(NamedTuple):
    """An estimator's checked parameters."""

    max_depth: int
    width: int | None
    steps: int | None
    verbose: bool
    seed: int


class Candidate(NamedTuple):
    preset: str
    ensemble: Ensemble
    draws: Tensor  # (2, S, scored rows, outputs), by the pair that each row is held out from


class CrossFitter:
    """The distinct rows, encoded, with their folds. Only the first, `out_of_fold`, are scored."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        *,
        weights: np.ndarray,
        columns: Sequence[Column],
        outputs: int,
        options: FitOptions,
    ) -> None:
        self.outputs, self.max_depth, self._options = outputs, options.max_depth, options
        self._generator = torch.Generator().manual_seed(options.seed)
        rows, self.folds = make_folds(x, y, weights, np.random.default_rng(self._new_seed()))
        x = x[rows]
        self.encoder = fit_encoder(x, columns)
        self.x = torch.cat([self.encoder(part) for part in torch.from_numpy(x).split(_CHUNK_ROWS)])
        self.out_of_fold = self.folds.first(min(_SCORED_ROWS, _SCORED_CELLS // outputs))
        # The work grows about as the root of the rows. Many inputs make a step dear, so get fewer.
        size = int(len(x) >= 3000) + int(len(x) >= 20_000)
        steps = min(200 + 5 * len(x), round(1400 * max(len(x) / 1000, 1) ** 0.25))
        self.steps: float = options.steps or round(steps / max(1, (len(columns) / 16) ** 0.25))
        self.trial_steps = (0.22, 0.18, 0.12)[size] * self.steps
        self._width, self._batch_size = options.width or (64, 64, 96)[size], 128 << size
        self.noise_depth = min(1 + size, 2)
        # On all but a small table, the search for the depth comes on top of the default steps.
        self.steps *= 4 / 3 if size and not options.steps else 1

    def _new_seed(self) -> int:
        return int(torch.randint(2**63 - 1, (), generator=self._generator))

    def train(
        self,
        name: str,
        preset: Hyperparameters,
        likelihood: str,
        *,
        y: Tensor,
        steps: float,
        depth: int | None,
    ) -> Candidate:
        """Learns from as many rows as `y` has. Without a `depth`, it searches for one."""
        most, x = self.max_depth, self.x[: len(y)]
        scored = x[: len(self.out_of_fold.y)]
        size = EnsembleSize(self.outputs, self._width, max_depth=most, layers=most)
        ensemble = Ensemble(self.encoder.layout, preset, size, generator=self._generator)
        if depth is not None:
            ensemble.stack.sticks.open(depth)
        ensemble.input.fit_whitener(scored)
        fit(
            ensemble,
            OutOfFoldLikelihood(likelihood),
            x,
            y,
            epochs=math.ceil(steps / count_batches(len(x), self._batch_size)),
            batch_size=self._batch_size,
            num_samples=1,
            lr=preset.lr,
            weight_decay=preset.weight_decay,
            progress=self._options.verbose and name,
            seed=self._new_seed(),
            distributed=False,
        )
        ensemble.input.spread_new_levels(scored)
        with drawing_from(self._generator, in_eval=True):
            ensemble.requires_grad_(False).stack.prune()
        parts, pairs = [], PAIRS[torch.from_numpy(self.out_of_fold.held_out_pair)]
        for rows, pair in zip(scored.split(_CHUNK_ROWS), pairs.split(_CHUNK_ROWS), strict=True):
            parts.append(ensemble.stored_draws(rows).take_along_dim(pair.T[:, None, :, None], 0))
        return Candidate(name, ensemble, torch.cat(parts, 2))

    def short_run(self, epochs: int) -> float:
        """The steps of a run that is to stop before it memorises."""
        batches = count_batches(len(self.x), self._batch_size)
        return min(max(epochs * batches, 60), self.trial_steps)


def _error_products(errors: list[Tensor], weights: np.ndarray) -> np.ndarray:
    """G such that w'Gw estimates the squared error of all the members, mixed with weights w.

    Half the gap between a pair is distributed as the part of its mean's error that is the
    members' own, and that part falls as 1 / members.
    """
    root = torch.from_numpy(weights / weights.sum()).sqrt()[:, None]
    means = torch.stack([(e.mean(0) * root).flatten() for e in errors])
    gaps = torch.stack([((e[0] - e[1]) / 2 * root).flatten() for e in errors])
    return (means @ means.T - TO_ALL_MEMBERS * gaps @ gaps.T).numpy()


def _mix(products: np.ndarray) -> np.ndarray:
    """The weights on the simplex that minimise w'Gw, without those too small to earn their cost."""
    values, vectors = np.linalg.eigh(products)
    values = np.maximum(values, 1e-6 * np.abs(values).max() + 1e-30)
    root = (vectors * np.sqrt(values / values.max())).T
    # The minimum of |Rw|² + (Σw - 1)² over w ≥ 0 is a multiple of the one on the simplex.
    weights = nnls(np.vstack([root, np.ones(len(root))]), np.r_[np.zeros(len(root)), 1])[0]
    weights[weights < _SMALLEST_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()


def search(
    fitter: CrossFitter,
    likelihood: str,
    targets: np.ndarray,
    *,
    error: Callable[[Tensor], Tensor],
) -> tuple[list[Candidate], list[float]]:
    """Tries each preset briefly, trains the best at length, and mixes all of those runs.

    The long run finds the depth. A deeper trial that is of use is trained again at that depth.
    `error` maps a candidate's draws to the errors (2, rows, outputs) whose squares are to be small.
    """
    y, weights = fitter.folds.packed(targets), fitter.out_of_fold.weights

    def trial(name: str, depth: int) -> Candidate:
        steps = fitter.short_run(10) if name == "cautious" else fitter.trial_steps
        return fitter.train(name, PRESETS[name], likelihood, y=y, steps=steps, depth=depth)

    def products(found: list[Candidate]) -> np.ndarray:
        return _error_products([error(candidate.draws) for candidate in found], weights)

    first_depth = min(_TRIAL_DEPTH, fitter.max_depth)
    trials = [trial(name, first_depth) for name in PRESETS]
    best = trials[int(products(trials).diagonal().argmin())].preset
    options: Any = {"y": y, "steps": fitter.steps, "depth": None}
    longest = fitter.train(f"{best}, at length", PRESETS[best], likelihood, **options)
    found, depth = [*trials, longest], longest.ensemble.stack.sticks.depth()
    shares = _mix(products(found))
    if depth < first_depth and shares[:-1].any():
        found = [*(trial(trials[i].preset, depth) for i in np.flatnonzero(shares[:-1])), longest]
        shares = _mix(products(found))
    return [found[i] for i in np.flatnonzero(shares)], shares[shares > 0].tolist()
