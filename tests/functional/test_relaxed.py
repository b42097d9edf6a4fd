"""Concrete and Gumbel-softmax sampling."""

import pytest
import torch
from scipy import stats

import fastsb.functional as SF
from tests.helpers import assert_matches_reference, evaluate
from tests.property_based import given, settings, st

each_sampler = pytest.mark.parametrize("sampler", [SF.concrete_bernoulli, SF.gumbel_softmax])


@each_sampler
@pytest.mark.interpreted_tiles(rows=256)
@settings(max_examples=40)
@given(
    shape=st.lists(st.integers(2, 40), min_size=2, max_size=3),
    temperature=st.sampled_from([0.1, 0.5, 1.0]),
    samples=st.sampled_from([None, 1, 3]),
    hard=st.booleans(),
)
def test_values_and_gradients(fused, sampler, shape, temperature, samples, hard):
    torch.manual_seed(sum(shape))
    options = {"num_samples": samples, "hard": hard, "straight_through": hard}
    assert_matches_reference(lambda x: sampler(x, temperature, **options), [torch.randn(shape)])


@each_sampler
@pytest.mark.parametrize("shape", [(0, 3), (1,), (17, 1), (129,), (19, 33), (3, 5001)])
def test_edge_shapes(fused, sampler, shape):
    assert_matches_reference(lambda x: sampler(x, 1.0, num_samples=2), [torch.randn(shape)])


@each_sampler
def test_any_layout_and_any_threads(sampler):
    logits = torch.randn(7, 9001).T

    def draw(x):
        return sampler(x, 0.5, num_samples=3).transpose(0, 2)

    torch.set_num_threads(1)
    expected = evaluate(draw, [logits.contiguous()])
    torch.set_num_threads(3)
    assert all(map(torch.equal, evaluate(draw, [logits]), expected))


@each_sampler
def test_seeds(backend, sampler):
    def draw(**options):
        return sampler(torch.zeros(50), 1.0, num_samples=2, **options)

    torch.manual_seed(5)
    first, second = draw(), draw()
    torch.manual_seed(5)
    assert torch.equal(draw(), first)
    assert len({*torch.cat([first, second]).flatten().tolist()}) == 200
    state = torch.get_rng_state()
    assert torch.equal(draw(generator=torch.Generator().manual_seed(5)), first)
    assert torch.equal(torch.get_rng_state(), state)


@each_sampler
@pytest.mark.parametrize("temperature", [0.01, 0.1, 1.0])
def test_cold_draws_of_extreme_logits_are_finite(backend, sampler, temperature):
    logits = torch.tensor([-30.0, 0, 30]).repeat(500, 1)
    draws, grad = evaluate(lambda x: sampler(x, temperature, num_samples=20), [logits])
    assert ((draws >= 0) & (draws <= 1)).all()
    assert grad.isfinite().all()


@each_sampler
def test_hard_draws_carry_a_gradient_only_on_request(backend, sampler):
    logits = torch.randn(6, 5, requires_grad=True)
    hard = sampler(logits, 0.5, hard=True)
    assert hard.unique().tolist() == [0, 1]
    assert not hard.requires_grad
    through = evaluate(lambda x: sampler(x, 0.5, hard=True, straight_through=True), [logits])
    assert through[0].unique().tolist() == [0, 1]
    assert torch.equal(through[1], evaluate(lambda x: sampler(x, 0.5), [logits])[1])


@each_sampler
@pytest.mark.parametrize("hard", [False, True])
def test_a_nan_logit_shows(backend, sampler, hard):
    draws = sampler(torch.tensor([[0, torch.nan], [0, 1]]), 0.5, hard=hard)
    assert draws.isnan().any(1).tolist() == [True, False]


def test_concrete_follows_its_distribution(backend):
    z = SF.concrete_bernoulli(torch.tensor(0.7), 2.0, num_samples=20_000)
    assert stats.kstest(z.double().logit(), stats.logistic(0.35, 0.5).cdf).pvalue > 1e-3
    hard = SF.concrete_bernoulli(torch.full((20_000,), 0.7), 0.1, hard=True)
    assert stats.binomtest(int(hard.sum()), 20_000, stats.logistic.cdf(0.7)).pvalue > 1e-3


@pytest.mark.slow_to_interpret
def test_gumbel_softmax_follows_its_distribution(backend):
    p = torch.tensor([0.5, 0.3, 0.2, 0.0])
    counts = SF.gumbel_softmax(p.log(), 1.0, num_samples=20_000, hard=True).sum(0)
    assert counts[3] == 0
    assert stats.chisquare(counts[:3], [10_000, 6000, 4000]).pvalue > 1e-3
    y = SF.gumbel_softmax(p.log().expand(20_000, -1), 2.0).double()
    odds = stats.logistic(float((p[0] / p[1]).log()) / 2, 0.5)
    assert stats.kstest((y[:, 0] / y[:, 1]).log(), odds.cdf).pvalue > 1e-3
