"""What the loop asks of a step object, and the one that goes through the modules and autograd.

The loop chooses one `Step` for a run, and again only if the user's code changes the model. It
hands over the run in blocks of consecutive steps. The results never depend on where it cuts.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb.kernels.cpu import Workspace
from fastsb.nn import Annealing, Inputs, count_rows, find_variational, take_rows, total_kl
from fastsb.training._batch_norm import batch_norms, running_statistics
from fastsb.training._expectation import ExpectedNLL
from fastsb.training._likelihood import Likelihood
from fastsb.training._optimizer import LayerwiseOptimizer
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair
from fastsb.training._seeding import Generators

Scalar = float | Tensor  # A GPU keeps its values as tensors, so that nothing waits for it.
# This function maps x, y and the KL's weight to the differentiable loss and its KL term.
Elbo = Callable[[Inputs, Inputs, Scalar], tuple[Tensor, Tensor]]


class StepParts(NamedTuple):
    """The parts that a step is built from. The modules are in their training modes by then.

    Attributes:
        example: Some checked rows of x and y, which may be all of them.
        typical_rows: The usual size of a batch. No batch of under half as many rows reaches the
            step, unless it has at least 32.
        fixed_norms: The batch norms that the loop holds to their running statistics.
    """

    model: nn.Module
    likelihood: Likelihood
    num_samples: int
    optimizer: LayerwiseOptimizer
    generators: Generators
    annealing: Annealing
    replicas: Replicas
    example: Pair
    typical_rows: float
    fixed_norms: Sequence[nn.Module]


class Block(NamedTuple):
    """Consecutive steps, whose rows lie one step after another.

    Attributes:
        x, y: The inputs and the targets of just those rows, unless there are `rows`.
        rows: The int64 numbers of the steps' rows in x and y.
        sizes, learning_rates, kl_weights, progress: One entry for each step. `progress` is the
            share of the run that is done, from which `Annealing` gives the temperatures.
        draws: The results of the calls of `Step.draw` that cover these steps, in order.
    """

    x: Inputs
    y: Inputs
    rows: Tensor | None
    sizes: Sequence[int]
    learning_rates: Sequence[float]
    kl_weights: Sequence[float]
    progress: Sequence[float]
    draws: Sequence[object]

    def split(self, count: int) -> list["Block"]:
        """Return up to `count` blocks of nearly equal length, without their draws."""
        cuts = sorted({len(self.sizes) * part // count for part in range(count + 1)})
        starts, parts = [0, *itertools.accumulate(self.sizes)], []
        for first, last in itertools.pairwise(cuts):
            rows = slice(starts[first], starts[last])
            x, y, numbers = self.x, self.y, None if self.rows is None else self.rows[rows]
            if numbers is None:
                x, y = take_rows(x, rows), take_rows(y, rows)
            schedules = self.learning_rates, self.kl_weights, self.progress
            rates, kl_weights, progress = (values[first:last] for values in schedules)
            parts.append(
                Block(x, y, numbers, self.sizes[first:last], rates, kl_weights, progress, [])
            )
        return parts

    def pairs(self) -> Iterator[Pair]:
        """Yield the inputs and the targets of each step."""
        if self.rows is None and len(self.sizes) == 1:
            yield self.x, self.y
            return
        if self.rows is None:
            starts = [0, *itertools.accumulate(self.sizes)]
            batches: Iterable[Tensor | slice] = itertools.starmap(slice, itertools.pairwise(starts))
        else:
            batches = self.rows.split_with_sizes(self.sizes)
        for rows in batches:
            yield take_rows(self.x, rows), take_rows(self.y, rows)


class Losses(NamedTuple):
    """The results of a block. A loss that is not finite ends it early, and is the last one.

    Attributes:
        totals: Each step's negative log-likelihood plus its KL term.
        last_kl: The KL term of the last step, which the message about a divergence quotes.
        winner_kls: Each step's KL of the winners per row, if any layer competes.
    """

    totals: Sequence[Scalar]
    last_kl: Scalar
    winner_kls: Sequence[Scalar] = ()


class Step(ABC):
    """Trains a model on one block after another.

    Attributes:
        route, reason: The values that `History` reports.
        most_steps: The longest block that it takes.
        runs_ahead: Whether a block may span epochs, or hold several batches of a loader. Each
            epoch seeds the generators anew, so the step must then get all its random numbers in
            `draw`. It must also run none of the user's code.
    """

    route: str
    reason = ""
    most_steps = 1 << 16
    runs_ahead = True

    def is_current(self) -> bool:
        """Return False once the user's code, run between blocks, has changed what it built in."""
        return True

    def draw(self, sizes: Sequence[int]) -> object:
        """Return the random numbers of some steps of one epoch, whose batches have these sizes.

        The loop calls it when the generators are as the first of those steps would find them. It
        may do so in each of thousands of epochs, so a microsecond counts here.
        """
        return None

    @abstractmethod
    def take(self, block: Block) -> Losses:
        """Update the model for each step of the block."""


class StepByStep(Step):
    """A step object that goes through a block in Python."""

    runs_ahead = False

    def __init__(self, parts: StepParts) -> None:
        self._parts = parts

    @abstractmethod
    def take_one(self, x: Inputs, y: Inputs, lr: float, kl_weight: float) -> tuple[Scalar, Scalar]:
        """Return the loss and its KL term, and update the model if the loss is finite."""

    def take(self, block: Block) -> Losses:
        annealing = self._parts.annealing
        totals, winner_kls = list[Scalar](), list[Scalar]()
        schedules = block.learning_rates, block.kl_weights, block.progress
        for (x, y), lr, kl_weight, progress in zip(block.pairs(), *schedules, strict=True):
            annealing.set(progress)
            loss, kl = self.take_one(x, y, lr, kl_weight)
            totals.append(loss)
            if (winner_kl := annealing.winner_kl()) is not None:
                winner_kls.append(winner_kl)
            if isinstance(loss, float) and not math.isfinite(loss):
                break
        return Losses(totals, kl, winner_kls)


def elbo_of_modules(model: nn.Module, likelihood: Likelihood, num_samples: int) -> Elbo:
    variational, expected_nll = find_variational(model), ExpectedNLL(model, likelihood, num_samples)

    def elbo(x: Inputs, y: Inputs, kl_weight: Scalar) -> tuple[Tensor, Tensor]:
        # The autocast cache holds copies of the weights from before the last step.
        torch.clear_autocast_cache()
        nll = expected_nll(x, y)
        if isinstance(kl_weight, Tensor):
            kl = kl_weight * total_kl(variational, 1.0)
        else:
            kl = total_kl(variational, kl_weight)
        return nll + kl if variational else nll, kl

    return elbo


class GeneralStep(StepByStep):
    """Differentiates the loss with autograd, and averages the gradients over the processes.

    Args:
        parts: What the step is built from.
        reason: Why the step is not fused.
        elbo: The loss, if it is not to come from the modules' `forward` and `kl`.
    """

    route = "general"

    def __init__(self, parts: StepParts, reason: str, elbo: Elbo | None = None) -> None:
        super().__init__(parts)
        self.reason, self._workspace = reason, Workspace()
        self._elbo = elbo or elbo_of_modules(parts.model, parts.likelihood, parts.num_samples)

    def take_one(
        self, x: Inputs, y: Inputs, lr: Scalar, kl_weight: Scalar
    ) -> tuple[Scalar, Scalar]:
        parts, optimizer = self._parts, self._parts.optimizer
        with self._workspace, parts.generators.passed_to_layers():
            loss, kl = self._elbo(x, y, kl_weight)
            self._weighted(loss, x).backward()
            loss = parts.replicas.average(
                loss.detach(), count_rows(x), optimizer.parameters, parts.model
            )
            optimizer.step(lr, loss)
        return loss.float() if optimizer.on_device or not loss.is_cpu else loss.item(), kl.detach()

    def _weighted(self, loss: Tensor, x: Inputs) -> Tensor:
        return loss


class SmallBatchStep(GeneralStep):
    """Takes a batch that is far smaller than the others, as the last one of a loader may be."""

    @functools.cached_property
    def _norms(self) -> list[nn.Module]:
        return batch_norms(self._parts.model)

    def take_one(
        self, x: Inputs, y: Inputs, lr: Scalar, kl_weight: Scalar
    ) -> tuple[Scalar, Scalar]:
        with running_statistics(self._norms):
            return super().take_one(x, y, lr, kl_weight)

    def _weighted(self, loss: Tensor, x: Inputs) -> Tensor:
        """Scale the loss so that these rows weigh no more than others.

        With several processes, `Replicas.average` does that itself.
        """
        parts = self._parts
        return loss if parts.replicas.size > 1 else loss * (count_rows(x) / parts.typical_rows)
