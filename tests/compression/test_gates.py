"""The counts of a converted model's gates, of which the host keeps a copy."""

import copy
import math

import pytest
import torch
from torch import nn

import fastsb

X = torch.linspace(-2, 2, 64).view(16, 4).sin()


@pytest.fixture
def gated():
    model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 2))
    return fastsb.convert(model, X, max_flops=0.5).train()


def take_steps(gated, count, loss_scale=1.0):
    for _ in range(count):
        (gated(X).square().mean() * loss_scale).backward()


@pytest.mark.parametrize("loss_scale", [0.0, math.inf, math.nan])
@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_steps_without_usable_gradients_change_nothing(gated, loss_scale, earlier_steps):
    take_steps(gated, earlier_steps)
    before = copy.deepcopy(gated.gates.state_dict())
    take_steps(gated, 20, loss_scale)
    torch.testing.assert_close(gated.gates.state_dict(), before, rtol=0, atol=0)


def copy_in_place(model, state):
    for name, tensor in model.state_dict().items():
        tensor.copy_(state[name])


@pytest.mark.parametrize(
    "load",
    [
        nn.Module.load_state_dict,
        lambda model, state: model.load_state_dict(state, assign=True),
        copy_in_place,
    ],
)
def test_the_stages_go_on_from_whatever_state_is_loaded(gated, load):
    early = copy.deepcopy(gated.state_dict())
    take_steps(gated, 20)
    late = copy.deepcopy(gated.state_dict())
    for state, stage in (early, 1), (late, 3):
        load(gated, state)
        take_steps(gated, 10)
        assert gated.gates.stage == stage


def test_a_closing_gate_is_never_so_small_that_its_square_is_subnormal(gated):
    gated.gates.threshold.zero_()
    gated.gates.scores.copy_(torch.linspace(-3, 1, 12))
    gated.gates.draw(500)
    z = gated.gates.values()
    assert ((z > 0) & (z < 1e-6)).any()
    assert z[z > 0].square().min() > torch.finfo(z.dtype).tiny
