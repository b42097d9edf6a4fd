"""Saving runs no code of the user's that has effects, and still knows what that code computes."""

import collections
import functools
import logging
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb._structure import changing_hooks
from fastsb.io import deserialise, serialise_any

SEEN, TOTALS, CALLS = [], collections.defaultdict(list), 0
LOGGER = logging.getLogger("user")


@pytest.fixture(autouse=True)
def _nothing_seen(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    SEEN.clear()
    TOTALS.clear()


def chain():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)).eval()


class Meter:
    def __init__(self):
        self.total, self.count, self.largest = torch.zeros(6), 0, 0.0

    def add(self, values):
        self.total += values.detach().sum(0)
        self.count += len(values)
        self.largest = max(self.largest, float(values.max()))

    def __call__(self, module, inputs, output):
        self.add(output)


def count_calls(module, inputs, output):
    global CALLS
    CALLS += 1
    return output


def write_files(module, inputs, output):
    torch.save(output, "output.pt")
    np.save("output.npy", output.detach().numpy())
    with open("log.txt", "a") as file:
        file.write(f"{output.mean():.3f}\n")


def check_finite(module, inputs, output):
    rows, _ = output.shape
    if isinstance(output, tuple):
        output = output[0]
    if torch.isnan(output).any() or math.isinf(output.sum().item()):
        raise FloatingPointError(f"{rows} rows")


def keep(index, module, inputs, output):
    TOTALS[index].append([tensor.cpu() for tensor in inputs])


METER = Meter()
WATCHERS = {
    "list": lambda m, i, out: SEEN.append(i[0].abs().max().item()),
    "print": lambda m, i, out: print(type(m).__name__, out.shape),
    "log": lambda m, i, out: LOGGER.error("%s", out),
    "attribute": lambda m, i, out: setattr(m, "last", out),
    "random": lambda m, i, out: SEEN.append(out[torch.randperm(3)]),
    "object": METER,
    "method": METER.__call__,
    "partial": functools.partial(keep, 1),
    "global": count_calls,
    "files": write_files,
    "raises": check_finite,
}


@pytest.mark.parametrize("name", WATCHERS)
def test_a_hook_that_watches_sees_nothing(name, tmp_path, capsys, caplog):
    net, x = chain(), torch.randn(3, 4)
    expected, generator = net(x), torch.get_rng_state()
    net[0].register_forward_hook(WATCHERS[name])
    assert torch.equal(deserialise(serialise_any(net))(x), expected)
    assert (SEEN, TOTALS, CALLS, METER.count, METER.total.any()) == ([], {}, 0, 0, False)
    assert (capsys.readouterr().out, caplog.text, [*tmp_path.iterdir()]) == ("", "", [])
    assert not hasattr(net[0], "last")
    assert torch.equal(torch.get_rng_state(), generator)


def clip_if_large(module, inputs, output):
    if float(output.abs().max()) > 1e6:
        output.clamp_(-1, 1)


def change_large_batches(module, inputs, output):
    if len(output) > 1000:
        output = output / 2
    return output


def change_a_view(module, inputs, output):
    view = output.detach().view(-1)
    view *= 2


def change_through_a_list(module, inputs, output):
    SEEN.append(output)
    SEEN[-1][0] = 0


def change_through_numpy(module, inputs, output):
    np.clip(array := output.detach().numpy(), 0, 1, out=array)


def change_the_weights(module, inputs, output):
    module.weight.data = module.weight.data.sign()


def change_a_setting(module, inputs, output):
    module.in_features = 3


def change_if_caught(module, inputs, output):
    try:  # noqa: SIM105
        output.zero_()
    except Exception:
        pass


class ChangesLater:
    calls = 0

    def __call__(self, module, inputs, output):
        self.calls += 1
        return -output if self.calls > 10_000 else None


def relu_in_place(module, inputs, output):
    F.relu(output, True)


CHANGERS = [clip_if_large, change_large_batches, change_a_view, change_through_a_list]
CHANGERS += [change_through_numpy, change_the_weights, change_a_setting, change_if_caught]
CHANGERS += [ChangesLater(), relu_in_place, lambda m, i, out: i[0], lambda m, i, out: (out,)]
CHANGERS += [lambda m, i, out: SEEN.append(np.copyto(out.detach().numpy(), 0))]


@pytest.mark.parametrize("hook", CHANGERS)
def test_a_hook_that_may_change_the_output_must_be_in_the_loaded_model(hook):
    net, other = chain(), chain()
    net[0].register_forward_hook(hook)
    with pytest.warns(UserWarning, match="only with into="):
        data = serialise_any(net)
    with pytest.raises(ValueError, match=r"hook.*into=model"):
        deserialise(data)
    with pytest.raises(ValueError, match="at 0 must have the hook"):
        deserialise(data, into=other)
    other[0].register_forward_hook(hook)
    assert torch.equal(deserialise(data, into=other)[0].weight, net[0].weight)
    assert not SEEN


def test_hooks_before_the_forward_pass():
    net = chain()
    net[0].register_forward_pre_hook(lambda m, args: args)
    net[1].register_forward_pre_hook(lambda m, args, kwargs: (args, kwargs), with_kwargs=True)
    net[2].register_forward_pre_hook(lambda m, args, kwargs: kwargs.clear(), with_kwargs=True)
    assert [*changing_hooks(net)] == [net[2]]


class Busy(nn.Module):
    instances_called = 0

    def __init__(self):
        super().__init__()
        self.layers, self.calls, self.history, self.modes = chain(), 0, [], SEEN
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def train(self, mode=True):
        self.modes.append(mode)
        return super().train(mode)

    def note(self, x):
        TOTALS["inputs"].append(x)
        LOGGER.error("called")
        print("called")

    @torch.no_grad()
    def forward(self, x):
        self.calls += 1
        Busy.instances_called += 1
        self.steps += 1
        self.history.append(x)
        self.note(x)
        return F.gelu(self.layers(x.view(-1, int(np.prod((2, 2))))))


def test_a_forward_with_effects_is_traced_without_them(capsys, caplog):
    net, x = Busy(), torch.randn(3, 4)
    net.register_forward_hook(WATCHERS["list"])
    with nn.modules.module.register_module_forward_hook(WATCHERS["list"]):
        data = serialise_any(net)
    assert (net.calls, Busy.instances_called, net.steps, net.history) == (0, 0, 0, [])
    assert (SEEN, TOTALS, capsys.readouterr().out, caplog.text) == ([], {}, "", "")
    assert net.training
    assert torch.equal(deserialise(data)(x), net(x))


class ReadsItsHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = chain()
        self.layers[0].register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.features = output

    def forward(self, x):
        return self.layers(x) + self.features[:, :2]


def test_compress_shows_a_hook_only_real_rows_and_keeps_one_that_is_needed():
    net, x = chain(), torch.randn(20, 4)
    y = net(x).argmax(1)
    net[0].register_forward_hook(WATCHERS["list"])
    assert torch.equal(fastsb.compress(net, (x, y), budget=0)(x).argmax(1), y)
    assert x.abs().max().item() == max(SEEN)
    net = ReadsItsHook().eval()
    y = net(x).argmax(1)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(fastsb.compress(net, (x, y), budget=0)(x).argmax(1), y)
