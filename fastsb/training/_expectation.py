"""Expectations over a model's structures: by sampling, or exactly where it can list them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Predictive
from fastsb.nn import (
    Draws,
    Enumerable,
    Inputs,
    SampledRows,
    Sampler,
    call,
    count_rows,
    inference,
    is_builtin,
    members_of,
    rows_per_chunk,
    sampling,
    split_rows,
    unwrapped,
)
from fastsb.training._likelihood import Likelihood


class ExpectedNLL:
    """The negative log-likelihood of a batch, averaged over the model's structures.

    A run builds it once, since it learns which of the model's work need not be repeated.
    """

    def __init__(self, model: nn.Module, likelihood: Likelihood, num_samples: int) -> None:
        self._sampler = Sampler(model, likelihood._select)
        self._model, self._likelihood, self._num_samples = unwrapped(model), likelihood, num_samples

    def __call__(self, x: Inputs, y: Inputs) -> Tensor:
        model, likelihood, samples = self._model, self._likelihood, self._num_samples
        if isinstance(model, Enumerable):
            losses = [likelihood(outputs, y) for outputs in call(model.components, x).split(1)]
            return (model.log_weights().exp() * torch.stack(losses)).sum()
        draws = self._sampler.in_training(x, samples)
        if count_rows(draws) < samples and not is_builtin(likelihood):
            draws = Draws(draws, [0] * samples).expanded()  # The user's code sees every sample.
        return likelihood(draws, y)


@contextmanager
def _enumerating(model: Enumerable, x: Inputs, count: int, seed: int) -> Iterator[SampledRows]:
    chunks = split_rows(x, rows_per_chunk(x, count))
    blocks = ([Draws(call(model.components, chunk), range(count))] for chunk in chunks)
    with inference(model, torch.Generator().manual_seed(_checks.seed(seed))):
        yield SampledRows(count_rows(x), blocks)


def predictive(
    model: nn.Module, likelihood: Likelihood, x: Inputs, num_samples: int, seed: int
) -> Predictive:
    if isinstance(mixture := unwrapped(model), Enumerable):
        _checks.integer("num_samples", num_samples)
        log_weights = mixture.log_weights().detach()
        with _enumerating(mixture, x, len(log_weights), seed) as sampled:
            finish = likelihood._reduce(sampled, log_weights)
        return finish()

    def checked(block: Iterator[Draws]) -> Iterator[Draws]:
        first = next(block)
        likelihood._check_model(model, x, first.components)
        yield first
        yield from block

    members = len(members_of(model))  # Each member must have the same weight.
    num_samples = members * math.ceil(_checks.integer("num_samples", num_samples) / members)
    with sampling(model, x, num_samples, seed=seed, select=likelihood._select) as sampled:
        blocks = (block if i else checked(iter(block)) for i, block in enumerate(sampled.blocks))
        finish = likelihood._reduce(sampled._replace(blocks=blocks), None)
    return finish()
