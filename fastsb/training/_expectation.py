"""Expectations over a model's structures: by sampling, or exactly where it can list them."""

from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import Enumerable, run_samples, sample, sample_in_chunks, unwrapped
from fastsb.training._likelihoods import Likelihood


def expected_nll(
    model: nn.Module, likelihood: Likelihood, x: Tensor, y: Tensor, num_samples: int
) -> Tensor:
    if not isinstance(mixture := unwrapped(model), Enumerable):
        return likelihood(run_samples(model, x, num_samples), y)
    each = torch.stack([likelihood(outputs, y) for outputs in mixture.components(x).split(1)])
    return (mixture.log_weights().exp() * each).sum()


class _Components(nn.Module):
    """Shows a mixture's components to `sample` as its draws."""

    def __init__(self, mixture: Enumerable) -> None:
        super().__init__()
        self.mixture = mixture

    def forward(self, x: Tensor, num_samples: int) -> Tensor:
        return self.mixture.components(x)


def predictive(
    model: nn.Module, likelihood: Likelihood, x: Tensor, num_samples: int, seed: int
) -> Any:
    if not isinstance(mixture := unwrapped(model), Enumerable):
        return likelihood.predictive(sample(model, x, num_samples, seed=seed))
    _checks.integer("num_samples", num_samples)
    log_weights = mixture.log_weights().detach()
    count, seed = len(log_weights), _checks.seed(seed)
    draws = sample_in_chunks(
        _Components(mixture), x, count, seed=seed, chunk_size=None, group=count
    )
    return likelihood.predictive(draws, log_weights)
