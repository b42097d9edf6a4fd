"""Plain layers compute what the model did, with less in their tensors."""

import pytest
import torch
from torch import nn

from fastsb.compression import CompressedModel
from fastsb.compression._chain import NotAChainError
from fastsb.compression._lowering import UNPRUNED, lower
from fastsb.compression._plain import Residual, Select, affine_layers
from fastsb.compression._shrinking import for_inference, shrink
from fastsb.nn import LWTALinear
from fastsb.nn._variational import find_variational
from tests.compression.nets import Branching, make


def plain(model, x, threshold=None):
    layers = for_inference(shrink(lower(model, threshold), x[:1]), x[:1])
    return CompressedModel(x.shape[1:], layers).eval()


def size(model):
    return sum(layer.weight.numel() for layer in affine_layers(model))


@torch.no_grad()
def test_outputs_do_not_change(case):
    model, x = case
    small, x = plain(model, x), torch.cat([x] * 4)  # enough rows for the sparse kernel
    assert not find_variational(small)
    torch.testing.assert_close(small(x), model(x), rtol=1e-3, atol=1e-4)
    assert size(plain(model, x, 0.1)) < size(nn.Sequential(*lower(model, UNPRUNED)))


@torch.no_grad()
def test_dead_blocks_and_inputs_leave_the_tensors():
    first, second, x = LWTALinear(5, 8), LWTALinear(8, 3, 1), torch.randn(20, 5)
    first.bias.normal_()
    first.gate_logits[0] = -20  # a block with no inputs
    second.gate_logits[:, 2:5] = -20  # a block that nothing reads, and half of another
    first.gate_logits[2:, 1] = -20  # an input that only the unread block uses
    model = nn.Sequential(first, second).eval()
    small = plain(model, x)
    assert [tuple(layer.weight.shape) for layer in affine_layers(small)] == [(4, 4), (3, 3)]
    kept = [layer.index.tolist() for layer in small.layers if isinstance(layer, Select)]
    assert kept == [[0, 2, 3, 4], [1, 2, 3]]
    torch.testing.assert_close(small(x), model(x))


@pytest.mark.parametrize("kind", ["dense", "conv", "mlp"])
def test_a_model_with_nothing_left_still_runs(kind):
    model, x = make(kind)
    assert plain(model, x, 2.0)(x).shape == (16, 3)


@torch.no_grad()
def test_an_adaptive_net_keeps_only_its_live_layers_and_units():
    model, x = make("mlp")
    model.stack.sticks.log_b[2:] = 20
    model.stack.running_count[0] = torch.arange(12) % 3
    model.stack.running_count[1] = 1
    small = plain(model, x)
    branches = [layer.branch[0] for layer in small.layers if isinstance(layer, Residual)]
    assert [tuple(layer.weight.shape) for layer in branches] == [(8, 12), (12, 12)]
    torch.testing.assert_close(small(x), model(x))


def test_a_model_with_a_branch_is_refused():
    with pytest.raises(NotAChainError, match=r"Branching must run .*\(add does not follow"):
        lower(Branching(), None)
