"""Trains ensembles from a few recipes, and weighs them by their held-out error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from fastsb import _checks
from fastsb._tables import Column
from fastsb.estimators._encoder import fit_encoder
from fastsb.estimators._ensemble import Ensemble
from fastsb.estimators._folds import PAIRS, TO_ALL_MEMBERS, make_folds
from fastsb.estimators._inputs import Recipe
from fastsb.estimators._losses import Loss
from fastsb.training import fit
from fastsb.training._data import count_batches

RECIPES = {
    "smooth": Recipe(0.0, 0.0, 0.0, True, True, 0.03, 0.1),
    "detailed": Recipe(0.05, 0.15, 0.0, False, True, 0.03, 0.2),
    "noisy": Recipe(0.3, 0.3, 0.15, False, False, 0.02, 0.5),
    "cautious": Recipe(0.0, 0.0, 0.3, False, False, 0.01, 1.0),
}
NOISE_RECIPE = Recipe(0.02, 0.3, 0.1, False, True, 0.01, 0.5)
_SMALLEST_WEIGHT = 0.08
_CHUNK_ROWS, _JUDGED_ROWS, _JUDGED_CELLS = 2048, 100_000, 2_000_000


@dataclass(frozen=True)
class Budget:
    """The sizes of a fit. Its one long run has `steps` steps, and the others `trial`.

    The first `start_depth` sticks start open.
    """

    width: int
    max_depth: int
    batch_size: int
    steps: int
    trial: float
    start_depth: int


def plan(rows: int, inputs: int, width: int | None, max_depth: int, steps: int | None) -> Budget:
    """The work grows about as the root of the rows. Many inputs make a step dear, so get fewer."""
    size = int(rows >= 3000) + int(rows >= 20_000)
    if steps is None:
        steps = min(200 + 5 * rows, round(1400 * max(rows / 1000, 1) ** 0.25))
        steps = round(steps / max(1, (inputs / 16) ** 0.25))
    width, trial = width or (64, 64, 96)[size], (0.22, 0.18, 0.12)[size] * steps
    return Budget(width, max_depth, 128 << size, steps, trial, 2 + size)


class Candidate(NamedTuple):
    recipe: str
    ensemble: Ensemble
    draws: Tensor  # (2, S, judged rows, outputs), by the pair that each row is hidden from


class Trainer:
    """The distinct rows, encoded, with their folds. Only the first, `judged`, are ever scored."""

    def __init__(
        self,
        data: tuple[np.ndarray, np.ndarray, np.ndarray],
        columns: Sequence[Column],
        outputs: int,
        sizes: tuple[int | None, int, int | None],
        progress: bool,
    ) -> None:
        """`data` is x, y and positive weights; `sizes` is the width, max_depth and steps."""
        rows, self.folds = make_folds(*data, np.random.default_rng(_checks.seed(None)))
        x = data[0][rows]
        self.encoder = fit_encoder(x, columns)
        self.x = torch.cat([self.encoder(part) for part in torch.from_numpy(x).split(_CHUNK_ROWS)])
        self.judged = self.folds.first(min(_JUDGED_ROWS, _JUDGED_CELLS // outputs))
        self.budget, self._progress = plan(len(x), len(columns), *sizes), progress

    def train(
        self, name: str, recipe: Recipe, loss: Loss, y: Tensor, outputs: int, steps: float
    ) -> Candidate:
        """Learns from as many rows as `y` has."""
        budget, x = self.budget, self.x[: len(y)]
        measured, depth = x[: len(self.judged.y)], budget.max_depth
        sizes = outputs, budget.width, depth, depth, budget.start_depth
        ensemble = Ensemble(self.encoder.layout, recipe, *sizes)
        ensemble.inputs.fit_whitener(measured)
        fit(
            *(ensemble, loss, x, y),
            epochs=math.ceil(steps / count_batches(len(x), budget.batch_size)),
            batch_size=budget.batch_size,
            num_samples=1,
            lr=recipe.lr,
            weight_decay=recipe.weight_decay,
            progress=self._progress and name,
            distributed=False,
        )
        ensemble.inputs.spread_new_levels(measured)
        ensemble, parts = ensemble.settled(), []
        pairs = PAIRS[torch.from_numpy(self.judged.hidden)]
        for rows, pair in zip(measured.split(_CHUNK_ROWS), pairs.split(_CHUNK_ROWS), strict=True):
            parts.append(ensemble.draws(rows).take_along_dim(pair.T[:, None, :, None], 0))
        return Candidate(name, ensemble, torch.cat(parts, 2))

    def short_run(self, epochs: int) -> float:
        """The steps of a run that is to stop before it memorises."""
        batches = count_batches(len(self.x), self.budget.batch_size)
        return min(max(epochs * batches, 60), self.budget.trial)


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
    trainer: Trainer,
    loss: type[Loss],
    targets: np.ndarray,
    outputs: int,
    error: Callable[[Tensor], Tensor],
) -> tuple[list[Candidate], list[float]]:
    """Tries each recipe briefly, trains the best at length, and mixes all of those runs.

    `error` maps a candidate's draws to the errors (2, rows, outputs) whose squares are to be small.
    """
    y, steps = trainer.folds.packed(targets), trainer.budget.steps
    found = []
    for name, recipe in RECIPES.items():
        length = trainer.short_run(10) if name == "cautious" else trainer.budget.trial
        found.append(trainer.train(name, recipe, loss(), y, outputs, length))
    errors = [error(candidate.draws) for candidate in found]
    best = found[int(_error_products(errors, trainer.judged.weights).diagonal().argmin())].recipe
    found.append(trainer.train(f"{best}, at length", RECIPES[best], loss(), y, outputs, steps))
    products = _error_products([*errors, error(found[-1].draws)], trainer.judged.weights)
    weights = _mix(products)
    return [found[i] for i in np.flatnonzero(weights)], weights[weights > 0].tolist()
