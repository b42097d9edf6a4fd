"""The route of a model and a likelihood whose whole loss is one operation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.functional import ChainLoss, NetworkLoss, draw_seed
from fastsb.kernels.arguments import Batch, ChainBatch, Network, Objective
from fastsb.nn import Fusable, GatedChain, as_gated_chain
from fastsb.training._likelihood import FusedLikelihood, Likelihood


class FusedStep(NamedTuple):
    """`batch` makes the argument of `loss` from x, y, a generator and the KL's weight. It takes
    from the generator what the general route would."""

    loss: NetworkLoss | ChainLoss
    batch: Callable[[Tensor, Tensor, torch.Generator, float], Any]

    def gradients(self) -> dict[Tensor, Tensor] | None:
        """Where the kernel, if there is one, leaves each parameter's gradient."""
        if (kernel := self.loss.kernel) is None:
            return None
        return dict(zip(self.loss.parameters, kernel.gradients, strict=True))


def _of_network(net: Network, likelihood: FusedLikelihood, num_samples: int) -> FusedStep:
    def batch(x: Tensor, y: Tensor, generator: torch.Generator, kl_weight: float) -> Batch:
        _checks.shape("x", x, "(rows, inputs)", (x.shape[0], net.inputs))
        return Batch(x, *likelihood.unpack(y), draw_seed(x, generator), kl_weight)

    net = net._replace(parameters=net.parameters._replace(log_scale=likelihood.log_scale))
    return FusedStep(NetworkLoss(net, Objective(likelihood.name, num_samples)), batch)


def _of_chain(chain: GatedChain) -> FusedStep:
    def batch(x: Tensor, y: Tensor, generator: torch.Generator, kl_weight: float) -> ChainBatch:
        return ChainBatch(x.flatten(1), y, chain.draw(generator), kl_weight)

    return FusedStep(ChainLoss(chain.operands()), batch)


def fuse(
    model: nn.Module, likelihood: Likelihood, num_samples: int, *, fewest_rows: int
) -> FusedStep | None:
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
