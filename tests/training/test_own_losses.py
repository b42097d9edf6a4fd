"""Likelihoods besides the two plain ones, and parameter groups for one's own optimiser."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.models import MLP
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    Likelihood,
    _cuda_graphs,
    fit,
    predict,
)


class Poisson(Likelihood):
    def log_prob(self, outputs, y):
        return torch.distributions.Poisson(outputs[:, 0].exp()).log_prob(y)


def covered(predicted, y):
    low, high = predicted.interval(0.9)
    return ((low <= y) & (y <= high)).float()


def test_a_likelihood_of_one_method():
    x, model = torch.randn(1000, 1), MLP(1, width=8)
    y = torch.poisson((1 + x[:, 0] / 2).exp())
    history = fit(model, Poisson(), x, y, epochs=25, validation=(x[:50], y[:50].long()))
    predicted = predict(model, Poisson(), x, num_samples=8)
    best = Poisson().log_prob(1 + x / 2, y).mean()
    assert predicted.log_prob(y).mean().item() == pytest.approx(best.item(), abs=0.02)
    assert predicted.draws.shape == (8, 1000, 1)
    assert math.isfinite(history.validation_loss[-1])
    assert not _cuda_graphs.runs_no_user_code(Poisson())


def test_log_prob_may_change_the_outputs_in_place():
    class InPlace(Likelihood):
        def log_prob(self, outputs, y):
            return -outputs.sub_(y).square()

    draws, y = torch.randn(3, 7, 2, requires_grad=True), torch.randn(7, 2)
    (gradient,) = torch.autograd.grad(InPlace()(draws * 1, y), draws)
    torch.testing.assert_close(gradient, 2 * (draws - y) / 21)


def test_it_gets_the_outputs_and_the_targets_whole_and_learns_its_parameters():
    class TwoHeads(nn.Linear):
        def forward(self, x):
            return dict(zip("ab", super().forward(x).unbind(1), strict=True))

    class Both(Likelihood):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(()))

        def log_prob(self, outputs, y):
            return -((outputs["a"] - y["a"]) ** 2) - (outputs["b"] + self.offset - y["b"]) ** 2

    x, likelihood = torch.randn(64, 1), Both()
    y = {"a": x[:, 0].numpy(), "b": 1 - x[:, 0]}
    fit(TwoHeads(1, 2, bias=False), likelihood, x, y, epochs=150, lr=0.1, num_samples=1)
    assert likelihood.offset.item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("log_prob", "error", "message"),
    [
        (None, NotImplementedError, "must define log_prob"),
        (lambda _, out, y: -F.mse_loss(out[:, 0], y), ValueError, "pass reduction='none'"),
        (
            lambda _, out, y: -((out - y) ** 2),
            ValueError,
            r"each of the 6 rows, got shape \(6, 6\)",
        ),
    ],
)
def test_a_wrong_method(log_prob, error, message):
    likelihood = type("Own", (Likelihood,), {"log_prob": log_prob} if log_prob else {})()
    with pytest.raises(error, match=message):
        fit(MLP(1, width=4), likelihood, torch.randn(6, 1), torch.randn(6), epochs=1)


@pytest.mark.parametrize("kind", [GaussianLikelihood, CategoricalLikelihood])
def test_a_subclass_of_a_plain_one_is_heard(kind):
    class Doubled(kind):
        def log_prob(self, outputs, y):
            return 2 * super().log_prob(outputs, y)

    draws = torch.randn(3, 5, 2)
    y = torch.randn(5, 2) if kind is GaussianLikelihood else torch.randint(2, (5,))
    torch.testing.assert_close(Doubled()(draws, y), 2 * kind()(draws, y))


@pytest.mark.full
def test_each_output_has_its_own_coverage():
    x, model, likelihood = torch.randn(4000, 2), MLP(2, 2, width=8), GaussianLikelihood(outputs=2)
    y = x + torch.randn(4000, 2) * torch.tensor([0.05, 2.0])
    fit(model, likelihood, x[:2000], y[:2000], epochs=100, num_samples=1)
    for calibrated in (False, True):
        if calibrated:
            likelihood.calibrate(fastsb.sample(model, x[2000:3000], 8), y[2000:3000])
        coverage = covered(predict(model, likelihood, x[3000:], num_samples=8), y[3000:]).mean(0)
        assert coverage.tolist() == pytest.approx([0.9, 0.9], abs=0.04)
    with pytest.raises(ValueError, match="the likelihood's 2 outputs, got 3; pass outputs=3"):
        fit(MLP(2, 3), likelihood, x, x)


@pytest.mark.full
def test_noise_that_depends_on_the_input():
    x, model, likelihood = torch.randn(4000, 1), MLP(1, 2, width=16), HeteroscedasticLikelihood()
    y = x[:, 0] + torch.randn(4000) * (0.6 * x[:, 0]).exp() / 3
    fit(model, likelihood, x[:2000], y[:2000], epochs=20, num_samples=1)
    x, y = x[2000:], y[2000:]
    inside = covered(predict(model, likelihood, x, num_samples=8), y)
    assert [inside[side].mean() for side in (x[:, 0] < 0, x[:, 0] > 0)] == pytest.approx(
        [0.9] * 2, abs=0.04
    )


def test_predicted_scales_as_a_pair_and_their_calibration():
    likelihood, means, raw = HeteroscedasticLikelihood(), *torch.randn(2, 1, 5000, 2)
    y = means[0] + 3 * F.softplus(raw[0]) * torch.randn(5000, 2)
    exact = torch.distributions.Normal(means[0], F.softplus(raw[0])).log_prob(y).sum(1).mean()
    assert likelihood((means, raw), y).item() == pytest.approx(-exact.item(), rel=1e-4)
    likelihood.calibrate(torch.cat([means, raw], 2), y)
    assert likelihood.log_factor.exp().item() == pytest.approx(3, rel=0.03)
    with pytest.raises(ValueError, match="two outputs for each target, got 1"):
        fit(MLP(2), likelihood, y, y[:, 0])


def test_several_labels():
    x, model, likelihood = torch.randn(500, 3), MLP(3, 3, width=8), BernoulliLikelihood()
    fit(model, likelihood, x, x > 0, epochs=100, num_samples=1)
    predicted = predict(model, likelihood, x, num_samples=8)
    assert ((predicted.probs > 0.5) == (x > 0)).float().mean() > 0.97
    draws = fastsb.sample(model, x, 8, seed=0)
    torch.testing.assert_close(predicted.probs, (draws / likelihood.temperature).sigmoid().mean(0))
    with pytest.raises(ValueError, match=r"values from 0 to 1, got 2\.0 in row 0"):
        fit(model, likelihood, x, torch.full_like(x, 2))


def test_parameter_groups():
    model = nn.Sequential(MLP(2, 4, width=4), fastsb.nn.LWTALinear(4, 4))
    model[0].head.requires_grad_(False)
    likelihood = GaussianLikelihood()
    groups = torch.optim.SGD(fastsb.parameter_groups(model, likelihood, lr=0.5)).param_groups
    names = {p: name for name, p in model.named_parameters()} | {likelihood.log_scale: "noise"}
    found = {(g["lr"], g["weight_decay"]): {names[p] for p in g["params"]} for g in groups}
    assert found.pop((0.5, 0.05)) == {"0.input.weight", "0.stack.weight"}
    assert found.pop((5.0, 0)) == {"1.log_std", "1.gate_logits", "1.log_a", "1.log_b"}
    assert found.pop((0.5, 0)) == {
        *("0.input.bias", "0.stack.bias", "0.stack.gain", "0.stack.shift", "1.weight", "1.bias"),
        *("0.stack.sticks.log_a", "0.stack.sticks.log_b", "noise"),
    }
    assert not found
