"""Predictive distributions: mixtures over a model's sampled structures.

The mutual information between the target and the structure is the mixture's entropy less the mean
entropy of its components. It is in nats, and high where the structures disagree.
"""

import math
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from fastsb import _checks
from fastsb.functional import at_least_float32

_NODES = 24  # of the Gauss-Hermite rule for a Gaussian mixture's entropy


def normal_log_prob(standardised: Tensor, log_scale: Tensor | float) -> Tensor:
    return -0.5 * standardised**2 - log_scale - 0.5 * math.log(2 * math.pi)


def _log_shares(log_weights: Tensor | None, like: Tensor) -> Tensor:
    """(S, 1, ...), for values `like` that have the samples first."""
    even = log_weights is None
    shares = like.new_full(like.shape[:1], -math.log(len(like))) if even else log_weights.to(like)  # type: ignore[union-attr]
    return shares.view(-1, *[1] * (like.dim() - 1))


def _mix_classes(each: Tensor, log_weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """From log probabilities (S, ..., classes): the mixture's, and its mutual information."""
    shares = _log_shares(log_weights, each)
    mixed = (each + shares).logsumexp(0)
    # As the mean KL from a component to the mixture, where two entropies would cancel.
    terms = (each + shares).exp() * (each - mixed)
    return mixed, torch.where(each == -math.inf, 0, terms).sum((0, -1)).clamp(min=0)


class Mixture:
    """What `predict` returns for a likelihood of your own.

    Attributes:
        draws: The model's outputs, as from `fastsb.sample`.
    """

    def __init__(self, draws: Any, likelihood: Any, log_weights: Tensor | None = None) -> None:
        self.draws, self._likelihood, self._log_weights = draws, likelihood, log_weights

    @torch.no_grad()
    def log_prob(self, y: Any) -> Tensor:
        """(B,): the logarithm of each row's likelihood, averaged over the draws."""
        y = self._likelihood._targets("y", y, self.draws)
        each = self._likelihood._log_probs(self.draws, y)
        return (each + _log_shares(self._log_weights, each)).logsumexp(0)


class CategoricalMixture(Categorical):
    """A `torch.distributions.Categorical`, with its `probs`, `log_prob` and `entropy()`."""

    _information: Tensor

    @classmethod
    def _of_draws(cls, logits: Tensor, log_weights: Tensor | None) -> Self:
        mixed, information = _mix_classes(logits.log_softmax(2), log_weights)
        result = cls(logits=mixed, validate_args=False)
        result._information = information
        return result

    def mutual_information(self) -> Tensor:
        """(B,): the part of the entropy that comes from the structures' disagreement."""
        return self._information


class BernoulliMixture(Bernoulli):
    """A `torch.distributions.Bernoulli` for each label: (B, labels), or (B,) for one."""

    _information: Tensor

    @classmethod
    def _of_draws(cls, logits: Tensor, log_weights: Tensor | None) -> Self:
        each = F.logsigmoid(torch.stack([-logits, logits], -1))
        mixed, information = _mix_classes(each, log_weights)
        result = cls(logits=mixed[..., 1] - mixed[..., 0], validate_args=False)
        result._information = information
        return result

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(_like_mean(value, self.logits))

    def mutual_information(self) -> Tensor:
        """For each label, the part of the entropy that comes from the structures' disagreement."""
        return self._information


def _like_mean(y: Any, mean: Tensor) -> Tensor:
    y = torch.as_tensor(y, dtype=mean.dtype, device=mean.device)
    y = y.squeeze(-1) if y.shape == (*mean.shape, 1) else y
    _checks.shape("y", y, "mean.shape", tuple(mean.shape))
    return y


class GaussianMixture:
    """For each row, a mixture of Normal(means[s], scale) over the sampled structures.

    `means` is (S, B), or (S, B, T) for T targets, and `scale` broadcasts to it. Results have the
    shape of `means[0]`, and describe each target by itself. The mixture is even unless it has
    normalised `log_weights` (S,).
    """

    def __init__(self, means: Tensor, scale: Tensor, log_weights: Tensor | None = None) -> None:
        self.means, self.scale, self._log_weights = means, scale, None
        if log_weights is not None:
            self._log_weights = log_weights.to(means).view(-1, *[1] * (means.dim() - 1))

    def _average(self, values: Tensor) -> Tensor:
        if self._log_weights is None:
            return values.mean(0)
        return (self._log_weights.exp() * values).sum(0)

    @property
    def mean(self) -> Tensor:
        """The prediction: the structures' average."""
        return self._average(self.means)

    @property
    def stddev(self) -> Tensor:
        """The spread of the structures and the noise together."""
        return self._average((self.means - self.mean) ** 2 + self.scale**2).sqrt()

    def _standardise(self, y: Any) -> Tensor:
        return (_like_mean(y, self.means[0]) - self.means) / self.scale

    def log_prob(self, y: Any) -> Tensor:
        """The logarithm of the mixture's density at y."""
        each = normal_log_prob(self._standardise(y), self.scale.log())
        return (each + _log_shares(self._log_weights, each)).logsumexp(0)

    def mutual_information(self) -> Tensor:
        """The part of the entropy that comes from the structures' disagreement.

        It is found by quadrature, in a time that grows with the square of the number of samples.
        """
        means = at_least_float32(self.means)
        scales, shares = (
            self.scale.to(means).expand_as(means),
            _log_shares(self._log_weights, means),
        )
        nodes, weights = (means.new_tensor(v) for v in np.polynomial.hermite_e.hermegauss(_NODES))
        logs, divergences = scales.log(), torch.zeros_like(means)
        for s in range(len(means)):
            for node, weight in zip(nodes, weights / weights.sum(), strict=True):
                z = (means[s] - means + node * scales[s]) / scales
                log_ratios = shares + logs[s] - logs + 0.5 * (node**2 - z**2)
                divergences[s] -= weight * log_ratios.logsumexp(0)
        return self._average(divergences).clamp(min=0).to(self.means.dtype)

    def entropy(self) -> Tensor:
        """The differential entropy."""
        own = self.scale.log().expand_as(self.means) + 0.5 * math.log(2 * math.pi * math.e)
        return self._average(own) + self.mutual_information()

    def cdf(self, y: Any) -> Tensor:
        """The probability that the target is at most y."""
        return self._average(torch.special.ndtr(self._standardise(y)))

    def _quantile(self, level: float) -> Tensor:
        # It lies between the extreme components' own quantiles.
        offset = self.scale * float(torch.special.ndtri(torch.tensor(level, dtype=torch.float64)))
        low, high = (self.means + offset).amin(0), (self.means + offset).amax(0)
        for _ in range(30):
            middle = (low + high) / 2
            below = self.cdf(middle) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return (low + high) / 2

    def interval(self, confidence_level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval."""
        level = _checks.number("confidence_level", confidence_level, 0.0, 1.0)
        return self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)
