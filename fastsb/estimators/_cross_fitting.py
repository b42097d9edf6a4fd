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
from fastsb.estimators._level_statistics import FOLDS, FittedStatistics, fit_level_statistics
from fastsb.estimators._network import FittedEnsemble, NetworkSize, networks_of, new_ensemble
from fastsb.estimators._predictor import Route
from fastsb.tabular import Column
from fastsb.training import CrossFitRows, count_batches, fit, select_members

_CHUNK_ROWS, _SCORED_ROWS, _SCORED_CELLS = 2048, 100_000, 2_000_000
_FEWEST_STEPS, _SCORED_ROWS_A_SECOND = 40, 1000  # These two limits apply only under a time limit.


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
    """The settings of one run.

    Without a `depth` it searches for one. `width` multiplies the table's default width, and
    `seconds` is a share of the time that is left.
    """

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
    # The shape is (2, S, scored rows, outputs), where the first axis is the pair of members that
    # did not see the row.
    draws: Tensor
    plan: Plan

    @property
    def depth(self) -> int:
        return self.ensemble.stack.sticks.depth()


class CrossFitter:
    """Trains runs on the table's distinct rows, which it holds encoded and with their folds.

    Only the first of them, `out_of_fold`, are scored.
    """

    def __init__(
        self, data: Rows, *, columns: Sequence[Column], outputs: int, options: FitOptions
    ) -> None:
        self.outputs, self.options, self._columns = outputs, options, columns
        self._generator = torch.Generator().manual_seed(options.seed)
        rows, self.folds = make_folds(data, np.random.default_rng(self._new_seed()))
        self._rows = x = data.x[rows]
        self._encode(None)
        affordable = max(_SCORED_ROWS_A_SECOND * options.seconds_left, 2 * _CHUNK_ROWS)
        self.out_of_fold = self.folds.first(
            int(min(_SCORED_ROWS, _SCORED_CELLS / outputs, affordable))
        )
        # These rows are not yet encoded.
        self.first_rows = torch.from_numpy(x[:_CHUNK_ROWS].copy())
        # The work grows about as the square root of the rows. Tables with many inputs have costly
        # steps, and get fewer of them.
        size = int(len(x) >= 3000) + int(len(x) >= 20_000)
        steps = min(200 + 5 * len(x), round(1400 * max(len(x) / 1000, 1) ** 0.25))
        self.steps: float = options.steps or round(steps / max(1, (len(columns) / 16) ** 0.25))
        self.trial_steps = (0.25, 0.15, 0.1)[size] * self.steps
        self._width, self._batch_size = (64, 64, 96)[size], 128 << size
        self.noise_depth = min(1 + size, 2)
        # On all but a small table, the search for the depth comes on top of the default steps.
        self.steps *= 4 / 3 if size and not options.steps else 1
        self._seconds_a_step = math.inf

    def _encode(self, statistics: FittedStatistics | None) -> None:
        self.encoder, parts = fit_encoder(self._rows, self._columns, statistics), []
        self._statistics = None if statistics is None else torch.from_numpy(statistics.out_of_fold)
        for start in range(0, len(self._rows), _CHUNK_ROWS):
            x = torch.from_numpy(self._rows[start : start + _CHUNK_ROWS])
            parts.append(self._encode_held_out(x, start))
        self.x = torch.cat(parts)

    def _encode_held_out(self, x: Tensor, start: int = 0) -> Tensor:
        """Encode the fitter's rows from `start` on, with level statistics that do not depend on
        their own targets.
        """
        if self._statistics is None or self.encoder.statistics is None:
            return self.encoder(x)
        statistics, known = self.encoder.statistics(x), self._statistics[start : start + len(x)]
        # A level that has been blanked has no statistics.
        statistics[: len(known)] = known * (statistics[: len(known)] != 0)
        return self.encoder(x, statistics)

    def held_out_route(self, rows: int) -> Route:
        """Return a route on which each of the first rows is predicted by networks that have not
        seen it.
        """
        return Route(self._encode_held_out, self.folds.first(rows).pairs)

    def rare_levels(self) -> dict[int, np.ndarray]:
        """Return for each category whether each scored row's level lacks an embedding."""
        layout, rows = self.encoder.layout, len(self.out_of_fold.y)
        codes = self.x[:rows, self.x.shape[1] - len(layout.categories) :].numpy()
        return {
            column: (codes[:, k] == 0) & (self._rows[:rows, column] > 0)
            for k, column in enumerate(layout.categories)
        }

    def add_level_statistics(self, residuals: np.ndarray) -> None:
        """Encode the rows again, with what their rare levels say of these held-out residuals."""
        scored, x = self.out_of_fold, self._rows[: len(residuals)]
        folds = scored.held_out_pair % FOLDS
        if statistics := fit_level_statistics(
            x, self.rare_levels(), residuals, scored.weights, folds
        ):
            self._encode(statistics)

    def _new_seed(self) -> int:
        return int(torch.randint(2**63 - 1, (), generator=self._generator))

    def short_run(self, epochs: int) -> float:
        """Return the number of steps for a run that should stop before it overfits."""
        batches = count_batches(len(self.x), self._batch_size)
        return min(max(epochs * batches, 60), self.trial_steps)

    def _affordable(self, plan: Plan, rows: int) -> tuple[float, int]:
        """Return the steps that fit into the time limit, and the number of rows that they
        can see.
        """
        if math.isinf(self.options.deadline):
            return plan.steps, rows
        steps = plan.seconds * self.options.seconds_left / (self._seconds_a_step * plan.width)
        steps = min(plan.steps, max(steps, _FEWEST_STEPS))
        return steps, min(rows, math.ceil(steps) * self._batch_size)

    def train(
        self,
        plan: Plan,
        likelihood: str,
        y: np.ndarray,
        weights: np.ndarray,
        gates: np.ndarray | None = None,
        outputs: int | None = None,
    ) -> Candidate:
        """Learn from as many rows as `y` has. `gates` (members, features) scale the inputs."""
        options, hyperparameters, start = self.options, plan.hyperparameters, time.monotonic()
        (steps, rows), most = self._affordable(plan, len(y)), options.max_depth
        width = options.width or round(self._width * plan.width)
        inputs = InputPlan(self.encoder.layout, hyperparameters)
        x, scored = inputs.clipped(self.x[:rows]), self.x[: len(self.out_of_fold.y)]
        inputs.fit_whitener(x[: len(scored)])
        size = NetworkSize(outputs or self.outputs, width, most)
        ensemble = new_ensemble(inputs, size, self._generator)
        for network, own_gates in zip(
            networks_of(ensemble), () if gates is None else gates, strict=False
        ):
            network.input.set_gates(torch.from_numpy(own_gates).float())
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
            lr=hyperparameters.lr,
            weight_decay=hyperparameters.weight_decay,
            progress=options.verbose and plan.name,
            seed=self._new_seed(),
            distributed=False,
        )
        fitted = FittedEnsemble.after_training(ensemble.cpu())
        fold_pairs = zip(
            scored.split(_CHUNK_ROWS), self.out_of_fold.pairs.split(_CHUNK_ROWS), strict=True
        )
        draws = torch.cat(
            [
                select_members(fitted.outputs(inputs.clipped(x), linked=False), pairs)
                for x, pairs in fold_pairs
            ],
            2,
        )
        taken = (time.monotonic() - start) / (epochs * batches * plan.width)
        self._seconds_a_step = min(self._seconds_a_step, taken)
        return Candidate(fitted, draws, plan)
