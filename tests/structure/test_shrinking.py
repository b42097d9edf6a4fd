"""Plain layers compute what the model did, with less in their tensors."""

import pytest
import torch
from torch import nn

from fastsb._structure import (
    NotAChainError,
    affine_layers,
    count_flops,
    for_inference,
    lower,
    pad_channels,
    shrink,
)
from fastsb.compression import Candidates, CompressedModel, Residual, Select
from fastsb.models import MLP
from fastsb.nn import UNPRUNED, LWTAConv2d, LWTALinear, find_variational
from tests.compression.nets import KINDS, Branching, make


@pytest.fixture(params=KINDS)
def case(request):
    return make(request.param)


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
def test_kernels_within_residual_layers_hide_no_hook_and_no_flops():
    model, x = MLP(5, width=128, max_depth=2), torch.randn(300, 5)
    model(x, 8)
    small = plain(model.eval(), x)
    torch.testing.assert_close(small(x), model(x), rtol=1e-3, atol=1e-4)
    assert count_flops(small, x) == 2 * size(small)
    for module in small.modules():
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            small(x)
        assert calls == [1], module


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


@torch.no_grad()
@pytest.mark.parametrize("selects", [False, True])
def test_padded_channels_change_no_output(selects):
    pooled = [[nn.Conv2d(i, o, 3), nn.ReLU(), nn.MaxPool2d(2)] for i, o in ((2, 5), (5, 17))]
    model = nn.Sequential(*pooled[0], *pooled[1], nn.Flatten(), nn.Linear(68, 3)).eval()
    model[-1].weight[:, ::3] *= not selects
    x = torch.randn(4, 2, 14, 14)
    padded = nn.Sequential(*pad_channels(shrink(lower(model, None), x[:1]), x[:1]))
    assert [len(layer.weight) for layer in affine_layers(padded)] == [16, 32, 3]
    torch.testing.assert_close(padded(x), model(x))


@torch.no_grad()
def test_sparse_filters_lose_the_weights_that_their_noise_could_explain():
    layer, x = LWTAConv2d(1, 2, (1, 3)).eval(), torch.randn(1, 1, 4, 4)
    layer.log_std.fill_(-2.0)
    layer.weight.copy_(torch.tensor([[0.6, 0.05, 0.05], [0.05, 0.05, -0.6]]).view(2, 1, 1, 3))
    for sparse, kept in ((False, [True] * 3), (True, [True, False, True])):
        small = Candidates(layer, x, sparse_filters=sparse).at(0.5)
        assert (affine_layers(small)[0].weight.view(2, 3) != 0).tolist() == [kept] * 2
