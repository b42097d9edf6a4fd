"""`sample` and `predict` can draw the winners of SB-LWTA layers."""

import pytest
import torch
from torch.testing import assert_close

import fastsb
from fastsb.nn import LWTAConv2d, LWTALinear
from fastsb.training import CategoricalLikelihood, predict

UNITS = torch.tensor([0.5, 1.5, -1.0])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (LWTALinear(2, 3, 3, gates=False), (2,)),
        (LWTAConv2d(1, 3, 1, 3, gates=False), (1, 4, 4)),
        (LWTAConv2d(1, 3, 1, 3, gates=False, pooled=True), (1, 1, 1)),
    ],
)
def test_winners_follow_the_softmax_independently_in_each_chunk(layer, shape):
    layer.bias.data, x = UNITS.clone(), torch.zeros(400, *shape)
    draws = fastsb.sample(layer, x, 20, seed=0, chunk_size=200, draw_winners=True)
    by_unit = draws.movedim(2, -1)
    won = by_unit != 0
    assert (won.sum(-1) == 1).all()
    assert_close(by_unit, won * UNITS)
    assert_close(won.flatten(0, -2).float().mean(0), UNITS.softmax(0), atol=0.02, rtol=0)
    assert not torch.equal(draws[:, :200], draws[:, 200:])
    assert torch.equal(
        draws, fastsb.sample(layer, x, 20, seed=0, chunk_size=200, draw_winners=True)
    )
    assert (fastsb.sample(layer, x, 2).movedim(2, -1) == UNITS * torch.tensor([0, 1, 0])).all()


@pytest.mark.parametrize("make", [fastsb.models.LeNet300, fastsb.models.LeNet5])
def test_drawn_winners_add_to_a_networks_uncertainty(make):
    net, x, likelihood = make(gates=False), torch.rand(16, 1, 28, 28), CategoricalLikelihood()
    largest, drawn = (
        predict(net, likelihood, x, num_samples=8, draw_winners=each) for each in (False, True)
    )
    assert drawn.mutual_information().mean() > 2 * largest.mutual_information().mean()
