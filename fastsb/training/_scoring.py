"""Scores a model during its training, on some rows that stay the same throughout."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._graph import UnsupportedError
from fastsb.nn import (
    Inputs,
    Sticks,
    count_rows,
    drawing_from,
    map_rows,
    members_of,
    rows_per_chunk,
    run_samples,
    runs_user_code,
    sample_outputs,
    take_rows,
)
from fastsb.training._batch_norm import FEWEST_ROWS, batch_norms, running_statistics
from fastsb.training._data import count_batches
from fastsb.training._likelihood import Likelihood, TensorLikelihood
from fastsb.training._prefixes import FusedPrefixes
from fastsb.training._read_ahead import join_alike
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair
from fastsb.training._threads import LayerSizes

_TRIAL_ROWS = 32
_SAMPLES = 16
_MOST_DRAWN_VALUES = 1 << 22  # A model with many outputs is scored on fewer samples.


class Score(NamedTuple):
    """How well the mixture of a model's samples predicts some rows.

    Attributes:
        errors: Each row's `Likelihood._row_errors`, in float64.
        log_error: The logarithm of a number that behaves as a mean squared error does.
        log_chance_error: The same if each row is given the prediction for another.
        log_spread: The result of `Likelihood._best_log_spread`, or None if that was not asked for.
    """

    errors: Tensor
    log_error: float
    log_chance_error: float
    log_spread: Tensor | None


class _RowErrors:
    """Maps draws and their targets to one error for each row, given all the scored targets."""

    def __init__(self, likelihood: Likelihood, targets: Sequence[Inputs]) -> None:
        self._likelihood, self._variances = likelihood, None
        self._bounds = likelihood._plausible_outputs(targets) if targets else None
        # Outputs with scales of their own count alike, whatever their sizes.
        if targets and likelihood._has_scale_per_output():
            variances = torch.cat([y.flatten(0, -2) for y in targets]).var(0)
            self._variances = torch.where(variances > 0, variances, 1)

    def clipped(self, draws: Inputs) -> Inputs:
        """Return the draws within plausible bounds.

        One wild extrapolation would otherwise outweigh all the other rows.
        """
        return draws if self._bounds is None else draws.clamp(*self._bounds)

    def __call__(self, draws: Inputs, y: Inputs) -> Tensor:
        errors = self._likelihood._row_errors(self.clipped(draws), y)
        errors = errors if self._variances is None else errors / self._variances
        return errors.reshape(len(errors), -1).mean(1)


class _NetworkScorer:
    """Scores one network, which may be an ensemble, on its rows."""

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        pairs: Sequence[Pair],
        errors: Callable[[Inputs, Inputs], Tensor],
    ) -> None:
        self._model, self._likelihood, self._pairs, self._errors = model, likelihood, pairs, errors
        self._members, self._layer_sizes = members_of(model), LayerSizes(model)
        # Each stack is scored with the norms after it in a mode of their own.
        self._fused: dict[Sticks, list[FusedPrefixes]] = {}

    def draws(self, all_rows: int) -> Iterator[Pair]:
        """Yield the draws and the targets of each batch."""
        linear = [m for m in self._model.modules() if isinstance(m, nn.Linear)]
        members, outputs = len(self._members), linear[-1].out_features if linear else 1
        affordable = _MOST_DRAWN_VALUES // (all_rows * members * outputs)
        samples = members * max(min(math.ceil(_SAMPLES / members), affordable), 1)
        # The user's code may rely on which rows a loader puts into one batch.
        select, is_ours = (
            self._likelihood._select,
            not any(map(runs_user_code, self._model.modules())),
        )
        for x, y in [self._joined_rows] if is_ours and self._joined_rows else self._pairs:
            with self._layer_sizes.threads_for(x):
                draws = sample_outputs(self._model, x, samples, seed=0, select=select)
            yield draws, y

    def prefix_losses(self, sticks: Sticks, keep_rate: float, depths: range) -> Tensor:
        with self._layer_sizes.threads_for(self._pairs[0][0]):
            if fused := self._fused_prefixes(sticks):
                sticks.settle(depths[-1], keep_rate)
                losses = self._fused_losses([f.of_stack(sticks, depths) for f in fused], depths)
            else:
                losses = torch.stack([self._losses_at(sticks, d, keep_rate) for d in depths])
        return losses.cpu()

    def _losses_at(self, sticks: Sticks, depth: int, keep_rate: float) -> Tensor:
        sticks.settle(depth, keep_rate)
        select, parts, norms = self._likelihood._select, [], batch_norms(self._model)
        fewest = FEWEST_ROWS if len(self._pairs) > 1 else 2
        with drawing_from(torch.Generator().manual_seed(0), in_eval=True):
            for x, y in self._pairs:
                chunks = count_batches(count_rows(x), rows_per_chunk(x, len(self._members)))
                # Slices need no row numbers, which a GPU would have to wait for.
                for numbers in np.array_split(np.arange(count_rows(x)), chunks):
                    rows = slice(int(numbers[0]), int(numbers[-1]) + 1)
                    with running_statistics(norms if len(numbers) < fewest else ()):
                        draws = run_samples(
                            self._model, take_rows(x, rows), len(self._members), select
                        )
                    parts.append(self._errors(draws, take_rows(y, rows)))
        return torch.cat(parts)

    @functools.cached_property
    def _joined_rows(self) -> Pair | None:
        """Return the rows as one pair of tensors, if they can be that."""
        (x, y), batches = next(join_alike([*self._pairs]))
        is_whole = len(batches) == len(self._pairs)
        return (x, y) if is_whole and isinstance(x, Tensor) and isinstance(y, Tensor) else None

    def _fused_prefixes(self, sticks: Sticks) -> list[FusedPrefixes]:
        """Return a fused scorer for each member, or none if the prefixes must go through the
        modules.
        """
        if sticks not in self._fused:
            self._fused[sticks], likelihood = [], self._likelihood
            if isinstance(likelihood, TensorLikelihood) and self._joined_rows:
                with suppress(UnsupportedError):
                    select, trial = likelihood._select, self._joined_rows[0][:_TRIAL_ROWS]
                    self._fused[sticks] = [FusedPrefixes(m, select, trial) for m in self._members]
        fused = self._fused[sticks]
        return fused if all(prefixes.is_current() for prefixes in fused) else []

    def _fused_losses(self, members: list[Callable[[Tensor], Tensor]], depths: range) -> Tensor:
        assert self._joined_rows is not None
        size, parts = rows_per_chunk(self._joined_rows[0], len(depths)), []
        for x, y in zip(*(part.split(size) for part in self._joined_rows), strict=True):
            outputs = torch.stack([outputs_of(x) for outputs_of in members], 1)
            parts.append(torch.stack([self._errors(draws, y) for draws in outputs]))
        return torch.cat(parts, 1)


class Scorer:
    """Scores some networks as if they were one, each on rows of its own.

    Every process gets the results of the first, since each has running statistics of its own.
    """

    def __init__(
        self,
        parts: Sequence[tuple[nn.Module, Sequence[Pair]]],
        likelihood: Likelihood,
        replicas: Replicas,
    ) -> None:
        self._likelihood, self._replicas = likelihood, replicas
        targets = [y for _, pairs in parts for _, y in pairs]
        self.rows, self._errors = sum(map(count_rows, targets)), _RowErrors(likelihood, targets)
        self._parts = [_NetworkScorer(net, likelihood, pairs, self._errors) for net, pairs in parts]

    def prefix_losses(self, sticks: Sticks, keep_rate: float, depths: range) -> Tensor:
        """Return the errors (prefixes, rows), as `PrefixSearch` asks for them."""
        losses = [part.prefix_losses(sticks, keep_rate, depths) for part in self._parts]
        return self._replicas.all_gather(torch.cat(losses, 1))[0]

    @torch.no_grad()
    def score(self, *, with_spread: bool = False) -> Score:
        torch.clear_autocast_cache()
        likelihood, spread = self._likelihood, None
        draws, targets = zip(
            *(p for part in self._parts for p in part.draws(self.rows)), strict=True
        )
        others = [map_rows(lambda tensor: tensor.roll(1, 0), y) for y in targets]
        errors, by_chance = (
            torch.cat([*map(self._errors, draws, y)]).cpu().double() for y in (targets, others)
        )
        if with_spread and likelihood._log_spread() is not None:
            joined, all_targets = likelihood._joined(draws, targets)
            joined = self._errors.clipped(joined)
            joined = joined[:1] if bool((joined == joined[:1]).all()) else joined
            spread = likelihood._best_log_spread(joined, all_targets)
        log_error, log_chance_error = map(likelihood._log_mean_error, (errors, by_chance))
        return self._replicas.all_gather(Score(errors, log_error, log_chance_error, spread))[0]
