"""Expectations over a model's structures: by sampling, or exactly where it can list them."""

from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import (
    Enumerable,
    Inputs,
    call,
    inference,
    rows_per_chunk,
    run_samples,
    sample_outputs,
    split_rows,
    unwrapped,
)
from fastsb.training._likelihood import Likelihood


def expected_nll(
    model: nn.Module, likelihood: Likelihood, x: Inputs, y: Inputs, num_samples: int
) -> Tensor:
    if not isinstance(mixture := unwrapped(model), Enumerable):
        return likelihood(run_samples(model, x, num_samples, likelihood._select), y)
    each = torch.stack([likelihood(outputs, y) for outputs in call(mixture.components, x).split(1)])
    return (mixture.log_weights().exp() * each).sum()


def predictive(
    model: nn.Module, likelihood: Likelihood, x: Inputs, num_samples: int, seed: int
) -> Any:
    if not isinstance(mixture := unwrapped(model), Enumerable):
        draws = sample_outputs(model, x, num_samples, seed=seed, select=likelihood._select)
        likelihood._check_model(model, x, draws)
        return likelihood.predictive(draws)
    _checks.integer("num_samples", num_samples)
    log_weights = mixture.log_weights().detach()
    with inference(mixture, torch.Generator().manual_seed(_checks.seed(seed))):
        chunks = split_rows(x, rows_per_chunk(x, len(log_weights)))
        draws = torch.cat([call(mixture.components, chunk) for chunk in chunks], 1)
    return likelihood.predictive(draws, log_weights)
