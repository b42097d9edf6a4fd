import pytest
import torch
from torch import nn

import fastsb
from fastsb.nn import AdaptiveDepth
from tests.pytorch.nets import set_depth


@pytest.mark.parametrize(
    ("make_block", "shape", "feature_dim"),
    [
        (lambda: nn.Linear(6, 6), (4, 5, 6), -1),
        (lambda features: nn.Conv1d(features, features, 1), (4, 6, 5), 1),
        (lambda: nn.Conv2d(6, 6, 3, padding=1), (4, 6, 5, 3), -3),
    ],
)
def test_it_is_the_masked_residual_of_each_block(backend, make_block, shape, feature_dim):
    stack, x = AdaptiveDepth(make_block, 6, 5, feature_dim=feature_dim), torch.randn(shape)
    torch.manual_seed(1)
    found = stack(x, num_samples=3)
    torch.manual_seed(1)
    expected = []
    for masks in stack.sticks(3):
        h = x
        for z, block in zip(masks, stack.blocks, strict=True):
            h = h + (block(h).movedim(feature_dim, -1) * z * (z > 1e-4)).movedim(-1, feature_dim)
        expected.append(h)
    results = [
        (out, *torch.autograd.grad(out.sum(), stack.parameters(), materialize_grads=True))
        for out in (found, torch.stack(expected))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class Counted(nn.Module):
    calls = 0

    def forward(self, h, scale=1):
        self.calls += 1
        return scale * h


def test_blocks_run_only_to_the_depth_and_equal_states_share_them():
    stack, x = AdaptiveDepth(Counted, 4, 50), torch.ones(2, 4)
    set_depth(stack, 3)
    assert torch.equal(stack.eval()(x, num_samples=5, scale=2), torch.full((5, 2, 4), 27.0))
    assert [block.calls for block in stack.blocks] == [1, 1, 1] + [0] * 47


class Named(nn.Module):
    def forward(self, h):
        return {"state": h}


def test_summary_and_reset():
    stack = AdaptiveDepth(lambda: nn.Linear(4, 4), 4, 5)
    set_depth(stack, 1)
    found, before = fastsb.summary(stack).stacks[0], stack.blocks[0].weight.clone()
    assert (found.depth, found.live_parameters, found.parameters) == (1, 20, 100)
    stack.reset_parameters()
    assert fastsb.summary(stack).depth > 1
    assert not torch.equal(stack.blocks[0].weight, before)


@pytest.mark.parametrize(
    ("make_block", "shape", "message"),
    [
        (nn.Tanh(), (2, 4), "pass lambda"),
        (lambda: torch.tanh, (2, 4), "result of make_block must be a torch.nn.Module"),
        (lambda: nn.Linear(4, 3), (2, 4), "a block's output must have shape"),
        (Named, (2, 4), "a block's output must be a torch.Tensor"),
        (nn.Tanh, (4, 2), "set feature_dim"),
    ],
)
def test_errors(make_block, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AdaptiveDepth(make_block, 4)(torch.ones(shape))
