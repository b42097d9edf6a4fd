"""A lowered graph predicts what its model does, and anything else is refused with the reason."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastsb._graph import UnsupportedError, lower, trace
from fastsb.functional import network_outputs
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP
from tests.graph.models import PLAIN_LAYERS, WIDTH, Body


@pytest.mark.parametrize("name", PLAIN_LAYERS)
def test_a_lowered_layer_predicts_the_same(name):
    model, x = PLAIN_LAYERS[name]().eval(), 2 * torch.randn(20, WIDTH)
    network = lower(trace(model, x[:3])).network
    with torch.no_grad():
        assert_close(network_outputs(network, x, [])[0, 0], model(x))


def test_a_stack_takes_the_callers_masks_in_eval():
    stack, x = AdaptiveDepthMLP(WIDTH, 3), torch.randn(20, 2, 3)
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, WIDTH), nn.Dropout(), stack, nn.Tanh())
    model(x)
    network, stacks = lower(trace(model.eval(), x))
    assert stacks == [stack]
    with torch.no_grad():
        outputs = network_outputs(network, x.flatten(1), [stack.sticks(None)[None]])
        assert_close(outputs[0, 0], model(x))


def overwrite_a_possible_copy(self, h):
    h[:, :4].contiguous().relu_()
    return h


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, h):
        return self.layer(self.layer(h))


class OneDraw(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = AdaptiveDepthMLP(WIDTH, 2), AdaptiveDepthMLP(WIDTH, 2)

    def forward(self, h, num_samples=3):
        return self.second(self.first(h), num_samples)


REFUSED = {
    "cumsum in model has no fused kernel": lambda: Body(lambda self, h: h.cumsum(1)),
    "softmax in model has no fused kernel along": lambda: Body(lambda self, h: h.softmax(0)),
    "var in model": lambda: Body(lambda self, h: h * h.var(True)),
    "contiguous in model": lambda: Body(lambda self, h: h @ self.left.weight.T.contiguous()),
    "getitem in model has no fused kernel on any": lambda: Body(
        lambda s, h: h @ s.left.weight.T[0]
    ),
    "model.1 (Conv1d) has no fused kernel": lambda: nn.Sequential(nn.Tanh(), nn.Conv1d(4, 4, 1)),
    "mean in model has no fused kernel along": lambda: Body(lambda self, h: h - h.mean(0)),
    "sum in model": lambda: Body(lambda self, h: torch.stack([h, h]).sum(-1)),
    "getitem in model": lambda: Body(lambda self, h: h[:4096]),
    "chunk in model": lambda: Body(lambda self, h: h.chunk(1)[0]),
    "that moves the rows": lambda: Body(lambda self, h: h.view(-1, 4)),
    "to another dtype": lambda: Body(lambda self, h: h.double().float()),
    "on tensors of these shapes": lambda: Body(lambda self, h: h[:, 0] * h[:, :1]),
    "with that exponent": lambda: Body(lambda self, h: h**self.gain),
    "with computed weights": lambda: Body(lambda self, h: F.linear(h, self.gain.exp())),
    "randn_like in model": lambda: Body(lambda self, h: h + torch.randn_like(self.mean)),
    "mul in model": lambda: Body(lambda self, h: h * len(h)),
    "that others may share": lambda: Body(overwrite_a_possible_copy),
    "the loss does not use": lambda: Body(lambda self, h: (F.dropout(h), h)[1]),
    "when it runs twice": lambda: Twice(AdaptiveDepthMLP(WIDTH, 2)),
    "running statistics twice": lambda: Twice(nn.BatchNorm1d(WIDTH)),
    "another number of samples": OneDraw,
    "blocks with dropout": lambda: AdaptiveDepth(nn.Dropout, WIDTH, 2, adds_residual=False),
    "relu in model.blocks.0": lambda: AdaptiveDepth(
        lambda: nn.ReLU(inplace=True), WIDTH, 2, adds_residual=False
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_the_kernels_cannot_do_is_refused(reason):
    graph = trace(REFUSED[reason](), torch.randn(4, WIDTH))
    with pytest.raises(UnsupportedError, match=re.escape(reason)):
        lower(graph)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "function", lambda self, h: h),
        lambda model: setattr(model, "left", nn.Linear(WIDTH, WIDTH)),
        lambda model: setattr(model.left, "bias", None),
        lambda model: model.spread.mul_(2),
        lambda model: model.spread.data.mul_(2),
        lambda model: setattr(model.left.weight, "data", torch.zeros(WIDTH, WIDTH)),
        lambda model: model.left.weight.requires_grad_(False),
        lambda model: model.left.weight.register_hook(lambda grad: grad),
        lambda model: model.left.register_forward_hook(lambda *_: None),
        lambda model: setattr(model.left, "forward", torch.tanh),
        lambda model: setattr(model.left, "__class__", nn.Identity),
        lambda model: model.register_buffer("offset", torch.ones(())),
        lambda model: model.eval(),
    ],
)
def test_a_snapshot_notices_what_the_network_has_built_in(change):
    model = Body(lambda self, h: F.dropout(self.left(h) / self.spread, training=self.training))
    lower(graph := trace(model, torch.randn(4, WIDTH)))
    model.notes = "They are not read."
    model.left.weight.data += 1
    assert graph.snapshot.is_current()
    change(model)
    assert not graph.snapshot.is_current()
