"""Entropy, mutual information, temperature scaling, calibration, and the cap on the keep rate."""

import math

import pytest
import torch
from torch.distributions import Bernoulli, Categorical

import fastsb
from fastsb.models import MLP
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianMixture,
    expected_calibration_error,
    fit,
    predict,
)


@pytest.mark.parametrize("weights", [None, torch.tensor([0.1, 0.2, 0.7])])
@pytest.mark.parametrize(
    ("likelihood", "kind"),
    [(CategoricalLikelihood(), Categorical), (BernoulliLikelihood(), Bernoulli)],
)
def test_mutual_information_is_the_entropy_less_that_of_the_draws(likelihood, kind, weights):
    draws = 3 * torch.randn(3, 20, 4)
    predicted = likelihood.predictive(draws, None if weights is None else weights.log())
    shares, each = torch.ones(3) / 3 if weights is None else weights, kind(logits=draws)
    mixed = kind(torch.tensordot(shares, each.probs, 1))
    torch.testing.assert_close(predicted.entropy(), mixed.entropy())
    expected = mixed.entropy() - torch.tensordot(shares, each.entropy(), 1)
    torch.testing.assert_close(predicted.mutual_information(), expected)


def test_a_class_that_is_ruled_out():
    draws = torch.tensor([[[0, -math.inf, -math.inf]], [[-math.inf, 0, -math.inf]]])
    assert CategoricalLikelihood().predictive(draws).mutual_information() == pytest.approx(
        math.log(2)
    )


def test_a_gaussian_mixture_against_integration():
    means = torch.tensor([[0.0, 0.0, 0.0], [0.0, 1.5, 40.0]], dtype=torch.float64)
    mixture = GaussianMixture(means, torch.tensor([[1.0], [1.0]], dtype=torch.float64))
    assert mixture.mutual_information()[::2].tolist() == pytest.approx([0, math.log(2)], abs=1e-9)
    mixture.scale[1] = 1.5
    grid = torch.linspace(-15, 55, 1401, dtype=torch.float64)
    density = torch.stack([mixture.log_prob(value.expand(3)) for value in grid]).exp()
    expected = torch.trapezoid(torch.special.entr(density), grid, dim=0)
    torch.testing.assert_close(mixture.entropy(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "kind"), [(CategoricalLikelihood, Categorical), (BernoulliLikelihood, Bernoulli)]
)
def test_temperature_scaling_finds_the_temperature_and_is_stored(make, kind, tmp_path):
    logits, likelihood = 2 * torch.randn(5000, 4), make()
    y, draws = kind(logits=logits).sample(), 3 * logits[None]
    before = expected_calibration_error(likelihood.predictive(draws), y)
    assert likelihood.state_dict() == {}
    likelihood.calibrate(draws, y)
    assert likelihood.temperature == pytest.approx(3, rel=0.05)
    assert expected_calibration_error(likelihood.predictive(draws), y) < 0.03 < 0.1 < before
    (copy := make()).load_state_dict(likelihood.state_dict())
    fastsb.save(likelihood, path := tmp_path / "likelihood")
    for other in (copy, fastsb.load(path), fastsb.load(path, into=make())):
        assert other.temperature == likelihood.temperature
    copy.load_state_dict({})
    assert copy.temperature == 1


@pytest.mark.parametrize("outputs", [3, 40])
@pytest.mark.parametrize("make", [CategoricalLikelihood, BernoulliLikelihood])
def test_the_temperature_is_the_best_for_the_predicted_mixture(make, outputs):
    logits, likelihood = torch.randn(2000, outputs), make()
    y = logits.sigmoid() if make is BernoulliLikelihood else Categorical(logits=logits).sample()
    draws = 2 * logits + torch.randn(6, 2000, outputs)
    likelihood.calibrate(draws, y)
    nearby = [make(likelihood.temperature * factor) for factor in (0.99, 1, 1.01)]
    scores = [each.predictive(draws.double()).log_prob(y).sum() for each in nearby]
    assert torch.stack(scores).argmax() == 1


def test_the_calibration_error_of_plain_probabilities():
    p, y = torch.randn(200, 3).softmax(1), torch.randint(3, (200,))
    confidence, guess = p.double().max(1)
    gaps, bins = (guess == y).double() - confidence, (15 * confidence).ceil()
    expected = sum(gaps[bins == number].sum().abs() for number in bins.unique()) / len(y)
    assert expected_calibration_error(p.numpy(), y) == pytest.approx(float(expected))
    assert expected_calibration_error([[0.9, 0.1]] * 4, [0, 0, 0, 1]) == pytest.approx(0.15)
    with pytest.raises(ValueError, match="take the softmax of logits"):
        expected_calibration_error(p.log(), y)
    with pytest.raises(ValueError, match="y must have shape"):
        expected_calibration_error(p, y[:5])


def test_the_reliability_of_intervals(tmp_path):
    y = torch.randn(5000)
    right, narrow = (GaussianMixture(torch.zeros(1, 5000), torch.tensor(s)) for s in (1.0, 0.5))
    assert expected_calibration_error(right, y) < 0.02
    line = fastsb.plot_reliability(narrow, y, tmp_path / "plot.png").axes[0].lines[1]
    assert (line.get_xdata()[17], line.get_ydata()[17]) == pytest.approx((0.9, 0.589), abs=0.02)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert fastsb.plot_reliability([[0.9, 0.1]], [0]).axes[0].get_title() == "ECE 10.00%"


def test_the_cap_multiplies_every_keep_rate(backend):
    sticks = fastsb.nn.AdaptiveDepthMLP(50, 4, max_keep_rate=0.6).sticks.eval()
    uncapped = fastsb.nn.AdaptiveDepthMLP(50, 4).sticks
    torch.testing.assert_close(sticks.keep_rates(), 0.6 * uncapped.keep_rates())
    torch.testing.assert_close(sticks(2000).mean((0, 2)), sticks.keep_rates(), rtol=0, atol=0.01)
    assert sticks.depth() == uncapped.depth()
    sticks.train()(4).sum().backward()
    assert sticks.log_a.grad[0] > 0


@pytest.mark.full
def test_a_capped_network_knows_what_it_has_not_seen():
    x, far, found = torch.randn(600, 8), 3 * torch.randn(300, 8), []
    x[:, 2:] = 0
    for options in ({}, {"max_keep_rate": 0.5, "mask_input": True}):
        model, likelihood = MLP(8, 2, width=32, **options), CategoricalLikelihood()
        fit(model, likelihood, x, x[:, 0] * x[:, 1] > 0, epochs=60)
        found.append([predict(model, likelihood, v).mutual_information().mean() for v in (x, far)])
    (_, plain), (near, capped) = found
    assert capped > 2 * near
    assert capped > 5 * plain
