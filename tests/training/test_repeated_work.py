"""Calls whose results are known are left out, and no others."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastsb
from fastsb.nn import Sampler, _sampler, inference, run_samples
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    GaussianMixture,
    HeteroscedasticLikelihood,
    fit,
    predict,
)

_GENERATOR = np.random.default_rng(0)


def counted(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def plain():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 1))


def with_stack(outputs=1, **options):
    """Its sticks are nearly binary, so that many samples are equal."""
    stack = fastsb.nn.AdaptiveDepthMLP(6, 3, norm=False, **options)
    stack.sticks.log_a.data = (1e-4 * torch.tensor([3 / 4, 2 / 3, 1 / 2])).log()
    stack.sticks.log_b.data = (1e-4 * torch.tensor([1 / 4, 1 / 3, 1 / 2])).log()
    nn.init.normal_(stack.weight, std=0.5)
    return nn.Sequential(nn.Linear(3, 6), stack, nn.Linear(6, outputs))


def separate_calls(model, x, samples, seed=0):
    with inference(model, torch.Generator().manual_seed(seed)):
        return run_samples(model, x, samples)


def test_a_model_that_draws_nothing_runs_once():
    net, x, shapes = plain(), torch.randn(32, 3), []
    calls, likelihood = counted(net[0]), GaussianLikelihood()
    likelihood.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    fit(net, likelihood, x, x[:, 0], epochs=10)
    assert len(calls) == 12  # A trial and one comparison come on top of the steps.
    assert net[1].num_batches_tracked == 10
    assert shapes == [(5, 32, 1)] * 10
    calls.clear()
    assert predict(net, likelihood, x).means.shape == (100, 32)
    assert len(calls) == 2
    assert_close(fastsb.sample(net, x, 300), net(x).expand(300, -1, -1))


def test_its_training_is_that_of_one_sample():
    x = torch.randn(32, 3)
    nets = [net := plain(), copy.deepcopy(net)]
    for net, samples in zip(nets, (1, 5), strict=True):
        counted(net[0])
        fit(net, GaussianLikelihood(), x, x[:, 0], epochs=3, num_samples=samples, seed=0)
    assert_close(nets[0].state_dict(), nets[1].state_dict(), rtol=0, atol=0)


class RarelyChanges(nn.Module):
    """Two of its calls are nearly always equal, although it draws in each."""

    def __init__(self, draw):
        super().__init__()
        self.layers, self.draw, self.calls = plain(), draw, 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x) + (self.draw() > 1e9)


def from_torch_generator():
    generator = torch.Generator()
    return lambda: torch.rand((), generator=generator)


SOURCES = {
    "torch": lambda: lambda: torch.rand(()),
    "numpy": lambda: np.random.randn,
    "python": lambda: lambda: random.gauss(0, 1),
    "torch's own": from_torch_generator,
    "numpy's own": lambda: np.random.RandomState(0).rand,
    "python's own": lambda: random.Random(0).random,
    "a global": lambda: lambda: _GENERATOR.random(),
    "a new one": lambda: lambda: np.random.default_rng().random(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_model_that_draws_gets_all_its_samples(source):
    net, x = RarelyChanges(SOURCES[source]()), torch.randn(8, 3)
    fastsb.sample(net, x, 7)
    assert net.calls == 7
    fit(net, GaussianLikelihood(), x, x[:, 0], epochs=2)
    assert net.layers[1].num_batches_tracked == 10


def test_a_model_with_a_state_gets_all_its_samples():
    net, x = plain(), torch.randn(8, 3)
    calls = counted(net)
    net.register_forward_hook(lambda module, inputs, output: output + len(calls))
    assert_close(fastsb.sample(net, x, 4).diff(dim=0), torch.ones(3, 8, 1))
    assert len(Sampler(net).in_training(x, 4)) == 4


def test_a_model_may_start_to_draw_later():
    net, x = RarelyChanges(lambda: 0), torch.randn(8, 3)
    sampler = Sampler(net)
    assert len(sampler.in_training(x, 5)) == 1
    net.register_forward_hook(lambda module, inputs, output: output + torch.rand(()))
    assert len(sampler.in_training(x, 5)) == 5


def test_equal_structures_run_once():
    net, x = with_stack(), torch.randn(9, 3)
    expected, calls = separate_calls(net, x, 50), counted(net[1])
    assert torch.equal(fastsb.sample(net, x, 50, seed=0), expected)
    assert len(calls) == len(expected.unique(dim=0)) + 1 == 5


class Branches(nn.Module):
    """The first stack's outputs decide whether the second draws."""

    def __init__(self):
        super().__init__()
        self.first, self.second = with_stack(3), with_stack(3)

    def forward(self, x):
        h = self.first(x)
        return self.second(h)[:, :1] if int(h.sum() * 1000) % 2 else h[:, :1]


def test_the_draws_may_depend_on_the_data(monkeypatch):
    monkeypatch.setattr(fastsb.nn._draws, "_ROWS_PER_CHUNK", 1)
    net, x = Branches(), torch.randn(150, 3)
    expected = torch.cat([separate_calls(net, rows, 20) for rows in x.split(64)], 1)
    assert torch.equal(
        predict(net, GaussianLikelihood(), x, num_samples=20).means, expected[..., 0]
    )


LIKELIHOODS = (
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    CategoricalLikelihood,
    BernoulliLikelihood,
)


@pytest.mark.parametrize("kind", LIKELIHOODS)
@pytest.mark.parametrize("outputs", [2, 40])
@pytest.mark.parametrize("hooked", [False, True])
def test_blocks_and_parts_give_the_mixture_of_all_the_draws(kind, outputs, hooked, monkeypatch):
    monkeypatch.setattr(fastsb.nn._draws, "_ROWS_PER_CHUNK", 1)
    monkeypatch.setattr(_sampler, "VALUES_PER_PART", 64 * outputs * 3)
    net, likelihood, x = with_stack(outputs), kind(), torch.randn(70, 3)
    expected = likelihood.predictive(separate_calls(net, x, 12))
    if hooked:
        counted(net)
    got = predict(net, likelihood, x, num_samples=12)
    y = torch.ones(70).long() if kind is CategoricalLikelihood else torch.ones_like(got.mean)
    results = {"log_prob": (y,), "entropy": (), "mutual_information": ()}
    if isinstance(got, GaussianMixture):
        results |= {"cdf": (y,), "interval": ()}
        assert_close((got.mean, got.stddev), (expected.mean, expected.stddev))
    for name, arguments in results.items():
        values = (getattr(mixture, name)(*arguments) for mixture in (got, expected))
        assert_close(*values, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", LIKELIHOODS[:2])
def test_a_merged_mixture_has_a_mean_for_each_sample(kind):
    net, likelihood, x = with_stack(2), kind(), torch.randn(500, 3)
    got, expected = predict(net, likelihood, x), likelihood.predictive(separate_calls(net, x, 100))
    assert len(pickle.dumps(got)) < expected.means.nbytes / 4
    assert_close((got.means, got.scale), (expected.means, expected.scale))
    got.means += 3
    assert_close(got.mean, expected.mean + 3)


@pytest.mark.parametrize("spread", [0.01, 1, 5, 300])
def test_the_entropy_of_a_gaussian_mixture(spread):
    means, scales = spread * torch.randn(4, 6), torch.rand(4, 6) + 0.5
    y = torch.linspace(-4 * spread - 12, 4 * spread + 12, 40_001, dtype=torch.float64)
    normals = torch.distributions.Normal(means.double(), scales.double())
    density = normals.log_prob(y[:, None, None]).exp().mean(1)
    expected = torch.special.entr(density).sum(0) * (y[1] - y[0])
    assert_close(GaussianMixture(means, scales).entropy(), expected.float(), rtol=0, atol=2e-4)
