"""What the training loop minimises for an ensemble: each member's loss on the rows it may see."""

from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.estimators._ensemble import MEMBERS
from fastsb.estimators._folds import PAIRS
from fastsb.training._likelihoods import Likelihood


class Loss(Likelihood):
    """Draws are (S, B, members, outputs), and y is `Folds.packed`."""

    def __init__(self) -> None:
        super().__init__()
        self._shares = torch.ones(len(PAIRS), MEMBERS).scatter_(1, PAIRS, 0) / (MEMBERS - 2)

    @abstractmethod
    def _terms(self, draws: Tensor, target: Tensor) -> Tensor:
        """The negative log-likelihoods (S, B, members), for a target (B, 1)."""

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        return y

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        target, weight, pair = y.split(1, 1)
        shares = self._shares[pair[:, 0].long()] * (weight / (len(y) * len(draws)))
        return (self._terms(draws, target) * shares).sum()

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Any:
        raise TypeError("an ensemble is scored on its own held-out rows; pass no validation")


class MeanLoss(Loss):
    """Gaussian, with a learned scale that sets the balance against the sticks' KL."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def _terms(self, draws: Tensor, target: Tensor) -> Tensor:
        log_scale = self.log_scale.clamp(min=-10)
        return (draws.squeeze(3) - target).square() * (0.5 * (-2 * log_scale).exp()) + log_scale


class ScaleLoss(Loss):
    """The output is the log scale of a residual, as a Student t with 4 degrees of freedom."""

    def _terms(self, draws: Tensor, target: Tensor) -> Tensor:
        log_scale = draws.squeeze(3)
        return log_scale + 2.5 * F.softplus(2 * ((target.abs() / 2 + 1e-4).log() - log_scale))


class ClassLoss(Loss):
    def _terms(self, draws: Tensor, target: Tensor) -> Tensor:
        labels = target.long()[..., None].expand(*draws.shape[:3], 1)
        return -draws.log_softmax(3).gather(3, labels).squeeze(3)
