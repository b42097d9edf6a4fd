"""A plain call in eval() takes one kernel, whose description is never out of date."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastsb
from fastsb.models import MLP, create


def trained(net):
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    net(torch.randn(20, 5), num_samples=4)
    return net.eval()


def by_reference(net, x):
    with fastsb.backend("reference"):
        return net(x)


def differentiated(net, x, call):
    outputs = call(net, x * 1)  # A leaf would take the layers one by one.
    return outputs, torch.autograd.grad(outputs.square().sum(), [x, *net.parameters()])


@pytest.mark.parametrize("method", ["mc_dropout", "concrete_dropout", "ibp_dropout", "bal"])
def test_the_baselines(method):
    net, x = trained(create(method, 5, 2, width=9, depth=2)), torch.randn(3, 5)
    for _ in range(2):
        with torch.no_grad():
            assert_close(net(x), by_reference(net, x))
        trained(net.train())


def swap_head_bias(net):
    net.head.bias = nn.Parameter(net.head.bias.detach().clone())


def freeze_and_thaw(net):
    net.requires_grad_(False)(torch.randn(1, 5))
    net.requires_grad_()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


CHANGES = {
    "weights": lambda net: net.stack.weight.data.mul_(2),
    "sticks": lambda net: net.stack.sticks.log_a.data.sub_(2),
    "statistics": lambda net: net.stack.running_mean.data.add_(1),
    "counts": lambda net: net.stack.running_count.data[0].zero_(),
    "new data": lambda net: setattr(net.input.weight, "data", torch.randn(6, 5)),
    "transposed data": lambda net: setattr(net.stack.weight, "data", net.stack.weight.data.mT),
    "shared memory": lambda net: net.share_memory().head.weight.data.add_(1),
    "equal parameter": swap_head_bias,
    "no bias": lambda net: setattr(net.input, "bias", None),
    "assigned state": lambda net: net.load_state_dict(
        trained(MLP(5, width=6, max_depth=3)).state_dict(), assign=True
    ),
    "slope": lambda net: setattr(net.stack, "negative_slope", 0.5),
    "cap": lambda net: setattr(net.stack.sticks, "max_keep_rate", 0.5),
    "head": lambda net: setattr(net, "head", nn.Sequential(nn.Tanh(), nn.Linear(6, 2)).eval()),
    "norm": lambda net: setattr(net, "input_norm", nn.BatchNorm1d(6, eps=1).eval()),
    "class": lambda net: setattr(net.head, "__class__", Shifted),
    "method": lambda net: setattr(net, "_read_out", lambda h: -net.head(h)),
    "hook": lambda net: net.stack.sticks.register_forward_hook(lambda _, args, masks: masks / 2),
    "pre-hook": lambda net: net.head.register_forward_pre_hook(lambda _, args: -args[0]),
    "mode": lambda net: setattr(net.stack, "training", True),
    "pruning": lambda net: prune.l1_unstructured(net.input, "weight", 0.5),
    "parametrisation": lambda net: parametrize.register_parametrization(
        net.head, "weight", Doubled()
    ),
    "sparse buffer": lambda net: net.register_buffer("graph", torch.eye(2).to_sparse()),
    "requires_grad": freeze_and_thaw,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_by_the_next_call(change):
    net, x = trained(MLP(5, width=6, max_depth=3)), torch.randn(4, 5, requires_grad=True)
    net(x.detach())
    CHANGES[change](net)
    got, expected = (differentiated(net, x, call) for call in (MLP.__call__, by_reference))
    assert_close(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (F, "linear"), (MLP, "_stem")])
def test_a_replaced_function_is_called(owner, name, monkeypatch):
    net, x = trained(MLP(5, width=6)), torch.randn(4, 5)
    before, original = net(x), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) + 1)
    assert not torch.allclose(net(x), before)


@torch.no_grad()
def test_modes_and_global_hooks_see_the_layers():
    net, x, seen = trained(MLP(5, width=6)), torch.randn(4, 5), []
    net(x)
    with FlopCounterMode(display=False) as counter:
        net(x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        net(x)
    with torch.autocast("cpu"):
        assert net(x).dtype is torch.bfloat16
    assert counter.get_total_flops() > 0
    assert net.head in seen
    assert net.double()(x.double()).dtype is torch.float64


def test_the_module_is_copied_and_freed_as_before():
    net, x = trained(MLP(5, width=6)), torch.randn(4, 5)
    size, outputs = len(pickle.dumps(net)), net(x).detach()
    twin, reference = copy.deepcopy(net), weakref.ref(net)
    assert len(pickle.dumps(net)) == size
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(got, outputs) for got in pool.map(twin, [x] * 30))
    net.trainer = {"model": net}
    net(x)
    del net
    gc.collect()
    assert reference() is None


def test_backward_uses_the_statistics_of_its_forward_pass():
    net, x = trained(MLP(5, width=6, mask_input=True)), torch.randn(4, 5, requires_grad=True)
    expected = torch.autograd.grad(by_reference(net, x).sum(), x)
    outputs = checkpoint(net, x * 1, use_reentrant=False)
    assert_close(torch.autograd.grad(outputs.sum(), x), expected)
    outputs = net(x * 1)
    net.train()(torch.randn(9, 5) + 3)
    for _ in range(2):
        assert_close(torch.autograd.grad(outputs.sum(), x, retain_graph=True), expected)


def test_second_derivatives_and_gradient_hooks():
    net, x = trained(MLP(5, width=6, activation="gelu")), torch.randn(4, 5, requires_grad=True)
    net.head.weight.register_hook(lambda grad: 2 * grad)

    def penalty_gradient(call):
        (slope,) = torch.autograd.grad(call(net, x * 1).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [net.stack.weight, net.head.weight])

    assert_close(penalty_gradient(MLP.__call__), penalty_gradient(by_reference))


@pytest.mark.parametrize("rows", [4, 40])
def test_awkward_inputs(rows):
    net, x = trained(MLP(5, 2, width=20, max_depth=3)), torch.randn(2 * rows, 10)
    x[2, 4] = torch.nan
    for part in (x[::2, ::2], x[:rows, :5].T.contiguous().T, x[:1, :5].expand(rows, 5), x[:0, :5]):
        assert_close(net(part), by_reference(net, part), equal_nan=True)


def test_inference_mode_leaves_nothing_behind():
    net, x = trained(MLP(5, width=6, max_depth=3)), torch.randn(4, 5, requires_grad=True)
    with torch.inference_mode():
        net(x)
    CHANGES["sticks"](net)
    assert_close(*(differentiated(net, x, call) for call in (MLP.__call__, by_reference)))


@torch.no_grad()
def test_a_weight_that_is_a_plain_attribute():
    net, x = trained(MLP(5, width=6)), torch.randn(4, 5)
    del net.head.weight
    net.head.weight = torch.randn(1, 6)
    net(x)
    net.head.weight.data = torch.randn(1, 6)
    assert_close(net(x), by_reference(net, x))


def test_autocast_in_the_first_call():
    net, x = trained(MLP(5, width=6)), torch.randn(4, 5)
    with torch.autocast("cpu"):
        assert [net(x).dtype, net(x).dtype] == [torch.bfloat16] * 2
    assert_close(net(x), by_reference(net, x))
