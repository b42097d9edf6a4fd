"""AdaptiveDepth around modules that exist already, and the work that it saves."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fastsb
from fastsb.nn import AdaptiveDepth
from tests.pytorch.nets import set_depth


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)


class WithSkip(nn.Linear):
    def forward(self, h):
        return h + 0.1 * super().forward(h), "attention weights"


def count_calls(stack):
    calls = []
    for k, block in enumerate(stack.blocks):
        block.register_forward_hook(lambda *_, k=k: calls.append(k))
    return calls


def test_a_list_of_transformer_layers_computes_what_it_did():
    layers, x = [encoder_layer().eval() for _ in range(5)], torch.randn(3, 7, 16)
    padding, expected = torch.arange(7).expand(3, -1) > 4, x
    for layer in layers:
        expected = layer(expected, src_key_padding_mask=padding)
    stack = AdaptiveDepth(layers, 16).eval()
    assert (stack.max_depth, [*stack.blocks]) == (5, layers)
    for samples in (None, 3):
        got = stack(x, samples, src_key_padding_mask=padding)
        torch.testing.assert_close(got, expected.expand_as(got), rtol=0, atol=1e-3)


def test_a_new_transformer_layer_gets_its_residual_once():
    stack, x = AdaptiveDepth(encoder_layer, 16, 3).eval(), torch.randn(3, 7, 16)
    set_depth(stack, 1)
    torch.testing.assert_close(stack(x), stack.blocks[0](x), rtol=0, atol=2e-3)


def test_of_a_blocks_several_outputs_the_first_counts():
    stack, x = AdaptiveDepth([WithSkip(16, 16)], 16).eval(), torch.randn(8, 16)
    torch.testing.assert_close(stack(x), stack.blocks[0](x)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("depth", [0, 4])
def test_eval_runs_the_blocks_of_the_reported_depth(depth):
    stack, x = AdaptiveDepth(lambda: nn.Linear(8, 8), 8).eval(), torch.randn(5, 8)
    stack.sticks.open(depth)
    calls = count_calls(stack)
    with torch.no_grad():
        assert stack(x).data_ptr() != x.data_ptr()
    assert calls == [*range(fastsb.summary(stack).depth)] == [*range(depth)]
    stack.min_keep_rate = 0.0
    stack(x)
    assert len(calls) > 2 * depth + 2


@pytest.mark.parametrize("training", [False, True])
def test_samples_that_share_a_state_share_the_work(monkeypatch, training):
    stack, x = AdaptiveDepth(lambda: nn.Linear(4, 4), 4, 4).train(training), torch.randn(5, 4)
    masks = torch.ones(4, 4, 4)
    masks[2, 1, 0] = masks[3, 1:3] = 0  # one parts at the second block, and one skips two
    expected = []
    for own in masks:
        h = x
        for block, z in zip(stack.blocks, own, strict=True):
            h = h + block(h) * z
        expected.append(h)
    monkeypatch.setattr(stack.sticks, "forward", lambda _: masks)
    calls, parameters = count_calls(stack), [*stack.blocks.parameters()]
    got, expected = stack(x, 4), torch.stack(expected)
    assert calls == [0, 1, 2, 2, 3, 3, 3]
    torch.testing.assert_close(got, expected)
    grads = (torch.autograd.grad(out.square().sum(), parameters) for out in (got, expected))
    torch.testing.assert_close(*grads)


def test_the_search_starts_from_all_the_given_blocks():
    stack = AdaptiveDepth([nn.Linear(4, 4) for _ in range(9)], 4)
    scheduler = fastsb.DepthScheduler(stack, lambda: None, total_steps=9, dataset_size=9)
    assert scheduler.state_dict()["stacks"][0]["deepest"] == 9


def test_weights_of_the_first_version_compute_what_they_did():
    old = AdaptiveDepth(encoder_layer, 16, 6, adds_residual=False, min_keep_rate=0.0).eval()
    state, x = old.state_dict(), torch.randn(3, 7, 16)
    state._metadata[""] = {"version": 1}
    new = AdaptiveDepth(encoder_layer, 16, 6).eval()
    with pytest.warns(UserWarning, match="trained with the blocks' residual added twice"):
        new.load_state_dict(state)
    assert torch.equal(new(x), old(x))
    bare = copy.deepcopy(old)
    del bare.adds_residual, bare.min_keep_rate, bare.sticks.max_keep_rate
    assert torch.equal(pickle.loads(pickle.dumps(bare))(x), old(x))


@pytest.mark.parametrize(
    ("blocks", "options", "error", "message"),
    [
        ([], {}, ValueError, "number of blocks must be at least 1"),
        ([nn.ReLU(), torch.relu], {}, TypeError, "each block must be a torch.nn.Module"),
        ([nn.ReLU()], {"max_depth": 3}, ValueError, "the list's length, 1, got 3"),
        ([nn.ReLU(), encoder_layer()], {}, ValueError, "all add a residual or none"),
        ([nn.ReLU()], {"max_keep_rate": 2}, ValueError, "at most 1, got 2"),
    ],
)
def test_errors(blocks, options, error, message):
    with pytest.raises(error, match=message):
        AdaptiveDepth(blocks, 16, **options)
