"""Predictive distributions are mixtures over a model's sampled structures. This is what they share.

The mutual information between the target and the structure is the mixture's entropy less the mean
entropy of its components. It is in nats, and high where the structures disagree.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.nn import Inputs

if TYPE_CHECKING:
    from fastsb.training._likelihood import Likelihood

# Rows are reduced in blocks of about this many values, so that temporaries stay in the cache.
_VALUES_PER_BLOCK = 1 << 17


def rows_per_block(values_per_row: int, like: Tensor) -> int:
    return max((1 if like.is_cpu else 64) * _VALUES_PER_BLOCK // max(values_per_row, 1), 1)


def log_shares(log_weights: Tensor | None, like: Tensor) -> Tensor:
    """Return the log weights as (S, 1, ...), for values `like` that have the samples first."""
    if log_weights is None:
        log_weights = like.new_full(like.shape[:1], -math.log(len(like)))
    return log_weights.to(like).view(-1, *[1] * (like.dim() - 1))


def targets_like(y: Inputs, mean: Tensor) -> Tensor:
    y = torch.as_tensor(y, dtype=mean.dtype, device=mean.device)
    y = y.squeeze(-1) if y.shape == (*mean.shape, 1) else y
    _checks.shape("y", y, "mean.shape", tuple(mean.shape))
    return y


class Mixture:
    """What `predict` returns for a likelihood of your own.

    Attributes:
        draws: The model's outputs, as from `fastsb.sample`.
    """

    def __init__(
        self, draws: Inputs, likelihood: "Likelihood", log_weights: Tensor | None = None
    ) -> None:
        self.draws, self._likelihood, self._log_weights = draws, likelihood, log_weights

    @torch.no_grad()
    def log_prob(self, y: Inputs) -> Tensor:
        """Return the logarithm (B,) of each row's likelihood, averaged over the draws."""
        y = self._likelihood._targets("y", y, self.draws)
        log_probs = self._likelihood._log_probs(self.draws, y)
        return (log_probs + log_shares(self._log_weights, log_probs)).logsumexp(0)
