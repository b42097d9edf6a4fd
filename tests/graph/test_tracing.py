"""A traced graph does what `forward` does, and tracing changes nothing."""

import contextlib
import functools
import itertools
import logging
import math
import random
import re
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from fastsb import backend
from fastsb._graph import UnsupportedError, substitute, trace
from fastsb._graph._tracing import Tracer, _is_named_random
from fastsb.models import METHODS, MLP, LeNet5, LeNet300, create
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
CALLS, SEEN, TICKS = 0, [], itertools.count()
LOG = logging.getLogger(__name__)


@dataclass
class Config:
    scale: float = 2.0

    @property
    def root(self):
        return math.sqrt(self.scale)


class Net(nn.Module):
    """It applies `body(self, h)` between a linear layer and a stack."""

    def __init__(self, body=lambda self, h: h):
        super().__init__()
        self.first, self.stack = nn.Linear(4, 4), AdaptiveDepthMLP(4, 3)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.named = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Dropout(0.3)})
        self.register_buffer("count", torch.zeros(()))
        self.body, self.config, self.calls, self.notes = body, Config(), 0, {}
        self.generator, self.steps = np.random.default_rng(0), iter(range(1000))
        self.activation = functools.partial(F.leaky_relu, negative_slope=0.3)

    def forward(self, x):
        return self.stack(self.body(self, self.first(x.view(x.size(0), -1))))


class Subclass(nn.Linear):
    def forward(self, x):
        assert isinstance(x, torch.Tensor)
        assert x.dim() == 2
        return 2 * super().forward(x)


def loop(self, h):
    for i, layer in enumerate(self.layers[1:]):
        h += layer(h.clone()).relu_() / (i + 1) if isinstance(layer, nn.Linear | nn.Conv1d) else 0
    return h


def halves(self, h):
    import torch.nn.functional as functional

    rows, units = h.shape
    left, right = h.chunk(2, dim=-1)
    return torch.cat([functional.silu(right), left], 1).view(rows, units)


PURE = {
    "loop": lambda: Net(loop),
    "halves": lambda: Net(halves),
    "mode": lambda: Net(lambda self, h: h.tanh() if self.training else h.sin()),
    "config": lambda: Net(lambda self, h: np.sqrt(2) * self.activation(h) / self.config.root),
    "dict": lambda: Net(lambda self, h: sum(layer(h) for layer in self.named.values())),
    "new module": lambda: Net(lambda self, h: nn.ELU(0.5)(h)),
    "noise": lambda: Net(lambda self, h: h + torch.randn(len(h), 4) + self.count),
    "device": lambda: Net(lambda self, h: h.to(next(self.parameters()).device)),
    "subclass": lambda: Subclass(4, 2),
    "blocks": lambda: AdaptiveDepth(lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU()), 4, 3),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Flatten()
    ),
    "transformer": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    ),
    "lwta": lambda: LeNet300(4, 2),
    **{name: functools.partial(create, name, 4, 2, width=4, depth=2) for name in METHODS},
}


def run(graph, x):
    results = graph.bind(x)
    for node in graph.nodes:
        results[node] = node.run(results)
    return substitute(graph.output, results.__getitem__)


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", PURE)
def test_a_graph_gives_the_models_outputs_for_any_number_of_rows(name, training):
    model = PURE[name]().train(training)
    state = torch.get_rng_state()
    graph = trace(model, X[:2])
    assert torch.equal(torch.get_rng_state(), state)
    with backend("reference"):  # In eval() an MLP is otherwise one kernel, with its own rounding.
        assert_close(seeded(run, graph, X), seeded(model, X), rtol=0, atol=0)
    if not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state()):
        assert any(node.is_random for node in graph.nodes)


def test_num_samples_and_images():
    model = MLP(4, width=4)
    graph = trace(model, X, num_samples=3)
    assert_close(seeded(run, graph, X), seeded(model, X, num_samples=3))
    names = [node.name for node in trace(LeNet5(), torch.zeros(2, 1, 28, 28)).nodes]
    assert names.count("LWTAConv2d") == 2


def test_a_model_with_nothing_to_draw_has_no_random_node():
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.LayerNorm(4))
    for model in plain.eval(), create("ensemble", 4, width=4).members[0]:
        assert not any(node.is_random for node in trace(model, X).nodes)


def test_every_public_operation_that_torch_marks_as_random_is_known():
    for name in {*dir(torch), *dir(torch.Tensor), *dir(F)}:
        if not name.startswith("_") and hasattr(packet := getattr(torch.ops.aten, name, 0), "op"):
            tags = {tag for kind in packet.overloads() for tag in getattr(packet, kind).tags}
            assert torch.Tag.nondeterministic_seeded not in tags or _is_named_random(name), name


def test_tracing_leaves_no_cycle_that_holds_the_model():
    model = Net(loop)
    trace(model, X)
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_another_thread_can_use_the_model_while_it_is_traced(monkeypatch):
    model, outputs, record = Net(loop).eval(), [], Tracer.record

    def record_beside_a_call(*args):
        outputs.append(pool.submit(model, X).result())
        return record(*args)

    monkeypatch.setattr(Tracer, "record", record_beside_a_call)
    with ThreadPoolExecutor(1) as pool:
        graph = trace(model, X)
    assert_close(outputs, [run(graph, X)] * max(len(outputs), 1))


def count_on_self(self, h):
    self.calls += 1
    return h if self.calls < 100 else -h


def count_in_global(self, h):
    global CALLS
    CALLS += 1
    return h


def count_in_buffer(self, h):
    self.count.data += 1
    return h


def count_in_closure():
    calls = 0

    def body(self, h):
        nonlocal calls
        calls += 1
        return h

    return body


def hide_errors(self, h):
    try:
        return h * random.random()
    except BaseException:
        return h


IMPURE = {
    "forward changes model.calls": count_on_self,
    "changes the global CALLS": count_in_global,
    "forward changes model.count": count_in_buffer,
    "forward changes calls": count_in_closure(),
    "forward changes SEEN": lambda self, h: SEEN.append(1) or h,
    "forward changes model.notes": lambda self, h: self.notes.setdefault("h", h),
    "forward changes model.config.scale": lambda self, h: setattr(self.config, "scale", 1) or h,
    "a default argument": lambda self, h, seen=[]: seen.append(1) or h,
    "forward calls random.random": lambda self, h: h * random.random(),
    "np.random.rand": lambda self, h: h * np.random.rand(),
    "model.generator.normal": lambda self, h: h * self.generator.normal(),
    "forward calls time.time": lambda self, h: h * time.time(),
    "forward uses TICKS": lambda self, h: h * next(TICKS),
    "forward uses model.steps": lambda self, h: h * next(self.steps),
    "forward calls print": lambda self, h: print("called") or h,
    "forward calls LOG.warning": lambda self, h: LOG.warning("called") or h,
    "forward calls torch.manual_seed": lambda self, h: torch.manual_seed(0) and h,
    "forward calls model.stack.eval": lambda self, h: self.stack.eval() and h,
    "depends on the values": lambda self, h: h if h.sum() > 0 else -h,
    "the size of a batch": lambda self, h: h if len(h) > 2 else -h,
    "passes on a function": lambda self, h: h.register_hook(lambda grad: 2 * grad) and h,
    "has a try or with statement": hide_errors,
}


@pytest.mark.parametrize("reason", IMPURE)
def test_python_state_is_refused_and_left_alone(reason, capsys, caplog):
    model = Net(IMPURE[reason])
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    with pytest.raises(UnsupportedError, match=re.escape(reason)):
        trace(model, X)
    assert (model.calls, model.count, model.notes, model.config) == (0, 0, {}, Config())
    assert (CALLS, SEEN, repr(TICKS), next(model.steps)) == (0, [], "count(0)", 0)
    assert model.generator.normal() == np.random.default_rng(0).normal()
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert model.stack.training
    assert not capsys.readouterr().out + caplog.text


def test_state_in_a_block_or_inside_a_builtin_layer_is_refused():
    blocks = AdaptiveDepth(lambda: Net(count_on_self), 4, 2, adds_residual=False)
    with pytest.raises(UnsupportedError, match=r"changes model\.blocks\.0\.calls"):
        trace(blocks, X)
    layer = nn.TransformerEncoderLayer(4, 2, activation=lambda h: h * random.random())
    with pytest.raises(UnsupportedError, match=r"model\.activation is a function"):
        trace(layer, X)


class Marked(torch.Tensor):
    pass


def nothing(*args):
    return None


CUSTOMISED = {
    "model.first has a forward hook": lambda m, _: m.first.register_forward_hook(nothing),
    "model.stack.sticks has a forward": lambda m, _: m.stack.sticks.register_forward_pre_hook(
        nothing
    ),
    "model has a backward hook": lambda m, _: m.register_full_backward_hook(nothing),
    "for every module": lambda m, _: nn.modules.module.register_module_forward_hook(nothing),
    "model.first.bias has a gradient hook": lambda m, _: m.first.bias.register_hook(nothing),
    "has a parametrisation": lambda m, _: nn.utils.parametrizations.weight_norm(m.first) and None,
    "model.first.forward has been": lambda m, patch: patch.setattr(m.first, "forward", nothing),
    "a method of Linear": lambda m, patch: patch.setattr(nn.Linear, "forward", nothing),
    "a method of Module": lambda m, patch: patch.setattr(nn.Module, "__call__", nothing),
    "functional.linear has been": lambda m, patch: patch.setattr(F, "linear", nothing),
    "functional.relu has been": lambda m, patch: patch.setattr(F, "relu", F.silu),
    "torch.tanh has been": lambda m, patch: patch.setattr(torch, "tanh", torch.sin),
    "Tensor.__add__ has been": lambda m, patch: patch.setattr(torch.Tensor, "__add__", nothing),
    "is a Marked": lambda m, _: setattr(m, "count", m.count.as_subclass(Marked)),
    "autocast is on": lambda m, _: torch.autocast("cpu"),
    "a mode": lambda m, _: TorchFunctionMode(),
    "intercepts": lambda m, _: torch.autograd.graph.save_on_cpu(),
}


@pytest.mark.parametrize("reason", CUSTOMISED)
def test_a_customised_model_is_refused(reason, monkeypatch):
    model = Net()
    trace(model, X)
    with (
        CUSTOMISED[reason](model, monkeypatch) or contextlib.nullcontext(),
        pytest.raises(UnsupportedError, match=re.escape(reason)),
    ):
        trace(model, X)
