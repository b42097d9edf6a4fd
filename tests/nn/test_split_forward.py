"""What does not depend on a draw runs once, and the results are those of separate calls."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

import fastsb
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP, Sampler, inference, run_samples
from fastsb.training import CategoricalLikelihood, fit, predict


class Net(nn.Module):
    def __init__(self, body, momentum=0.1):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3, momentum=momentum), nn.ReLU(True), nn.Flatten()
        )
        self.norm, self.instance = nn.BatchNorm1d(6), nn.InstanceNorm1d(2, track_running_stats=True)
        self.stack = AdaptiveDepthMLP(6, 3, norm=False)
        self.blocks = AdaptiveDepth(lambda: nn.Sequential(nn.Linear(6, 6), nn.ReLU(True)), 6, 2)
        self.head, self.body = nn.Linear(6, 3), body

    def forward(self, x):
        return self.head(self.body(self, x))


def chain(net, x):
    return net.stack(net.backbone(x))


def late_branch(net, x):
    return net.stack(x.flatten(1)[:, :6]) + net.backbone(x)


def dropout(net, x):
    return net.stack(F.dropout(net.norm(net.backbone(x)), 0.3, net.training))


def one_norm_twice(net, x):
    return net.norm(net.stack(net.norm(net.backbone(x))))


def statistics_as_input(net, x):
    return net.stack(net.norm(net.backbone(x)) + net.norm.running_mean)


def instance_norm(net, x):
    return net.stack(net.backbone(x) + net.instance(x).flatten(1)[:, :6])


def in_place(net, x):
    h = net.backbone(x) * 2
    h += net.stack(x.flatten(1)[:, :6])
    return h


def in_place_with_a_view(net, x):
    h = net.backbone(x) * 2
    first = h[:, :1]
    h += net.stack(x.flatten(1)[:, :6])
    return h + first


def blocks(net, x):
    return net.blocks(net.backbone(x) - 1)


BODIES = [
    *(chain, late_branch, dropout, one_norm_twice, statistics_as_input, instance_norm),
    *(in_place, in_place_with_a_view, blocks),
]


def count_convolutions(function):
    with profile() as profiler:
        result = function()
    return result, sum(event.name == "aten::convolution" for event in profiler.events())


@pytest.mark.parametrize(("body", "momentum"), [*((body, 0.1) for body in BODIES), (chain, None)])
def test_training_equals_separate_calls(body, momentum):
    net, x = Net(body, momentum), torch.randn(9, 2, 4)
    twin, sampler = copy.deepcopy(net), Sampler(net)
    for rows in (x, x[:5]):
        torch.manual_seed(1)
        got, convolutions = count_convolutions(lambda rows=rows: sampler.in_training(rows, 4))
        state = torch.get_rng_state()
        torch.manual_seed(1)
        expected = run_samples(twin, rows, 4)
        assert torch.equal(state, torch.get_rng_state())
        assert convolutions == (4 if body is in_place_with_a_view else 1)
        assert_close(got, expected)
        (got.square().mean() + expected.square().mean()).backward()
    assert_close(net.state_dict(), twin.state_dict())
    assert_close([p.grad for p in net.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize("body", BODIES)
def test_sampling_equals_separate_calls(body):
    net, x = Net(body), torch.randn(9, 2, 4)
    with inference(net, torch.Generator().manual_seed(3)):
        expected = run_samples(net, x, 6)
    assert torch.equal(fastsb.sample(net, x, 6, seed=3), expected)


def test_fit_and_predict_run_the_backbone_once():
    net, likelihood, x, y = Net(chain), CategoricalLikelihood(), torch.randn(9, 2, 4), [0, 1, 2] * 3
    _, count = count_convolutions(lambda: fit(net, likelihood, x, y, epochs=4, depth_search=False))
    assert count == 5  # One is the trial before the first step.
    assert net.backbone[1].num_batches_tracked == 20
    assert count_convolutions(lambda: predict(net, likelihood, x))[1] == 1
