"""Structure sampling, the Beta KL and the Gaussian likelihood."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import fastsb.functional as SF
from fastsb.functional import draw_structure, gaussian_nll, stick_kl
from fastsb.kernels import reference
from tests.helpers import assert_matches_reference, evaluate
from tests.property_based import given, settings, st

EXTREMES = [1e-3, 0.1, 1.0, 30.0, 1e4]


@settings(max_examples=30)
@given(
    layers=st.integers(1, 20),
    width=st.sampled_from([1, 17, 64, 129]),
    samples=st.integers(2, 6),
    temperature=st.sampled_from([0.1, 0.5, 1.0]),
    hard=st.booleans(),
    logs=st.booleans(),
)
def test_values_and_gradients(fused, layers, width, samples, temperature, hard, logs):
    torch.manual_seed(layers + width)
    sticks = [torch.randn(layers) + 1, torch.randn(layers)]
    options = {
        "logs": logs,
        "width": width,
        "samples": samples,
        "temperature": temperature,
        "hard": hard,
    }
    assert_matches_reference(
        lambda a, b: tuple(draw_structure(a, b, differentiable=True, generator=None, **options)),
        sticks if logs else [t.exp() for t in sticks],
        trials=4,
    )


@pytest.mark.parametrize("a", EXTREMES)
@pytest.mark.parametrize("b", EXTREMES)
@pytest.mark.too_long_to_interpret
def test_extreme_sticks_agree(fused, a, b):
    sticks = [torch.full((3,), value) for value in (a, b)]
    assert_matches_reference(lambda a, b: tuple(SF.sample_structure(a, b, 64, 40)), sticks, 3)


@pytest.mark.parametrize("temperature", [0.01, 1.0])
@pytest.mark.too_long_to_interpret
def test_a_thousand_extreme_sticks_are_finite(backend, temperature):
    for a in EXTREMES:
        for b in EXTREMES:
            results = evaluate(
                lambda a, b: (
                    SF.sample_structure(a, b, 8, 2, temperature=temperature).masks
                    + SF.beta_kl(a, b, 1.1, 2)[:, None]
                ),
                [torch.full((1000,), a), torch.full((1000,), b)],
            )
            assert all(t.isfinite().all() for t in results), (a, b)


def stick_logits(a, b, samples):
    a, b = (torch.full((samples,), v, dtype=torch.float64, requires_grad=True) for v in (a, b))
    return a, b, reference._beta.beta_logits(a, b, torch.tensor(11), 1)[0]


@pytest.mark.parametrize(("a", "b"), [(1.1, 2), (0.2, 0.3), (8, 1), (1e4, 3), (500, 1e4)])
def test_sticks_follow_scipy(a, b):
    nu = stick_logits(a, b, 20_000)[2].detach().sigmoid()
    assert stats.kstest(nu, stats.beta(a, b).cdf).pvalue > 1e-3


def test_sticks_keep_their_far_tail():
    log_nu = torch.nn.functional.logsigmoid(stick_logits(1e-3, 1, 20_000)[2].detach())
    assert stats.kstest(-log_nu, stats.expon(scale=1000).cdf).pvalue > 1e-3


@pytest.mark.parametrize("a", [0.05, 1.1, 8, 1e4])
@pytest.mark.parametrize("b", [0.05, 2, 300])
def test_stick_gradients_are_differences_of_scipys_cdf(a, b):
    *leaves, logit = stick_logits(a, b, 200)
    got, t = torch.autograd.grad(logit.sum(), leaves), logit.detach().numpy()

    def cdf(a, b):
        """Up to a constant, from whichever end holds ν without rounding."""
        x, y = special.expit(t), special.expit(-t)
        return np.where(t < 0, special.betainc(a, b, x), -special.betainc(b, a, y))

    log_density = a * special.log_expit(t) + b * special.log_expit(-t) - special.betaln(a, b)
    for grad, (da, db) in zip(got, [(1e-6 * a, 0), (0, 1e-6 * b)], strict=True):
        slope = (cdf(a + da, b + db) - cdf(a - da, b - db)) / (2 * (da + db))
        np.testing.assert_allclose(grad, -slope / np.exp(log_density), rtol=1e-5)


@pytest.mark.too_long_to_interpret
def test_live_units_follow_the_beta_binomial(backend):
    a, b = torch.tensor([2.0, 3, 1]), torch.tensor([1.5, 1, 4])
    masks = SF.sample_structure(a, b, 10, 20_000, hard=True).masks
    counts = masks[:, 0].sum(1).long().bincount().double()
    assert (
        stats.chisquare(counts, 20_000 * stats.betabinom(10, 2, 1.5).pmf(range(11))).pvalue > 1e-3
    )
    torch.testing.assert_close(masks.mean((0, 2)), (a / (a + b)).cumprod(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.too_long_to_interpret
def test_depth_is_the_last_layer_with_mass(backend, poisoned, hard):
    a = torch.full((12,), 1.5, requires_grad=True)
    masks, depths = SF.sample_structure(a, torch.ones(12), 3, 500, hard=hard)
    assert masks.requires_grad != hard
    for z, depth in zip(masks, depths.tolist(), strict=True):
        assert not z[depth:].any()
        assert depth == 0 or z[depth - 1].sum() > 0.01
    assert depths.min() == 0
    assert ((masks.sum(2) > 0.01).sum(1) < depths).any(), "an empty layer need not be the last"


@pytest.mark.too_long_to_interpret
def test_seeds_and_threads(backend):
    def draw(layers=8, samples=300):
        a = torch.full((layers,), 50.0)
        return evaluate(lambda a, b: SF.sample_structure(a, b, 33, samples).masks, [a, a / 10])

    torch.set_num_threads(1)
    first = draw()
    torch.set_num_threads(3)
    assert all(map(torch.equal, draw(), first))
    assert torch.equal(draw(4, 7)[0][:, :3], first[0][:7, :3]), "draws do not depend on K or S"
    assert first[0].flatten(0, 1).unique(dim=0).shape == (2400, 33)
    calls = [SF.sample_structure(torch.ones(3) * 9, torch.ones(3), 33, 2).masks for _ in range(2)]
    assert not torch.equal(*calls)


def test_kl_by_hand(backend):
    # KL(Beta(2, 1) || uniform) = ∫ 2x ln 2x = ln 2 - 1/2
    kl = SF.beta_kl(torch.tensor([2.0, 1.0]), torch.ones(2), 1, 1)
    torch.testing.assert_close(kl, torch.tensor([math.log(2) - 0.5, 0]))


def test_kl_is_torchs():
    a, b = torch.rand(2, 50, dtype=torch.float64) * 9 + 0.1
    prior = torch.distributions.Beta(*torch.tensor([1.1, 2], dtype=torch.float64))
    expected = torch.distributions.kl_divergence(torch.distributions.Beta(a, b), prior)
    torch.testing.assert_close(SF.beta_kl(a, b, 1.1, 2), expected)


def test_kl_values_and_gradients(fused):
    for a in EXTREMES:
        for b in EXTREMES:
            sticks = [torch.tensor([[a, 1.5 * a]]), torch.tensor([[b, 0.7 * b]])]
            assert_matches_reference(lambda a, b: SF.beta_kl(a, b, 1.1, 2), sticks)
    assert_matches_reference(
        lambda a, b: stick_kl(a, b, logs=True, prior=(3, 1), weight=0.01), torch.randn(2, 30)
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 129, 1), (3, 17, 4)])
def test_gaussian_values_and_gradients(fused, shape):
    draws, y, log_scale = inputs = torch.randn(shape), torch.randn(shape[1:]), torch.tensor(-0.4)
    assert_matches_reference(gaussian_nll, inputs)
    expected = -torch.distributions.Normal(draws, log_scale.exp()).log_prob(y).sum(2).mean()
    torch.testing.assert_close(gaussian_nll(*inputs), expected)
