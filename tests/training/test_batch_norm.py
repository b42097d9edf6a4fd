"""Batches whose statistics do not stand for the data must not spoil a model with batch norm."""

import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.models import MLP
from fastsb.nn import LWTAConv2d
from fastsb.training import GaussianLikelihood, fit
from fastsb.training._read_ahead import in_groups
from fastsb.training._survey import survey

X = torch.randn(900, 2, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] + X[:, 0].abs() * X[:, 1].tanh()


def with_torch_norms():
    """The first norm is all that scales this model's inputs."""
    hidden = nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU()
    return nn.Sequential(nn.BatchNorm1d(2), *hidden, nn.Linear(32, 1))


MODELS = {
    "stack": lambda: MLP(2, width=32),
    "masked input": lambda: MLP(2, width=32, mask_input=True),
    "baseline": lambda: fastsb.models.create("mc_dropout", 2, width=32, depth=2),
    "torch": with_torch_norms,
}


def error(name, rows, steps=600, seed=0, **options):
    """Return the test RMSE. A constant's is 1.2."""
    torch.manual_seed(seed)
    model, x = MODELS[name](), 50 * X + 200 if name == "torch" else X
    loader = DataLoader(TensorDataset(x[rows], Y[rows]), **options)
    fit(model, GaussianLikelihood(), loader, epochs=steps // len(loader), num_samples=1)
    return float((model(x[500:])[:, 0] - Y[500:]).detach().square().mean().sqrt())


@pytest.mark.parametrize("name", MODELS)
def test_sorted_rows_are_learned(name):
    assert error(name, Y[:320].argsort(), batch_size=32) < 0.3


@pytest.mark.parametrize("name", ["stack", "torch"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_batches_of_one_or_two_rows_are_learned(name, batch_size):
    assert error(name, slice(100), batch_size=batch_size, shuffle=True) < 0.4


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.full
def test_a_small_last_batch_does_no_harm(name):
    def median_error(rows):
        errors = (error(name, slice(rows), seed=s, batch_size=64, shuffle=True) for s in range(3))
        return statistics.median(errors)

    even, *ragged = map(median_error, (256, 257, 258))
    assert max(ragged) < 1.3 * even + 0.02


def test_a_small_batch_leaves_the_running_statistics_and_still_draws():
    layers = nn.Unflatten(1, (2, 1, 1)), LWTAConv2d(2, 4, 1, norm=True), nn.Flatten()
    model = nn.Sequential(*layers, nn.BatchNorm1d(4), MLP(4, width=4))
    before, changed = {}, []

    def note(module, inputs):
        before.update({name: t.clone() for name, t in module.named_buffers() if "running" in name})

    def compare(module, inputs, output):
        if module.training:
            assert (module[1].training, module[4].stack.sticks.training) == (True, True)
            moved = {not torch.equal(module.get_buffer(name), t) for name, t in before.items()}
            changed.append((len(output), moved))

    model.register_forward_pre_hook(note)
    model.register_forward_hook(compare)
    fit(model, GaussianLikelihood(), DataLoader(TensorDataset(X[:34], Y[:34]), 16), epochs=2)
    assert changed == [(16, {True}), (16, {True}), (2, {False})] * 2


def test_a_run_on_sorted_rows_resumes_exactly_and_leaves_the_norms_working(tmp_path):
    order, steps = Y[:128].argsort(), []

    def run(stop_at=None, **options):
        torch.manual_seed(0)
        model, likelihood = nn.Sequential(nn.BatchNorm1d(2), MLP(2, width=4)), GaussianLikelihood()
        steps.clear()
        likelihood.register_forward_hook(lambda *_: steps.append(1 / (len(steps) != stop_at)))
        loader = DataLoader(TensorDataset(X[order], Y[order]), 16)
        fit(model, likelihood, loader, epochs=7, num_samples=1, seed=0, **options)
        return model

    with pytest.raises(ZeroDivisionError):
        run(stop_at=11, checkpoint=tmp_path / "run", checkpoint_seconds=0)
    model = run(checkpoint=tmp_path / "run")
    assert_close(model.state_dict(), run().state_dict(), rtol=0, atol=0)
    counts = model[1].stack.running_count.clone()
    model[1].stack.sticks.open(1)
    model.train()(X)
    assert (model[1].stack.running_count > counts).any()


FEATURES = {
    "normal": torch.randn,
    "heavy tails": lambda *shape: torch.randn(shape) / torch.randn(shape),
    "sparse": lambda *shape: (torch.rand(shape) < 0.01).float(),
    "constant": lambda *shape: torch.full(shape, 0.1),
}


@settings(max_examples=40)
@given(
    kind=st.sampled_from([*FEATURES]),
    batch_size=st.integers(4, 64),
    batches=st.integers(2, 40),
    features=st.sampled_from([1, 30, 800]),
)
def test_random_batches_count_as_mixed(kind, batch_size, batches, features):
    x = FEATURES[kind](batches * batch_size + 1, features)
    assert survey(in_groups(((part, part[:, 0]) for part in x.split(batch_size)), batches)).is_mixed


@pytest.mark.parametrize("column", [0, 20])
@pytest.mark.parametrize("shape", [(), (3, 3)])
def test_rows_sorted_by_any_one_feature_do_not(column, shape):
    x = torch.randn(128, 30, *shape)
    x = x[x[:, column].reshape(128, -1).mean(1).argsort()]
    assert not survey(
        in_groups(((part, torch.zeros(len(part))) for part in x.split(32)), len(x))
    ).is_mixed


def test_a_row_of_a_small_batch_weighs_as_much_as_any_other():
    model, likelihood = nn.Linear(1, 1, bias=False), GaussianLikelihood().requires_grad_(False)
    gradients = []
    model.weight.register_hook(lambda gradient: gradients.append(float(gradient)))
    loader = DataLoader(TensorDataset(torch.ones(66, 1), torch.full((66,), 5.0)), 64)
    fit(model, likelihood, loader, epochs=1, lr=1e-9, num_samples=1)
    assert gradients[1] / 2 == pytest.approx(gradients[0] / 64)
