"""Local winner-take-all."""

import math

import pytest
import torch
from scipy import stats
from torch.distributions import Categorical

import fastsb
import fastsb.functional as SF
from tests.helpers import assert_matches_reference, evaluate

each_size = pytest.mark.parametrize("size", [1, 2, 3, 70])
each_layout = pytest.mark.parametrize(
    ("shape", "dim", "pooled"),
    [
        ((17, 33), -1, False),
        ((0, 2), -1, False),
        ((1,), 0, False),
        ((3, 2, 11, 9), -3, False),
        ((3, 5, 2, 3), 1, True),
    ],
    ids=str,
)


def units(shape, dim, size):
    return 2 * torch.randn(shape).repeat_interleave(size, dim).normal_()


def with_kl(h, *arguments, **options):
    y, kl = SF.compete(h, *arguments, **options)
    return torch.cat([y.flatten(), kl[None] / max(h.numel(), 1) ** 0.5])


@each_size
@each_layout
def test_relaxed_values_and_gradients(fused, size, shape, dim, pooled):
    h, options = units(shape, dim, size), {"dim": dim, "pooled": pooled}
    assert_matches_reference(lambda h: SF.compete(h, size, 0.6, **options).output, [h], trials=3)
    assert_matches_reference(lambda h: SF.compete(h, size, 0.6, **options).kl, [h])


@each_size
@each_layout
def test_hard_values_and_gradients(fused, size, shape, dim, pooled):
    def hard(h):
        return SF.winners(h, size, dim=dim, pooled=pooled)

    h = units(shape, dim, size).round()  # with ties
    with fastsb.backend("reference"):
        expected = evaluate(hard, [h])
    assert all(map(torch.equal, evaluate(hard, [h]), expected))


def test_who_wins(backend):
    h = torch.tensor([1, 2, -3, -4, 5, 5, 0, torch.nan])
    assert SF.winners(h, 2).nan_to_num(9).tolist() == [0, 2, -3, 0, 5, 0, 0, 9]
    assert SF.winners(h, 4).nan_to_num(9).tolist() == [0, 2, 0, 0, 0, 0, 0, 9]
    maps = torch.tensor([[[3.0, 0]], [[2, 2]]])
    assert SF.winners(maps, 2, dim=0).tolist() == [[[3, 0]], [[0, 2]]]
    assert SF.winners(maps, 2, dim=0, pooled=True).tolist() == [[[0, 0]], [[2, 2]]]


@pytest.mark.parametrize("size", [2, 3])
def test_channels_last_images_keep_their_layout(fused, size):
    h = torch.randn(3, 2 * size, 5, 7).to(memory_format=torch.channels_last)
    assert_matches_reference(lambda h: with_kl(h, size, 0.7, dim=1), [h])
    assert SF.compete(h, size, 0.7, dim=1).output.stride() == h.stride()
    assert SF.winners(h, size, dim=1).stride() == h.stride()
    assert torch.equal(SF.winners(h, size, dim=1), SF.winners(h.contiguous(), size, dim=1))


@pytest.mark.parametrize("size", [2, 3])
def test_any_layout_and_any_threads(size):
    def both(h):
        return torch.cat([with_kl(h, size, 0.5), SF.winners(h, size).T.flatten()])

    h = torch.randn(60, 2001).T
    torch.set_num_threads(1)
    expected = evaluate(both, [h.contiguous()])
    torch.set_num_threads(3)
    assert all(map(torch.equal, evaluate(both, [h]), expected))


@pytest.mark.parametrize("size", [2, 3])
def test_winners_follow_the_softmax_and_the_kl_agrees_with_monte_carlo(backend, size):
    h, rows = torch.tensor([1.0, 2.0, 0.5])[:size], 30_000
    y, kl = SF.compete(h.expand(rows, size), size, 0.5)
    won, q = (y / h).argmax(1), Categorical(logits=h.double())
    assert stats.chisquare(won.bincount(), rows * q.probs).pvalue > 1e-3
    estimates = q.log_prob(won) + math.log(size)
    assert abs(estimates.mean() - kl / rows) < 4 * estimates.std() / rows**0.5


@pytest.mark.parametrize("size", [2, 3])
def test_cold_draws_of_extreme_values_are_finite(backend, size):
    h = torch.tensor([-300.0, 0, 300, 30, -30, 30]).repeat(100, 1)
    assert all(t.isfinite().all() for t in evaluate(lambda h: with_kl(h, size, 0.01), [h]))


def test_errors():
    with pytest.raises(ValueError, match=r"multiple of competitors=2 .* \(4, 3\)"):
        SF.compete(torch.zeros(4, 3), 2, 1.0)
    with pytest.raises(ValueError, match="dim must be at most 1"):
        SF.winners(torch.zeros(4, 2), 2, dim=2)
    with pytest.raises(TypeError, match="floating-point"):
        SF.winners(torch.zeros(4, 2).long(), 2)
