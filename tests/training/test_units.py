"""`fit` learns from data in everyday units, or says why it cannot."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.models import MLP, ConvNet, LeNet300, create
from fastsb.training import (
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    fit,
    predict,
)
from tests.training.watching import before_each_step, interrupting_epoch

X = torch.randn(1600, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] * X[:, 1].sin() + X[:, 2] + 0.2 * X[:, 3].mul(50).sin()
RAW_X, RAW_Y = X * torch.tensor([1e4, 1e-3, 20, 1]) + torch.tensor([5e4, 0, 1990, 0]), 1e5 * Y + 3e5
TRAIN, NEW = slice(600), slice(600, None)


class Own(nn.Module):
    def __init__(self, forward=lambda self, x: self.head(self.first(x).relu())):
        super().__init__()
        self.first, self.skip, self.head = nn.Linear(4, 32), nn.Linear(4, 32), nn.Linear(32, 1)
        self._forward = forward

    def forward(self, x):
        return self._forward(self, x)


def error(model, likelihood, x=RAW_X, y=RAW_Y):
    """Return the RMSE on new rows over that of a constant."""
    return float((predict(model, likelihood, x[NEW]).mean - y[NEW]).std() / y.std())


def trained(model, likelihood=None, x=RAW_X, y=RAW_Y, **options):
    likelihood = likelihood or GaussianLikelihood()
    history = fit(model, likelihood, x[TRAIN], y[TRAIN], **{"epochs": 80, "seed": 0} | options)
    return model, likelihood, history


MODELS = {
    "MLP": lambda: MLP(4, width=32),
    "masked input": lambda: MLP(4, width=32, mask_input=True),
    "ensemble": lambda: fastsb.nn.Ensemble(lambda: MLP(4, width=32), 2),
    "dropout": lambda: create("mc_dropout", 4, width=32, depth=1),
    "DUN": lambda: create("dun", 4, width=32, depth=1),
    "own": Own,
    "two readers": lambda: Own(lambda s, x: s.head(s.first(x).relu() + s.skip(x))),
    "own scaling": lambda: Own(
        lambda s, x: s.head(s.first((x - RAW_X.mean(0)) / RAW_X.std(0)).relu())
    ),
    "norm first": lambda: nn.Sequential(nn.BatchNorm1d(4), Own()),
}


@pytest.mark.parametrize("name", MODELS)
def test_everyday_units_are_learned(name):
    model, likelihood, _ = trained(MODELS[name]())
    assert error(model, likelihood) < 0.3
    lower, upper = predict(model, likelihood, RAW_X[NEW]).interval(0.9)
    assert 0.8 < ((lower < RAW_Y[NEW]) & (RAW_Y[NEW] < upper)).float().mean() < 0.98


def test_the_units_change_nothing_but_the_units():
    model, options = MLP(4, width=16), {"epochs": 4, "optimizer": "sgd"}
    other = 3 * RAW_X - 7, RAW_Y / 1e9
    first = trained(copy.deepcopy(model), validation=(RAW_X, RAW_Y), **options)
    second = trained(model, None, *other, validation=other, **options)
    assert_close(first[0](RAW_X) / 1e5, second[0](other[0]) * 1e4, rtol=0, atol=0.01)
    for curve in ("loss", "validation_loss"):
        losses = (torch.tensor(getattr(result[2], curve)) for result in (first, second))
        assert_close(next(losses), next(losses) + math.log(1e9), rtol=0, atol=0.01)
    expected = -predict(*first[:2], RAW_X, num_samples=16).log_prob(RAW_Y).mean()
    assert first[2].validation_loss[-1] == pytest.approx(float(expected), abs=0.02)


def test_one_mistyped_value_does_not_set_the_scale_of_its_column():
    x, model, seen = RAW_X.clone(), MLP(4, width=4), []
    x[0, 2] = 1e9
    with before_each_step(lambda run, x, y: seen.append(x)):
        trained(model, x=x, epochs=1)
    assert torch.cat(seen).abs().median(0).values.tolist() == pytest.approx([0.67] * 4, abs=0.1)


def test_outputs_with_units_and_scales_of_their_own():
    y, model = torch.stack([RAW_Y, X[:, 0] / 1e4], 1), MLP(4, 2, width=32)
    trained(model, GaussianLikelihood(outputs=2), y=y)
    assert ((model(RAW_X[NEW]) - y[NEW]).square().mean(0).sqrt() < 0.3 * y.std(0)).all()


def test_predicted_scales():
    model, likelihood, _ = trained(MLP(4, 2, width=32), HeteroscedasticLikelihood())
    assert error(model, likelihood) < 0.4
    assert 0.05 < predict(model, likelihood, RAW_X).stddev.median() / 1e5 < 0.4


@pytest.mark.parametrize("name", ["MLP", "own"])
def test_a_second_fit_goes_on_from_the_first(name):
    model, likelihood, _ = trained(MODELS[name]())
    before, scale = model(RAW_X).detach(), likelihood.log_scale.item()
    trained(model, likelihood, epochs=1, lr=1e-5)
    assert (model(RAW_X) - before).std() < 0.05 * RAW_Y.std()
    assert likelihood.log_scale.item() == pytest.approx(scale, abs=0.01)


def test_sorted_rows_from_a_loader():
    order, model, likelihood = Y[TRAIN].argsort(), MLP(4, width=32), GaussianLikelihood()
    fit(model, likelihood, DataLoader(TensorDataset(RAW_X[order], RAW_Y[order]), 30), epochs=30)
    assert error(model, likelihood) < 0.4


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConvNet(1, 2, width=8, max_depth=2),
        lambda: LeNet300(144, 2),
        lambda: nn.Sequential(nn.Flatten(), MLP(144, 2, width=8)),
    ],
)
def test_images_of_bytes(make):
    y, model = torch.arange(300) % 2, make()
    x = (torch.rand(300, 1, 12, 12) * (200 + 55 * y[:, None, None, None])).to(torch.uint8)
    x[y == 1, :, 3:6] = 255
    fit(model, CategoricalLikelihood(), x[:200], y[:200], epochs=15, batch_size=50)
    assert F.cross_entropy(model(x[200:].float()), y[200:]) < 0.2


def test_an_interrupted_fit_leaves_the_users_units_and_resumes(tmp_path):
    model, options = MLP(4, width=16), {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    whole, likelihood = trained(copy.deepcopy(model), epochs=20), GaussianLikelihood()
    with interrupting_epoch(15), pytest.raises(KeyboardInterrupt):
        trained(model, likelihood, epochs=20, **options)
    assert error(model, likelihood) < 0.6
    before = copy.deepcopy((model.state_dict(), likelihood.state_dict()))
    with pytest.raises(ValueError, match="another run: its data"):
        trained(model, likelihood, y=100 * RAW_Y, epochs=20, **options)
    assert_close((model.state_dict(), likelihood.state_dict()), before, rtol=0, atol=0)
    assert trained(model, likelihood, epochs=20, **options)[2] == whole[2]
    assert_close(model.state_dict(), whole[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("first", [nn.GRUCell(4, 4), fastsb.nn.AdaptiveDepthMLP(4)])
def test_a_first_layer_of_another_kind_is_refused(first):
    with pytest.raises(ValueError, match=f"this one is {type(first).__name__}"):
        trained(nn.Sequential(first, nn.Linear(4, 1)))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda s, x: s.head(s.first(x).relu()) + x[:, :1], r"x must be in standard units.*mean 4"),
        (lambda s, x: s.head(s.first(x).relu()).tanh(), r"y must be in standard units.*mean 3"),
    ],
)
def test_a_model_that_cannot_take_the_conversion_is_refused_unchanged(forward, message):
    model = Own(forward)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        trained(model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
