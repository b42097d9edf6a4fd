"""The fused route learns what the general one does, whatever the model."""

import copy
import enum
import itertools
import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from fastsb.models import DROPOUTS, MLP, create
from fastsb.nn import AdaptiveDepthMLP
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    _fusing,
    fit,
)
from tests.graph.models import LAYERS, WIDTH, Body, Branching

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, :2].sin()
SETTINGS = {"epochs": 2, "batch_size": 24, "num_samples": 3, "optimizer": "sgd", "seed": 1}


def around(*layers, outputs=2):
    return nn.Sequential(nn.Linear(3, WIDTH), *layers, nn.Linear(WIDTH, outputs))


def assert_routes_agree(model, likelihood=None, data=(X, Y), *, route="fused", **settings):
    """A hook that does nothing sends a copy down the general route. Return the first's history."""
    ours = nn.ModuleList([model, likelihood or GaussianLikelihood()])
    theirs = copy.deepcopy(ours)
    theirs[0].register_forward_hook(lambda *_: None)
    history, expected = (fit(*pair, *data, **SETTINGS | settings) for pair in (ours, theirs))
    assert (history.route, expected.route) == (route, "general"), history.reason
    assert history.loss == pytest.approx(expected.loss, rel=1e-4)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=2e-4, atol=2e-5)
    return history


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_after_a_stack(name):
    assert_routes_agree(around(AdaptiveDepthMLP(WIDTH, 2), LAYERS[name]()))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 12)) for seed in range(150)]
)
def test_random_models_that_branch(seed):
    assert_routes_agree(Branching(seed, 3, 2), lr=3e-3)


class TwoStacks(nn.Module):
    """It takes `num_samples`, and has dropout both before and after the axis of samples."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))
        self.first, self.second = AdaptiveDepthMLP(WIDTH, 2), LAYERS["blocks"]()
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x, num_samples=None):
        h = self.stem(x)
        out = F.dropout(self.first(h, num_samples), 0.1, self.training) + h
        return self.head(self.second(out, sample_dim=None if num_samples is None else 0))


def frozen_front():
    front = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout())
    return around(front.eval().requires_grad_(False), AdaptiveDepthMLP(WIDTH, 2))


def holding(function, **parts):
    body = Body(function)
    for name, part in parts.items():
        body.register_buffer(name, part) if torch.is_tensor(part) else setattr(body, name, part)
    return body


MODELS = {
    "two stacks": TwoStacks,
    "nothing to draw": lambda: around(nn.BatchNorm1d(WIDTH), nn.GELU()),
    "a norm before the stack": lambda: around(nn.BatchNorm1d(WIDTH), AdaptiveDepthMLP(WIDTH, 2)),
    "two dropouts": lambda: around(nn.Dropout(0.1), nn.Tanh(), nn.Dropout(0.4, inplace=False)),
    "a frozen front": frozen_front,
    "frozen weights in training": lambda: around(AdaptiveDepthMLP(WIDTH, 2).requires_grad_(False)),
    "an ensemble's member": lambda: create("ensemble", 3, 2, width=WIDTH, depth=2).members[0],
    "an expanded buffer": lambda: around(
        holding(lambda self, h: h * self.two, two=torch.tensor(2.0).expand(WIDTH))
    ),
    "an attribute called type": lambda: around(holding(lambda self, h: h, type="dense")),
    "a ParameterList": lambda: around(
        holding(lambda self, h: h @ self.weights[0], weights=nn.ParameterList([torch.eye(WIDTH)]))
    ),
    "no dropout": lambda: create("mc_dropout", 3, 2, width=WIDTH, depth=2, p=0.0),
    **{
        f"{name}, {masks=}": lambda name=name, masks=masks: create(
            name, 3, 2, width=WIDTH, depth=2, mask_input=masks
        )
        for name, masks in itertools.product(DROPOUTS, (False, True))
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_whole_models(name):
    assert_routes_agree(MODELS[name]())


class Named(NamedTuple):
    state: torch.Tensor
    logits: torch.Tensor


class Outputs(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.body, self.arrange = around(AdaptiveDepthMLP(WIDTH, 2), outputs=4), arrange

    def forward(self, x):
        return self.arrange(self.body(x.view(x.shape[0], -1)))


@pytest.mark.parametrize(
    ("arrange", "likelihood", "y"),
    [
        (lambda out: out[:, :2], lambda: GaussianLikelihood(outputs=2), Y),
        (lambda out: (out[:, 3:], out), GaussianLikelihood, Y[:, 0]),
        (lambda out: {"state": -out, "logits": out}, CategoricalLikelihood, X.argmax(1)),
        (lambda out: Named(-out, logits=out), CategoricalLikelihood, X.argmax(1)),
        (lambda out: F.log_softmax(out, dim=1), CategoricalLikelihood, X.argmax(1)),
        (lambda out: out[:, 1:], BernoulliLikelihood, X > 0),
        (lambda out: out, HeteroscedasticLikelihood, Y),
        (lambda out: (out[:, 2:], out[:, :2]), HeteroscedasticLikelihood, Y),
    ],
)
def test_likelihoods_and_forms_of_output(arrange, likelihood, y):
    assert_routes_agree(Outputs(arrange), likelihood(), (X.view(60, 1, 3), y))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = around(LAYERS["stack"]()), nn.Linear(2, 2)

    def forward(self, wide, narrow):
        h = self.right(narrow.flatten(1))
        return self.left(wide) * h.view(h.size(0), h.size(1))


@pytest.mark.parametrize("form", ["tuple", "mapping", "loader"])
def test_several_inputs(form):
    x = X, Y.view(60, 2, 1).cos()
    rows = [((wide, narrow), y) for wide, narrow, y in zip(*x, Y, strict=True)]
    data = {
        "tuple": (x, Y),
        "mapping": ({"narrow": x[1], "wide": x[0]}, Y),
        "loader": (DataLoader(rows, batch_size=24, drop_last=True),),
    }
    assert_routes_agree(Towers(), data=data[form])


def test_dropout_in_blocks_of_steps_that_span_epochs():
    assert_routes_agree(around(Body(lambda self, h: F.dropout(h, 0.2, self.training))), epochs=12)


@pytest.mark.parametrize("name", ["transformer's stack", "blocks"])
def test_with_adam_a_depth_search_and_validation(name):
    """These have no batch norm, before which a bias has only rounding errors for Adam to follow."""
    model = around(nn.Dropout(0.1), LAYERS[name]())
    settings = {"epochs": 18, "optimizer": "adamw", "lr": 1e-4, "validation": (X, Y)}
    assert_routes_agree(model, num_samples=2, **settings)


@pytest.mark.parametrize("options", [{"batch_size": 28, "shuffle": True}, {"batch_size": 2}])
def test_from_a_loader(options):
    """The first has a small last batch, and the second holds the norms to running statistics."""
    loader = DataLoader(TensorDataset(X, Y), **options)
    model = around(nn.BatchNorm1d(WIDTH), AdaptiveDepthMLP(WIDTH, 2), nn.Dropout(0.1))
    assert_routes_agree(model, data=(loader,), batch_size=options["batch_size"], lr=1e-3)


def flip_after_some_calls(self, h):
    self.calls = getattr(self, "calls", 0) + 1
    return h if self.calls < 12 else -h


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (flip_after_some_calls, "forward changes model.1.calls"),
        (lambda self, h: h * random.random(), "forward calls random.random"),
        (lambda self, h: h * np.random.rand(), "np.random.rand"),
        (lambda self, h: h + torch.randn_like(h), "randn_like in model.1 has no fused kernel"),
        (lambda self, h: h if h[0, 0] > 0 else -h, "depends on the values"),
    ],
)
def test_python_state_and_randomness_take_the_general_route(function, reason):
    model = around(Body(function), AdaptiveDepthMLP(WIDTH, 2))
    assert re.search(re.escape(reason), assert_routes_agree(model, route="general").reason)


def shrink_after_each_validation(self, h):
    if not self.training:
        self.factor = 0.9 * self.factor
    return h * self.factor


def test_state_that_changes_between_steps_is_traced_again():
    model = around(Body(shrink_after_each_validation))
    model[1].factor = 1.0
    assert_routes_agree(model, epochs=4, num_samples=1, validation=(X, Y))
    assert model[1].factor < 0.9**4


class Options:
    factor = 1.0


OPTIONS, FACTORS, FACTOR = Options(), {"h": 1.0}, 1.0


def scale_by_outside_state(self, h):
    return self.left(h) / self.spread * (OPTIONS.factor * FACTORS["h"] * FACTOR)


def change_the_global():
    global FACTOR
    FACTOR = -1.0


def change_the_options():
    OPTIONS.factor = -1.0


class Meddling(TensorDataset):
    """Calls a function in the middle of the last epoch, as a callback would."""

    def __init__(self, function):
        super().__init__(X, Y)
        self.function, self.rows_read = function, 0

    def __getitem__(self, index):
        self.rows_read += 1
        if self.rows_read == 280:
            self.function()
        return super().__getitem__(index)


def double(_module, _inputs, output):
    return 2 * output


MID_RUN_CHANGES = {
    "a global": lambda _: change_the_global,
    "an attribute of a global": lambda _: change_the_options,
    "a global dict": lambda _: lambda: FACTORS.update(h=-1.0),
    "a buffer's data": lambda model: lambda: model[1].spread.data.neg_(),
    "a layer of a Sequential": lambda model: lambda: model.__setitem__(2, nn.ReLU()),
    "a frozen layer": lambda model: lambda: model[0].requires_grad_(False),
    "a hook": lambda model: lambda: model[2].register_forward_hook(double),
    "a gradient hook": lambda model: lambda: model[0].weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("name", MID_RUN_CHANGES)
def test_a_change_by_a_loaders_code_counts_from_its_own_batch(name, monkeypatch):
    results = []
    for route in ("fused", "general", "unchanged"):
        for key, value in {"OPTIONS": Options(), "FACTORS": {"h": 1.0}, "FACTOR": 1.0}.items():
            monkeypatch.setitem(globals(), key, value)
        torch.manual_seed(0)
        model, likelihood = around(Body(scale_by_outside_state), nn.Tanh()), GaussianLikelihood()
        if route == "general":
            model.register_forward_hook(lambda *_: None)
        loader = DataLoader(
            Meddling(int if route == "unchanged" else MID_RUN_CHANGES[name](model)), 6
        )
        fit(model, likelihood, loader, epochs=5, optimizer="sgd", schedule="constant", seed=0)
        results.append(nn.utils.parameters_to_vector(model.parameters()))
    assert_close(results[0], results[1], rtol=2e-4, atol=2e-5)
    assert (results[0] - results[2]).abs().max() > 1e-3


class Mode(str, enum.Enum):  # noqa: UP042
    SCALED = "scaled"


class Unregistered(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]

    def forward(self, h):
        return self.layers[0](h)


class Doubled(AdaptiveDepthMLP):
    def _run(self, *args):
        return 2 * super()._run(*args)


GENERAL_LAYERS = {
    "uses Mode.SCALED as a key": lambda: Body(
        lambda _, h: h * (1.0001 if Mode.SCALED in {"scaled"} else 1)
    ),
    "a parameter that fit does not train": lambda: Unregistered(nn.Linear(WIDTH, WIDTH)),
    "is not registered as a part": lambda: Unregistered(AdaptiveDepthMLP(WIDTH, 2)),
    "overrides the stack's method _run": lambda: Doubled(WIDTH, 2),
    "contiguous in model.1": lambda: Body(lambda self, h: h @ self.left.weight.T.contiguous()),
}


@pytest.mark.parametrize("reason", GENERAL_LAYERS)
def test_unusual_layers_take_the_general_route(reason):
    assert reason in assert_routes_agree(around(GENERAL_LAYERS[reason]()), route="general").reason


def test_an_edited_forward_is_fused_as_it_is_written():
    class Clipped(MLP):
        def forward(self, x, num_samples=None):
            return super().forward(x.clamp(-0.5, 0.5), num_samples).tanh()

    assert_routes_agree(Clipped(3, 2, width=WIDTH, max_depth=2))


def test_a_wrong_description_is_caught_by_the_trial(monkeypatch):
    lower = _fusing.lower

    def without_the_activation(*args):
        network, stacks = lower(*args)
        first, activation, head = network.operations
        operations = first, activation._replace(function="affine", a=5.0), head
        return network._replace(operations=operations), stacks

    monkeypatch.setattr(_fusing, "lower", without_the_activation)
    assert "trial" in assert_routes_agree(around(nn.Tanh()), route="general").reason
