"""What the training loop minimises for an ensemble: each member's loss on the rows it may see."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.estimators._folds import PAIRS
from fastsb.estimators._network import MEMBERS
from fastsb.training import GaussianLikelihood, Likelihood

_LEAST_LOG_SCALE = -10.0  # a constant target would drive a learned scale to zero


class OutOfFoldLikelihood(Likelihood):
    """Draws are (S, B, members, outputs), and y is `Folds.packed`. Each pair of a row and a member
    is one row of `base`, with no weight if the row is held out from the member."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base.float()
        self._shares = torch.ones(len(PAIRS), MEMBERS).float().scatter_(1, PAIRS, 0) / (MEMBERS - 2)

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        return y

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.base, GaussianLikelihood):
            self.base.log_scale.data.clamp_(min=_LEAST_LOG_SCALE)
        target, weight, pair = y.unbind(1)
        weights = (self._shares[pair.long()] * (weight / len(y))[:, None]).flatten()
        return self.base._weighted_sum(
            draws.flatten(1, 2), target.repeat_interleave(MEMBERS), weights
        )

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Any:
        raise TypeError("an ensemble is scored on its own held-out rows; pass no validation")


class ResidualScaleLoss(nn.Module):
    """The output is the log scale of a residual, as a Student t with 4 degrees of freedom."""

    def _weighted_sum(self, draws: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        log_scale = draws.squeeze(2)
        terms = log_scale + 2.5 * F.softplus(2 * ((y.abs() / 2 + 1e-4).log() - log_scale))
        return (terms * weights).sum() / len(draws)
