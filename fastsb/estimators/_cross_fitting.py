"""Trains ensembles on a table's folds, within a time limit if there is one."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsb.estimators._embedding import Hyperparameters, InputPlan
from fastsb.estimators._encoding import fit_encoder
from fastsb.estimators._folds import MemberLikelihood, Rows, make_folds
from fastsb.estimators._network import FittedEnsemble, NetworkSize, networks_of, new_ensemble
from fastsb.nn import drawing_from
from fastsb.tabular import Column
from fastsb.training import CrossFitRows, count_batches, fit, select_members

_CHUNK_ROWS, _SCORED_ROWS, _SCORED_CELLS = 2048, 100_000, 2_000_000
_FEWEST_STEPS, _SCORED_ROWS_A_SECOND = 40, 1000  # under a time limit


class FitOptions(NamedTuple):
    """An estimator's checked parameters. `deadline` is on the clock of `time.monotonic`."""

    max_depth: int
    width: int | None
    steps: int | None
    verbose: bool
    seed: int
    deadline: float = math.inf
    device: str = "cpu"

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def with_share_of_time(self, share: float) -> "FitOptions":
        return self._replace(deadline=time.monotonic() + share * self.seconds_left)


class Plan(NamedTuple):
    """Of one run. Without a `depth` it searches for one. `width` is a share of the table's, and
    `seconds` a share of the time that is left."""

    name: str
    hyperparameters: Hyperparameters
    steps: float
    depth: int | None
    width: float = 1.0
    seconds: float = 1.0

    def without_logarithm(self) -> "Plan":
        return self._replace(hyperparameters=replace(self.hyperparameters, log_target=False))


class Candidate(NamedTuple):
    ensemble: FittedEnsemble
    draws: Tensor  # (2, S, scored rows, outputs), by the pair that each row is held out from

    @property
    def depth(self) -> int:
        return self.ensemble.stack.sticks.depth()


class CrossFitter:
    """The distinct rows, encoded, with their folds. Only the first, `out_of_fold`, are scored."""

    def __init__(
        self, data: Rows, *, columns: Sequence[Column], outputs: int, options: FitOptions
    ) -> None:
        self.outputs, self.options = outputs, options
        self._generator = torch.Generator().manual_seed(options.seed)
        rows, self.folds = make_folds(data, np.random.default_rng(self._new_seed()))
        x = data.x[rows]
        self.encoder = fit_encoder(x, columns)
        self.x = torch.cat([self.encoder(part) for part in torch.from_numpy(x).split(_CHUNK_ROWS)])
        affordable = max(_SCORED_ROWS_A_SECOND * options.seconds_left, 2 * _CHUNK_ROWS)
        self.out_of_fold = self.folds.first(
            int(min(_SCORED_ROWS, _SCORED_CELLS / outputs, affordable))
        )
        self.first_rows = torch.from_numpy(x[:_CHUNK_ROWS].copy())  # before they are encoded
        # The work grows about as the root of the rows. Many inputs make a step dear, so get fewer.
        size = int(len(x) >= 3000) + int(len(x) >= 20_000)
        steps = min(200 + 5 * len(x), round(1400 * max(len(x) / 1000, 1) ** 0.25))
        self.steps: float = options.steps or round(steps / max(1, (len(columns) / 16) ** 0.25))
        self.trial_steps = (0.25, 0.15, 0.1)[size] * self.steps
        self._width, self._batch_size = (64, 64, 96)[size], 128 << size
        self.noise_depth = min(1 + size, 2)
        # On all but a small table, the search for the depth comes on top of the default steps.
        self.steps *= 4 / 3 if size and not options.steps else 1
        self._seconds_a_step = math.inf

    def _new_seed(self) -> int:
        return int(torch.randint(2**63 - 1, (), generator=self._generator))

    def short_run(self, epochs: int) -> float:
        """The steps of a run that is to stop before it memorises."""
        batches = count_batches(len(self.x), self._batch_size)
        return min(max(epochs * batches, 60), self.trial_steps)

    def _affordable(self, plan: Plan, rows: int) -> tuple[float, int]:
        """The steps, and the rows that they have time to see."""
        if math.isinf(self.options.deadline):
            return plan.steps, rows
        steps = plan.seconds * self.options.seconds_left / (self._seconds_a_step * plan.width)
        steps = min(plan.steps, max(steps, _FEWEST_STEPS))
        return steps, min(rows, math.ceil(steps) * self._batch_size)

    def train(self, plan: Plan, likelihood: str, y: np.ndarray, weights: np.ndarray) -> Candidate:
        """Learn from as many rows as `y` has."""
        options, own, start = self.options, plan.hyperparameters, time.monotonic()
        (steps, rows), most = self._affordable(plan, len(y)), options.max_depth
        width = options.width or round(self._width * plan.width)
        inputs = InputPlan(self.encoder.layout, own)
        x, scored = inputs.clipped(self.x[:rows]), self.x[: len(self.out_of_fold.y)]
        inputs.fit_whitener(x[: len(scored)])
        ensemble = new_ensemble(inputs, NetworkSize(self.outputs, width, most), self._generator)
        if plan.depth is not None:
            networks_of(ensemble)[0].stack.sticks.settle(min(plan.depth, most))
        data = x, torch.from_numpy(y), torch.from_numpy(weights).float(), self.folds.pairs
        batches = count_batches(rows, self._batch_size)
        fit(
            ensemble.to(options.device),
            MemberLikelihood(likelihood),
            CrossFitRows(*(part[:rows].to(options.device) for part in data)),
            epochs=(epochs := math.ceil(steps / batches)),
            batch_size=self._batch_size,
            num_samples=1,
            lr=own.lr,
            weight_decay=own.weight_decay,
            progress=options.verbose and plan.name,
            seed=self._new_seed(),
            distributed=False,
        )
        with drawing_from(self._generator, in_eval=True):
            fitted = FittedEnsemble.after_training(ensemble.cpu())
        each = zip(
            scored.split(_CHUNK_ROWS), self.out_of_fold.pairs.split(_CHUNK_ROWS), strict=True
        )
        networks = fitted.stored_networks(linked=False)
        draws = torch.cat([select_members(networks(x), pairs) for x, pairs in each], 2)
        taken = (time.monotonic() - start) / (epochs * batches * plan.width)
        self._seconds_a_step = min(self._seconds_a_step, taken)
        return Candidate(fitted, draws)
