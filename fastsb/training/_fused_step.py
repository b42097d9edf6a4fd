"""The route of a model and a likelihood whose whole loss is one operation."""

import itertools
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.functional import ChainLoss, NetworkLoss, draw_seed
from fastsb.kernels.arguments import Batch, ChainBatch, Network, Objective
from fastsb.kernels.cpu import Workspace
from fastsb.nn import Fusable, GatedChain, as_gated_chain
from fastsb.training._likelihood import FusedLikelihood, Likelihood
from fastsb.training._steps import Block, GeneralStep, Losses, Scalar, Step, StepByStep, StepParts


class FusedLoss(NamedTuple):
    """`batch` makes the argument of `loss` from x, y, a generator and the KL's weight. It takes
    from the generator what the general route would. A network's also takes a seed in its place."""

    loss: NetworkLoss | ChainLoss
    batch: Callable[[Tensor, Tensor, Any, Any], Any]

    def gradients(self) -> dict[Tensor, Tensor] | None:
        """Where the kernel, if there is one, leaves each parameter's gradient."""
        if (kernel := self.loss.kernel) is None:
            return None
        return dict(zip(self.loss.parameters, kernel.gradients, strict=True))


def _of_network(net: Network, likelihood: FusedLikelihood, num_samples: int) -> FusedLoss:
    def batch(x: Tensor, y: Tensor, source: torch.Generator | Tensor, kl_weight: float) -> Batch:
        _checks.shape("x", x, "(rows, inputs)", (x.shape[0], net.inputs))
        seed = source if isinstance(source, Tensor) else draw_seed(x, source)
        return Batch(x, *likelihood.unpack(y), seed, kl_weight)

    net = net._replace(parameters=net.parameters._replace(log_scale=likelihood.log_scale))
    return FusedLoss(NetworkLoss(net, Objective(likelihood.name, num_samples)), batch)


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
    if net is None or (net.input_stats and fewest_rows < 2):  # which torch's batch norm refuses
        return None
    if fused.log_scale is not None and fused.log_scale.dtype is not net.parameters.log_a.dtype:
        return None
    return _of_network(net, fused, num_samples)


class _KernelStep(StepByStep):
    """Calls the kernel and the optimiser, without autograd."""

    route = "fused"

    def __init__(self, parts: StepParts, fused: FusedLoss, update: Callable[[float], None]) -> None:
        super().__init__(parts)
        self._fused, self._update, self._workspace = fused, update, Workspace()

    def _randomness(self) -> torch.Generator | Tensor:
        return self._parts.generators.for_layers

    def take_one(self, x: Tensor, y: Tensor, lr: float, kl_weight: float) -> tuple[Scalar, Scalar]:
        assert self._fused.loss.kernel is not None
        with self._workspace:
            nll, kl = self._fused.loss.kernel(
                self._fused.batch(x, y, self._randomness(), kl_weight)
            )
        if isfinite(nll + kl):
            self._update(lr)
        return nll + kl, kl


class _NetworkStep(_KernelStep):
    most_steps = 1 << 16

    def draw(self, sizes: Sequence[int]) -> Tensor:
        generator = self._parts.generators.for_layers
        return torch.randint(2**63 - 1, (len(sizes),), generator=generator, device="cpu")

    def _randomness(self) -> Tensor:
        return next(self._seeds)

    def take(self, block: Block) -> Losses:
        self._seeds = itertools.chain(*block.draws)  # type: ignore[arg-type]
        return super().take(block)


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
        kind = _NetworkStep if isinstance(fused.loss, NetworkLoss) else _KernelStep
        return kind(parts, fused, update)
    return GeneralStep(
        parts,
        "a fused step needs one process, and float32 parameters on a CPU",
        lambda x, y, weight: fused.loss(fused.batch(x, y, parts.generators.for_layers, weight)),
    )
