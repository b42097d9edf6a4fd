"""The steps of a model and a likelihood whose whole loss is one call of the CPU's kernels.

They take the random numbers that the modules would, so both routes learn the same.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastsb import _compat
from fastsb.functional import ChainLoss, NetworkLoss, draw_seed
from fastsb.kernels import network as ops
from fastsb.kernels.cpu import Workspace, dropout_factors
from fastsb.nn import GatedChain, Inputs, row_tensors
from fastsb.training._likelihood import FusedLikelihood
from fastsb.training._steps import Block, GeneralStep, Losses, Scalar, Step, StepParts

_MOST_STEPS = 1 << 16
_MOST_FACTORS = 1 << 19  # A block's dropout factors then stay in the cache until they are used.


class StepDraws(NamedTuple):
    """The random numbers of some steps, as `Steps` holds them."""

    seeds: Tensor
    factors: Sequence[Tensor]


def _form(x: Inputs) -> object:
    """Return what a trace has taken for granted of its inputs."""
    return [
        (path, part.shape[1:], part.dtype) if isinstance(part, Tensor) else None
        for path, part in _compat.named_leaves("x", x)
    ]


class NetworkStep(Step):
    """Hands a whole block of steps to the kernel.

    Args:
        parts: What the step is built from.
        network: The description of the model.
        likelihood: The description of the likelihood.
        is_current: A function that tells whether the model is still as it was described.
    """

    route = "fused"

    def __init__(
        self,
        parts: StepParts,
        network: ops.Network,
        likelihood: FusedLikelihood,
        is_current: Callable[[], bool] = lambda: True,
    ) -> None:
        self._parts, self._network, self._likelihood = parts, network, likelihood
        self._is_current, operations = is_current, network.operations
        self._samples = parts.num_samples if any(ops.varying_values(operations)) else 1
        scale = likelihood.log_scale, likelihood.least_log_scale
        self.loss = NetworkLoss(network, ops.Objective(likelihood.name, self._samples, *scale))
        self._seed_count = ops.count_seeds(network, self._samples)
        widths = ops.value_widths(operations, network.inputs, network.members)
        self._calls = self._samples if network.separate_calls else 1
        # Each dropout has its keep rate, and the number of its factors for one row of one call.
        self._dropouts = [
            (1 - op.p, widths[op.source] * (self._samples // self._calls if op.per_sample else 1))
            for op in operations
            if isinstance(op, ops.Dropout)
        ]
        factors = parts.typical_rows * self._calls * sum(count for _, count in self._dropouts)
        self.most_steps = max(int(_MOST_FACTORS / factors), 1) if factors else _MOST_STEPS
        self.draws_only_seeds, self.parameters = not self._dropouts, parts.optimizer.parameters
        self._form = _form(parts.example[0])
        self._last_x: Inputs = None

    def is_current(self) -> bool:
        return self._is_current()

    def _arrays(self, x: Inputs, y: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        y, weights = y if isinstance(y, tuple) else (y, None)  # A `CrossFitSource` has weights.
        columns = [part.reshape(len(part), part.shape[1:].numel()) for part in row_tensors(x)]
        x = columns[0].contiguous() if len(columns) == 1 else torch.cat(columns, 1)
        return x, y.contiguous(), None if weights is None else weights.contiguous()

    def _draw_factors(self, sizes: Sequence[int]) -> list[Tensor]:
        if not self._dropouts:
            return []
        calls = [rows for rows in sizes for _ in range(self._calls)]
        return dropout_factors(calls, self._dropouts, torch.default_generator)

    def draw_seeds(self, steps: int) -> Tensor:
        generator = self._parts.generators.for_layers
        return torch.randint(
            2**63 - 1, (steps, self._seed_count), generator=generator, device="cpu"
        )

    def draw(self, sizes: Sequence[int]) -> StepDraws:
        return StepDraws(self.draw_seeds(len(sizes)), self._draw_factors(sizes))

    def knows_form_of(self, x: Inputs) -> bool:
        return x is self._last_x or _form(x) == self._form

    def take(self, block: Block) -> Losses:
        if not self.knows_form_of(block.x):
            # The trace was made for inputs of another form.
            return GeneralStep(self._parts, "").take(block)
        draws = cast(Sequence[StepDraws], block.draws)
        seeds, factors = draws[0]
        if len(draws) > 1:
            seeds = torch.cat([part.seeds for part in draws])
            factors = [*map(torch.cat, zip(*(part.factors for part in draws), strict=True))]
        # The blocks of a run on arrays all name their rows in the same x and y.
        if block.rows is None or block.x is not self._last_x:
            self._last_x, self._last_arrays = block.x, self._arrays(block.x, block.y)
        schedules = block.learning_rates, block.kl_weights
        steps = ops.Steps(*self._last_arrays, block.rows, block.sizes, seeds, *schedules, factors)
        terms = self.loss.train(steps, self._parts.optimizer)
        return Losses([nll + kl for nll, kl in terms], terms[-1][1])

    def elbo(self, x: Inputs, y: Tensor, kl_weight: Scalar) -> tuple[Tensor, Tensor]:
        """Return one batch's loss under autograd, and its KL term."""
        generator, (x, y, weights) = self._parts.generators.for_layers, self._arrays(x, y)
        seeds = [draw_seed(x, generator) for _ in range(self._seed_count)]
        joined = torch.stack(seeds) if seeds else x.new_empty(0, dtype=torch.int64)
        factors = self._draw_factors([len(x)])
        return self.loss(ops.Batch(x, y, weights, joined, cast(float, kl_weight), factors))


class ChainStep(Step):
    """Calls the kernel of SB-LWTA layers and then the optimiser, without autograd."""

    route = "fused"
    most_steps = _MOST_STEPS

    def __init__(self, parts: StepParts, chain: GatedChain, is_current: Callable[[], bool]) -> None:
        self._parts, self._chain, self._is_current = parts, chain, is_current
        self.loss, self._workspace = ChainLoss(chain.operands()), Workspace()
        self._form = _form(parts.example[0])

    def is_current(self) -> bool:
        return self._is_current()

    @functools.cached_property
    def _update(self) -> Callable[[float], None]:
        gradients = dict(zip(self.loss.parameters, self.loss.kernel.gradients, strict=True))
        update = self._parts.optimizer.bind(gradients)
        assert update is not None
        return update

    def draw(self, sizes: Sequence[int]) -> list[list[int]]:
        return self._chain.draw(len(sizes), self._parts.generators.for_layers)

    def take(self, block: Block) -> Losses:
        if _form(block.x) != self._form:
            # The trace was made for inputs of another form.
            return GeneralStep(self._parts, "").take(block)
        annealing, totals, winner_kls = self._parts.annealing, list[float](), list[float]()
        seeds = itertools.chain(*cast(Sequence[list[list[int]]], block.draws))
        schedules = block.learning_rates, block.kl_weights, block.progress
        for (x, y), lr, kl_weight, progress in zip(block.pairs(), *schedules, strict=True):
            temperature = annealing.temperature(progress)
            batch = self._chain.batch(x, y, next(seeds), kl_weight, temperature, kl_weight)
            with self._workspace:
                nll, kl = self.loss.kernel(batch)
            totals.append(nll + kl)
            winner_kls.append(self.loss.kernel.winner_kl())
            if not math.isfinite(nll + kl):
                break
            self._update(lr)
        annealing.set(progress)
        return Losses(totals, kl, winner_kls if annealing.competing else ())

    def elbo(self, x: Tensor, y: Tensor, kl_weight: Scalar) -> tuple[Tensor, Tensor]:
        """Return one batch's loss under autograd, and its KL term."""
        return self.loss(self._chain.batch(x, y, self.draw([len(x)])[0], cast(float, kl_weight)))
