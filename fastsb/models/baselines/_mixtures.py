"""The baselines that are a finite mixture of networks, which can be summed over exactly."""

import math

import torch
from torch import Tensor

import fastsb.functional as SF
from fastsb.functional import at_least_float32
from fastsb.models._network import ResidualNetwork
from fastsb.models.baselines._fixed import MaskPosterior
from fastsb.nn import Enumerable, VariationalModule, current_generator, uses_expectations


class FiniteMixture(Enumerable):
    """A mixture of a few networks. A call of the model draws one of them."""

    _has_plain_form = False

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        outputs, weights = self.components(x), self.log_weights()
        if uses_expectations(self, num_samples):
            weights = weights.exp()
        else:
            weights = SF.gumbel_softmax(
                weights, 1.0, num_samples=num_samples, hard=True, generator=current_generator()
            )
        return torch.tensordot(weights.to(outputs.dtype), outputs, 1)


class DUN(FiniteMixture, VariationalModule):
    """Antorán et al. (2020): one head at each depth 0..L, under a learned categorical q(depth)."""

    def __init__(self, network: ResidualNetwork) -> None:
        super().__init__()
        self.network = network
        self.depths = MaskPosterior(network.stack.weight, (network.stack.depth + 1,), logit=0.0)

    def reset_parameters(self) -> None:
        self.network.reset_parameters()
        self.depths.reset_parameters()

    def components(self, x: Tensor) -> Tensor:
        # The depths are one batch to the head: its batch norm then acts as it will in eval().
        states = self.network.stack.every_depth(self.network._stem(x))
        return self.network._read_out(states.flatten(0, 1)).unflatten(0, states.shape[:2])

    def log_weights(self) -> Tensor:
        return at_least_float32(self.depths.logit).log_softmax(0)

    def kl(self, weight: float) -> Tensor:
        """Return the weighted KL of q(depth) from the uniform prior."""
        log_q = self.log_weights()
        return weight * (log_q.exp() * (log_q + math.log(len(log_q)))).sum()
