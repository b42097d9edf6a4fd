"""The route of a model and a likelihood whose whole loss is one operation."""

import functools
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.functional import ChainLoss, NetworkLoss, draw_seed
from fastsb.kernels.arguments import ChainBatch
from fastsb.kernels.cpu import Workspace
from fastsb.kernels.network import Batch, BatchNorm, Network, Objective, Steps
from fastsb.nn import Fusable, GatedChain, as_gated_chain
from fastsb.training._likelihood import FusedLikelihood, Likelihood
from fastsb.training._steps import Block, GeneralStep, Losses, Scalar, Step, StepByStep, StepParts


class FusedLoss(NamedTuple):
    """`batch` makes the argument of `loss` from x, y, a generator and the KL's weight. It takes
    from the generator what the general route would."""

    loss: NetworkLoss | ChainLoss
    batch: Callable[[Tensor, Tensor, Any, Any], Any]

    def gradients(self) -> dict[Tensor, Tensor] | None:
        """Where the kernel, if there is one, leaves each parameter's gradient."""
        if (kernel := self.loss.kernel) is None:
            return None
        owner = self.loss if isinstance(self.loss, ChainLoss) else kernel
        return dict(zip(owner.parameters, kernel.gradients, strict=True))


def _of_network(net: Network, likelihood: FusedLikelihood, num_samples: int) -> FusedLoss:
    def batch(x: Tensor, y: Tensor, generator: torch.Generator, kl_weight: float) -> Batch:
        _checks.shape("x", x, "(rows, inputs)", (x.shape[0], net.inputs))
        return Batch(x, *likelihood.unpack(y), draw_seed(x, generator)[None], kl_weight)

    objective = Objective(
        likelihood.name, num_samples, likelihood.log_scale, likelihood.least_log_scale
    )
    return FusedLoss(NetworkLoss(net, objective), batch)


def _of_chain(chain: GatedChain) -> FusedLoss:
    def batch(x: Tensor, y: Tensor, generator: torch.Generator, kl_weight: float) -> ChainBatch:
        return ChainBatch(x.flatten(1), y, chain.draw(generator), kl_weight)

    return FusedLoss(ChainLoss(chain.operands()), batch)


def fuse(
    model: nn.Module, likelihood: Likelihood, num_samples: int, *, fewest_rows: int
) -> FusedLoss | None:
    """None for the general route, through the modules and autograd."""
    if (fused := likelihood._as_fused()) is None:
        return None
    net = model._as_network() if isinstance(model, Fusable) else as_gated_chain(model)
    if isinstance(net, GatedChain):
        return _of_chain(net) if (fused.name, num_samples) == ("categorical", 1) else None
    if net is None or (fewest_rows < 2 and any(isinstance(op, BatchNorm) for op in net.operations)):
        return None  # torch's batch norm refuses a single row.
    if fused.log_scale is not None and fused.log_scale.dtype is not next(model.parameters()).dtype:
        return None
    return _of_network(net, fused, num_samples)


class _KernelStep(StepByStep):
    """Calls the kernel and the optimiser, without autograd."""

    route = "fused"

    def __init__(self, parts: StepParts, fused: FusedLoss, update: Callable[[float], None]) -> None:
        super().__init__(parts)
        self._fused, self._update, self._workspace = fused, update, Workspace()

    def take_one(self, x: Tensor, y: Tensor, lr: float, kl_weight: float) -> tuple[Scalar, Scalar]:
        assert self._fused.loss.kernel is not None
        with self._workspace:
            nll, kl = self._fused.loss.kernel(
                self._fused.batch(x, y, self._parts.generators.for_layers, kl_weight)
            )
        if isfinite(nll + kl):
            self._update(lr)
        return nll + kl, kl


class _NetworkStep(Step):
    """Hands a whole block of steps to the kernel."""

    route, most_steps = "fused", 1 << 16

    def __init__(self, parts: StepParts, loss: NetworkLoss, likelihood: FusedLikelihood) -> None:
        self._parts, self._loss = parts, loss
        # An ensemble's targets are unpacked once, since every block has the same array.
        self._unpack = functools.lru_cache(1)(
            lambda y: [part if part is None else part.contiguous() for part in likelihood.unpack(y)]
        )

    def draw(self, sizes: Sequence[int]) -> Tensor:
        generator = self._parts.generators.for_layers
        return torch.randint(2**63 - 1, (len(sizes), 1), generator=generator, device="cpu")

    def take(self, block: Block) -> Losses:
        (y, weights), seeds = self._unpack(block.y), torch.cat(block.draws)  # type: ignore[arg-type]
        schedules = block.learning_rates, block.kl_weights
        steps = Steps(block.x, y, weights, block.rows, block.sizes, seeds, *schedules)
        terms = self._loss.train(steps, self._parts.optimizer, self._parts.held)
        return Losses([nll + kl for nll, kl in terms], terms[-1][1])


def fused_or_general_step(parts: StepParts) -> Step:
    """Return the fused step, or else the general one with the reason."""
    if not all(isinstance(part, Tensor) for part in parts.example):
        return GeneralStep(parts, "x or y is more than one tensor")
    if parts.fixed_norms:
        return GeneralStep(parts, "the batches are too small or too unlike for batch norm")
    rows = int(parts.typical_rows)
    if (fused := fuse(parts.model, parts.likelihood, parts.num_samples, fewest_rows=rows)) is None:
        return GeneralStep(parts, "the kernels do not have this model or likelihood")
    gradients = fused.gradients() if parts.replicas.size == 1 else None
    if update := parts.optimizer.bind(gradients) if gradients else None:
        if isinstance(fused.loss, NetworkLoss) and (likelihood := parts.likelihood._as_fused()):
            return _NetworkStep(parts, fused.loss, likelihood)
        return _KernelStep(parts, fused, update)
    return GeneralStep(
        parts,
        "a fused step needs one process, and float32 parameters on a CPU",
        lambda x, y, weight: fused.loss(fused.batch(x, y, parts.generators.for_layers, weight)),
    )
