"""The route of a model and a likelihood whose whole loss is one operation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb.functional import NetworkLoss, draw_seed
from fastsb.kernels.arguments import Batch, Objective
from fastsb.nn import Fusable
from fastsb.training._likelihoods import FusedLikelihood, Likelihood


class FusedStep(NamedTuple):
    loss: NetworkLoss
    likelihood: FusedLikelihood

    def batch(self, x: Tensor, y: Tensor, generator: torch.Generator, kl_weight: float) -> Batch:
        """It takes from the generator what the model's `forward` would."""
        return Batch(x, *self.likelihood.unpack(y), draw_seed(x, generator), kl_weight)

    def gradients(self) -> dict[Tensor, Tensor] | None:
        """Where the kernel, if there is one, leaves each parameter's gradient."""
        if (kernel := self.loss.kernel) is None:
            return None
        parameters = self.loss.net.parameters.tensors()
        return dict(zip(parameters, kernel.gradients.tensors(), strict=True))


def fuse(
    model: nn.Module, likelihood: Likelihood, num_samples: int, *, fewest_rows: int
) -> FusedStep | None:
    """None for the general route, through the modules and autograd."""
    if not isinstance(model, Fusable) or (fused := likelihood._as_fused()) is None:
        return None
    net = model._as_network()
    if net is None or (net.input_stats and fewest_rows < 2):  # which torch's batch norm refuses
        return None
    if fused.log_scale is not None and fused.log_scale.dtype is not net.parameters.log_a.dtype:
        return None
    net = net._replace(parameters=net.parameters._replace(log_scale=fused.log_scale))
    return FusedStep(NetworkLoss(net, Objective(fused.name, num_samples)), fused)
