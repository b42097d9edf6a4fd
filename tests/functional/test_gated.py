"""Gated Gaussian weights, their KL divergence, and Kumaraswamy sticks."""

import math

import pytest
import torch
from scipy import stats
from torch.distributions import Bernoulli, Beta, Kumaraswamy, Normal

import fastsb.functional as SF
from tests.helpers import assert_matches_reference, evaluate

SHAPES = [(3, 2, (17,)), (2, 3, (1100,)), (5, 1, (1,)), (1, 4, (129,)), (4, 2, (3, 3, 3))]
each_shape = pytest.mark.parametrize(("blocks", "rows", "inputs"), SHAPES, ids=str)
each_gating = pytest.mark.parametrize("gates", ["input", "block", None])


def posterior(blocks, rows, inputs, gates="input"):
    mean, log_std = torch.randn(2, blocks * rows, *inputs)
    shape = (blocks, math.prod(inputs)) if gates == "input" else (blocks,)
    return [mean, log_std - 1, 2 * torch.randn(shape) if gates else None]


def log_probs(blocks):
    pi = torch.rand(blocks) * 0.9 + 0.05
    return torch.stack([pi.log(), (-pi).log1p()])


def sticks(log_a, log_b):
    probs, kl = SF.kumaraswamy_sticks(log_a, log_b, 1.5)
    return torch.cat([probs.flatten(), kl[None]])


def agrees(estimates, exact):
    """Within four standard errors."""
    return abs(estimates.mean() - exact) < 4 * estimates.std() / len(estimates) ** 0.5


@each_shape
@each_gating
@pytest.mark.parametrize("hard", [False, True])
def test_draws_and_their_gradients(fused, blocks, rows, inputs, gates, hard):
    given = posterior(blocks, rows, inputs, gates)
    assert_matches_reference(lambda *p: SF.gated_weights(*p, 0.6, hard=hard), given)


@each_shape
@each_gating
@pytest.mark.parametrize("weighted", [False, True])
def test_kl_and_its_gradients(fused, blocks, rows, inputs, gates, weighted):
    given = [*posterior(blocks, rows, inputs, gates), log_probs(blocks) if gates else None]
    assert_matches_reference(lambda *p: SF.gated_weights_kl(*p, weighted=weighted), given)


@pytest.mark.parametrize(
    "count", [1, 17, 129, pytest.param(2500, marks=pytest.mark.too_long_to_interpret)]
)
@pytest.mark.parametrize("spread", [1, 4])
def test_sticks_and_their_gradients(fused, count, spread):
    assert_matches_reference(sticks, list(spread * torch.randn(2, count)))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_no_weights(fused, shape):
    mean, logits, prior = torch.zeros(shape), torch.randn(2), log_probs(2)
    assert_matches_reference(lambda *p: SF.gated_weights(*p, 1.0), [mean, mean, logits])
    assert_matches_reference(SF.gated_weights_kl, [mean, mean, logits, prior])


def test_any_layout_and_any_threads():
    def everything(mean, log_std, logits, log_a, log_b):
        probs, kl = SF.kumaraswamy_sticks(log_a, log_b)
        kl = kl + SF.gated_weights_kl(mean, log_std, logits, probs)
        return torch.cat([SF.gated_weights(mean, log_std, logits, 0.5).T.flatten(), kl[None]])

    given = [*posterior(3100, 2, (9,)), *torch.randn(2, 3100)]
    torch.set_num_threads(1)
    expected = evaluate(everything, given)
    torch.set_num_threads(3)
    strided = [torch.stack([t, t], -1)[..., 0] for t in given]
    assert all(map(torch.equal, evaluate(everything, strided), expected))


@pytest.mark.slow_to_interpret
def test_draws_follow_their_distributions(backend):
    ones = torch.ones(100, 400)
    w = SF.gated_weights(2 * ones, ones * math.log(3), None, 1.0).flatten()
    assert stats.kstest(w, stats.norm(2, 3).cdf).pvalue > 1e-3
    z = SF.gated_weights(ones, -50 * ones, 0.7 * ones[:50], 2.0)
    assert torch.equal(z[::2], z[1::2])
    assert stats.kstest(z[::2].flatten().logit(), stats.logistic(0.35, 0.5).cdf).pvalue > 1e-3
    logs = torch.tensor([30.0, 2.5]).double().log()[:, None].expand(2, 500).float()
    u = SF.kumaraswamy_sticks(*logs).log_probs[0].diff(prepend=torch.zeros(1)).exp()
    assert stats.kstest(u, lambda x: 1 - (1 - x**30) ** 2.5).pvalue > 1e-3


@pytest.mark.parametrize("weighted", [False, True])
def test_the_kl_of_weights_and_gates_agrees_with_monte_carlo(backend, weighted):
    (mean, log_std, logits), prior = posterior(3, 2, (4,)), log_probs(3)
    q_w, q_z = Normal(mean, log_std.exp()), Bernoulli(logits=logits)
    w, z = q_w.sample((40_000,)), q_z.sample((40_000,))
    weights = q_w.log_prob(w) - Normal(0, 1).log_prob(w)
    weights = weights * z.repeat_interleave(2, 1) if weighted else weights
    gates = q_z.log_prob(z) - Bernoulli(prior[0].exp()[:, None]).log_prob(z)
    exact = SF.gated_weights_kl(mean, log_std, logits, prior, weighted=weighted)
    assert agrees(weights.sum((1, 2)) + gates.sum((1, 2)), exact)
    assert agrees(gates.sum((1, 2)), SF.gated_weights_kl(0 * mean, 0 * mean, logits, prior))


@pytest.mark.parametrize(("a", "b", "alpha"), [(2.0, 3.0, 1.0), (0.7, 1.5, 4.0), (40.0, 1.0, 1.0)])
def test_the_kl_of_sticks_agrees_with_monte_carlo(backend, a, b, alpha):
    q = Kumaraswamy(torch.tensor(a).double(), torch.tensor(b).double())
    u = q.sample((100_000,))
    exact = SF.kumaraswamy_sticks(torch.tensor([a]).log(), torch.tensor([b]).log(), alpha).kl
    assert agrees(q.log_prob(u) - Beta(*torch.tensor([alpha, 1]).double()).log_prob(u), exact)


@pytest.mark.parametrize("a", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("b", [1e-3, 1.0, 1e4])
@pytest.mark.too_long_to_interpret
def test_extreme_sticks_are_finite(backend, a, b):
    results = evaluate(sticks, [torch.full((1000,), math.log(v)) for v in (a, b)])
    assert all(result.isfinite().all() for result in results)
    probs = results[0][:-1].view(2, -1)
    assert torch.allclose(probs.logsumexp(0), torch.zeros(()), atol=1e-6)


@pytest.mark.parametrize("temperature", [0.01, 1.0])
def test_cold_draws_of_extreme_logits_are_finite(backend, temperature):
    given = [*posterior(50, 2, (3,))[:2], torch.tensor([-30.0, 0, 30]).repeat(50, 1)]
    results = evaluate(lambda *p: SF.gated_weights(*p, temperature), given)
    results += evaluate(SF.gated_weights_kl, [*given, log_probs(50)])
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("which", range(3))
def test_a_nan_shows(backend, which):
    given, logs = posterior(2, 2, (3,)), torch.zeros(2, 3)
    given[which][0, 0] = logs[which % 2, 1] = torch.nan
    assert SF.gated_weights(*given, 0.5).isnan().any()
    assert SF.gated_weights_kl(*given, log_probs(2)).isnan()
    assert SF.kumaraswamy_sticks(*logs).kl.isnan()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: SF.gated_weights(m[0], m[0], None, 1), r"\(outputs, inputs"),
        (lambda m: SF.gated_weights(m, m[:2], None, 1), "log_std must have shape"),
        (lambda m: SF.gated_weights(m, m, m[:3], 1), "K that divides the 4 rows"),
        (lambda m: SF.gated_weights(m, m, m[:2, :2], 1), r"\(K, 3\)"),
        (lambda m: SF.gated_weights(m, m, m, 0), "temperature must be positive"),
        (lambda m: SF.gated_weights(m, m, m, m.sum()), "temperature must be positive"),
        (lambda m: SF.gated_weights(m, m, m, m), "temperature must have shape"),
        (lambda m: SF.gated_weights_kl(m, m, m), "pass both or neither"),
        (lambda m: SF.gated_weights_kl(m, m, m, m), r"log_probs must have shape \(2, K\)"),
        (lambda m: SF.kumaraswamy_sticks(m, m), r"shape \(K,\)"),
        (lambda m: SF.kumaraswamy_sticks(m[0], m[0], 0), "alpha must be positive"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(4, 3))
