"""The predictive distribution of a regression."""

import math
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks


class GaussianMixture:
    """For each row, a mixture of Normal(means[s], scale) over the sampled structures.

    `means` is (S, B), or (S, B, T) for T targets; results have the shape of `means[0]`, and
    describe each target by itself. The mixture is even unless it has normalised `log_weights` (S,).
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
        return self._average(self.means)

    @property
    def stddev(self) -> Tensor:
        """The spread of the structures and the noise together."""
        return (self._average((self.means - self.mean) ** 2) + self.scale**2).sqrt()

    def _standardise(self, y: Any) -> Tensor:
        y = torch.as_tensor(y, dtype=self.means.dtype, device=self.means.device)
        shape = tuple(self.means.shape[1:])
        y = y.squeeze(-1) if y.shape == (*shape, 1) else y
        _checks.shape("y", y, "mean.shape", shape)
        return (y - self.means) / self.scale

    def log_prob(self, y: Any) -> Tensor:
        shares = -math.log(len(self.means)) if self._log_weights is None else self._log_weights
        density = torch.logsumexp(shares - 0.5 * self._standardise(y) ** 2, 0)
        return density - self.scale.log() - 0.5 * math.log(2 * math.pi)

    def cdf(self, y: Any) -> Tensor:
        return self._average(torch.special.ndtr(self._standardise(y)))

    def _quantile(self, level: float) -> Tensor:
        # It lies between the extreme components' own quantiles.
        offset = self.scale * float(torch.special.ndtri(torch.tensor(level, dtype=torch.float64)))
        low, high = self.means.amin(0) + offset, self.means.amax(0) + offset
        for _ in range(30):
            middle = (low + high) / 2
            below = self.cdf(middle) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return (low + high) / 2

    def interval(self, confidence_level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval."""
        level = _checks.number("confidence_level", confidence_level, 0.0, 1.0)
        return self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)
