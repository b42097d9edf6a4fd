"""What `save`, `compress` and `export_onnx` write computes what they were given, or is refused."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fastsb
from fastsb.io import open_session
from fastsb.nn import LWTALinear


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.conv, self.dropout, self.step = nn.Conv2d(1, 4, 3), nn.Dropout(), step

    def forward(self, x):
        return self.step(self, x, self.conv(x))


def _in_autocast(net, x, h):
    with torch.autocast("cpu"):
        return h.relu() if not isinstance(h, torch.Tensor) else h.bfloat16().relu()


STORED = {
    "rows of the input": lambda net, x, h: h.view(x.size(0), -1),
    "rows by shape": lambda net, x, h: h.reshape((h.shape[0], 144)),
    "whole rows": lambda net, x, h: h.view(-1, 144),
    "parts of rows": lambda net, x, h: h.view(-1, 6),
    "several rows": lambda net, x, h: h.view(-1, 288),
    "the last axis": lambda net, x, h: h.view(-1, h.size(-1)),
    "channels": lambda net, x, h: (p := F.adaptive_avg_pool2d(h, 1)).view(-1, p.size(1)),
    "dropout": lambda net, x, h: F.dropout(h, 0.5, net.training),
    "softmax": lambda net, x, h: F.softmax(h, 1, dtype=torch.float32),
}
REFUSED = {
    "depends on the input": lambda net, x, h: F.avg_pool2d(h, h.size(3)),
    "adaptive_avg_pool2d": lambda net, x, h: F.avg_pool2d(h, h.shape[2:]),
    "training=True": lambda net, x, h: F.dropout(h, 0.5, training=True),
    "pass self.training": lambda net, x, h: F.dropout(h),
    "in train": lambda net, x, h: net.dropout.train()(h),
    "reshapes": lambda net, x, h: h.view(h.size(1), -1),
    "flatten": lambda net, x, h: h.view(-1, 6).view(x.size(0), -1),
    "no layer does": lambda net, x, h: h.view(-1, h.size(1)),
    "float64": lambda net, x, h: h.softmax(1, dtype=torch.float64),
    "other outputs": lambda net, x, h: h.relu() if isinstance(h, torch.Tensor) else h,
    "than it does": _in_autocast,
}


@pytest.mark.parametrize("step", STORED)
def test_a_stored_class_computes_the_same(step, tmp_path):
    net, x = Net(STORED[step]).eval(), torch.randn(2, 1, 8, 8)
    fastsb.save(net, tmp_path / "net")
    assert torch.equal(fastsb.load(tmp_path / "net")(x), net(x))


@pytest.mark.parametrize("cause", REFUSED)
def test_a_class_that_would_compute_otherwise_is_not_rebuilt(cause, tmp_path):
    net = Net(REFUSED[cause])
    with warnings.catch_warnings(action="ignore"):
        fastsb.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match=f"(?s){cause}.*into=model"):
        fastsb.load(tmp_path / "net")
    again = fastsb.load(tmp_path / "net", into=Net(REFUSED[cause]))
    assert torch.equal(again.conv.weight, net.conv.weight)


def _chain():
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(), LWTALinear(6, 2, competitors=1))


def _rows(width=4):
    return torch.randn(50, width), torch.arange(50) % 2


def _silence(module, inputs, output):
    output[:, 0] = 0


def _silence_data(module, inputs, output):
    output.data.mul_(2)


class AlwaysRandom(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].train()
        return self


PATCHES = {
    "output": lambda net: net[0].register_forward_hook(lambda m, i, out: 2 * out),
    "in place": lambda net: net[0].register_forward_hook(_silence),
    "through data": lambda net: net[0].register_forward_hook(_silence_data),
    "input": lambda net: net[2].register_forward_pre_hook(lambda m, i: i[0].abs()),
    "container": lambda net: net.register_forward_hook(lambda m, i, out: out.exp()),
    "forward": lambda net: setattr(net[1], "forward", torch.sin),
    "mode": lambda net: setattr(net, "__class__", AlwaysRandom),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patched_layer_is_neither_rebuilt_nor_compressed(patch, tmp_path):
    PATCHES[patch](net := _chain())
    own_class = patch == "mode"  # which `into` brings along, so there is nothing to warn of
    with nullcontext() if own_class else pytest.warns(UserWarning, match="only with into="):
        fastsb.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match=r"(hook|forward|train\(\)).*into=model"):
        fastsb.load(tmp_path / "net")
    with pytest.raises(TypeError, match=r"hook|forward|train\(\)"):
        fastsb.compress(net, _rows(), budget=1)


def test_hooks_that_only_watch_are_left_out(tmp_path):
    net, x = _chain().eval(), torch.randn(3, 4)
    net[0].register_forward_hook(lambda m, i, out: setattr(m, "last", out))
    net[2].register_forward_pre_hook(lambda m, args, kwargs: None, with_kwargs=True)
    fastsb.save(net, tmp_path / "net")
    assert torch.equal(fastsb.load(tmp_path / "net")(x), net(x))
    assert fastsb.compress(net, _rows(), budget=1)(x).shape == (3, 2)


def test_a_pruned_layer_names_the_remedy_and_still_exports(tmp_path):
    net, x = _chain().eval(), torch.randn(3, 4)
    prune.l1_unstructured(net[0], "weight", 0.5)
    net[2].register_forward_hook(lambda m, i, out: 2 * out)
    with pytest.warns(UserWarning, match=r"prune\.remove"):
        fastsb.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match=r"prune\.remove"):
        fastsb.compress(net, _rows(), budget=1)
    with torch.autocast("cpu"):
        fastsb.export_onnx(net, tmp_path / "net.onnx")
    (got,) = open_session((tmp_path / "net.onnx").read_bytes()).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), net(x))


class Flat(nn.Module):
    def __init__(self, shortcut=False):
        super().__init__()
        self.conv, self.out, self.shortcut = nn.Conv2d(1, 4, 3), nn.Linear(36, 2), shortcut

    def forward(self, x):
        h = self.conv(x)
        if self.shortcut and isinstance(h, torch.Tensor):
            h = h.relu()
        return self.out(h.view(-1, 36))


def test_compress_shrinks_through_a_view_and_ignores_autocast():
    net, x = Flat().eval(), torch.randn(40, 1, 5, 5)
    net.out.weight.data[:, :9] = 0
    small = fastsb.compress(net, (x, net(x).argmax(1)), budget=0)
    assert small.layers[0].out_channels == 3
    with torch.autocast("cpu"):
        again = fastsb.compress(net, (x, small(x).argmax(1)), budget=0)
    assert again.report.before.ece == small.report.before.ece


def test_compress_keeps_a_class_whose_trace_would_compute_otherwise():
    net, x = Flat(shortcut=True).eval(), torch.randn(40, 1, 5, 5)
    small = fastsb.compress(net, (x, net(x).argmax(1)), budget=0)
    assert type(small) is Flat
    assert torch.equal(small(x).argmax(1), net(x).argmax(1))
