"""Likelihoods: how a model's draws (S, B, outputs) score against targets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical

from fastsb import _checks, _compat
from fastsb.functional import at_least_float32, gaussian_nll
from fastsb.nn import is_unmodified
from fastsb.training._data import as_tensor, check_finite
from fastsb.training._mixture import GaussianMixture

_LEAST_VARIANCE = 1e-24


def _float32_in_autocast(draws: Tensor) -> Tensor:
    """Autocast's half precision is for the model, and not for targets or probabilities."""
    return at_least_float32(draws) if _checks.autocasting(draws) else draws


class FusedLikelihood(NamedTuple):
    """A likelihood as `fastsb.functional.NetworkLoss` takes it."""

    name: str
    log_scale: Tensor | None = None
    # From a batch's targets to the operation's `y` and `weights`.
    unpack: Callable[[Tensor], tuple[Tensor, Tensor | None]] = lambda y: (y, None)


class Likelihood(nn.Module, ABC):
    def _as_fused(self) -> FusedLikelihood | None:
        """None where that might not do just what `forward` does."""
        return None

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        """For one draw: a proper score of each row, comparable between stages of training."""
        return -self.predictive(draws).log_prob(y)

    def _fit_to_error(self, mean: float) -> None:
        """Sets any parameter that the mean of held-out `_row_errors` tells better than training."""

    @abstractmethod
    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        """`y` in the form that `forward` takes, checked against the outputs in some `draws`."""

    @abstractmethod
    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        """The negative log-likelihood, averaged over samples and rows."""

    @abstractmethod
    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Any:
        """The mixture over the samples, even unless they have normalised `log_weights` (S,)."""


def _check_draws(draws: Tensor, log_weights: Tensor | None = None) -> None:
    _checks.floating("draws", draws)
    if draws.dim() != 3:
        raise ValueError(
            f"draws must have shape (samples, rows, outputs), got {tuple(draws.shape)}; "
            "the model must return (rows, outputs) for each sample"
        )
    if log_weights is not None:
        _checks.floating("log_weights", log_weights)
        _checks.shape("log_weights", log_weights, "(samples,)", (len(draws),))


class GaussianLikelihood(Likelihood):
    """Gaussian noise with a learned scale, which starts at `scale`: standardise the targets.

    A scale learned on the training rows gives poor intervals. A `fit` that searches for the depth
    ends with the scale of its held-out rows, and `calibrate` refits it on yours.
    """

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(math.log(_checks.positive("scale", scale))))

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        _check_draws(draws)
        y = check_finite(name, as_tensor(name, y).to(_float32_in_autocast(draws)))
        y = y[:, None] if y.dim() == 1 else y
        _checks.shape(name, y, "(rows, the model's outputs)", (len(y), draws.shape[2]))
        return y

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        _check_draws(draws)
        _checks.floating("y", y)
        y = y[:, None] if y.dim() == 1 else y
        _checks.shape("y", y, "(rows, outputs)", tuple(draws.shape[1:]))
        _checks.same_device("y", y, "draws", draws)
        _checks.same_device("the likelihood", self.log_scale, "draws", draws)
        return gaussian_nll(draws, y, self.log_scale)

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        return (at_least_float32(draws[0]) - y).square()

    @torch.no_grad()
    def _fit_to_error(self, mean: float) -> None:
        if self.log_scale.requires_grad and self.log_scale.dim() == 0:
            self.log_scale.fill_(0.5 * math.log(max(mean, _LEAST_VARIANCE)))

    def _as_fused(self) -> FusedLikelihood | None:
        plain = is_unmodified(self, GaussianLikelihood) and self.log_scale.dim() == 0
        plain = plain and not _compat.has_gradient_hooks(self.log_scale)
        return FusedLikelihood("gaussian", self.log_scale) if plain else None

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> GaussianMixture:
        _check_draws(draws, log_weights)
        draws = _float32_in_autocast(draws)
        scale = self.log_scale.detach().exp().to(draws)
        return GaussianMixture(draws.squeeze(2), scale, log_weights)

    @torch.no_grad()
    def calibrate(self, draws: Tensor, y: Any) -> None:
        """Sets the scale that best explains held-out `y`, given `fastsb.sample` of those rows."""
        _check_draws(draws)
        y = self._targets("y", y, draws := at_least_float32(draws))
        _checks.shape("y", y, "(rows, outputs)", tuple(draws.shape[1:]))
        _checks.integer("the number of held-out rows", len(y), 2)
        squares = (check_finite("draws", draws) - y).double() ** 2
        variance = squares.mean()
        for _ in range(100):  # EM, as the component that explains a row is latent
            variance = variance.clamp(min=_LEAST_VARIANCE)
            variance = (torch.softmax(-0.5 * squares / variance, 0) * squares).sum(0).mean()
        self.log_scale.copy_(0.5 * variance.clamp(min=_LEAST_VARIANCE).log())


class CategoricalLikelihood(Likelihood):
    """Classes numbered from 0, with the model's outputs as their logits."""

    def _targets(self, name: str, y: Any, draws: Tensor) -> Tensor:
        _check_draws(draws)
        y, classes = as_tensor(name, y).to(draws.device), draws.shape[2]
        y = y[:, 0] if y.shape[1:] == (1,) else y
        _checks.shape(name, y, "(rows,)", (len(y),))
        labels = y.long()
        wrong = (labels != y) | (labels < 0) | (labels >= classes)
        if bool(wrong.any()):
            row = int(wrong.nonzero()[0])
            raise ValueError(
                f"{name} must hold class numbers from 0 to {classes - 1}, got {y[row].item()} in "
                f"row {row}; give the model one output for each class"
            )
        return labels

    def forward(self, draws: Tensor, y: Tensor) -> Tensor:
        _check_draws(draws)
        _checks.tensor("y", y)
        _checks.shape("y", y, "(rows,)", (draws.shape[1],))
        return F.cross_entropy(draws.flatten(0, 1), y.expand(len(draws), -1).flatten())

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        """The Brier score. One confident mistake would outweigh all other rows' log losses."""
        return (at_least_float32(draws[0]).softmax(1) - F.one_hot(y, draws.shape[2])).square()

    def _as_fused(self) -> FusedLikelihood | None:
        return (
            FusedLikelihood("categorical") if is_unmodified(self, CategoricalLikelihood) else None
        )

    def predictive(self, draws: Tensor, log_weights: Tensor | None = None) -> Categorical:
        """Averages the samples' probabilities, never their logits."""
        _check_draws(draws, log_weights)
        each = _float32_in_autocast(draws).log_softmax(2)
        each = each if log_weights is None else each + log_weights.to(each)[:, None, None]
        return Categorical(logits=each.logsumexp(0), validate_args=False)
