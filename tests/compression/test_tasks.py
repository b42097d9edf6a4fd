"""How `compress` knows a model's task, and what data and outputs it takes."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    Likelihood,
    fit,
)

X = torch.randn(900, 8, generator=torch.Generator().manual_seed(0))
BINARY, CLASSES = (X[:, :1] * X[:, 1:2] > 0).float(), X[:, :3].argmax(1)


def dense(outputs):
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, outputs))


def gated_for(likelihood, y, outputs, x=X, model=None, **options):
    model = dense(outputs) if model is None else model
    fit(model, likelihood, x, y, epochs=12, seed=0)
    gated = fastsb.convert(model, x[:4], **options)
    fit(gated, likelihood, x, y, epochs=20, seed=0)
    return gated


def forget_the_likelihood(gated):
    del gated._fastsb_likelihood
    return gated


def test_one_logit_is_scored_as_it_was_trained_also_from_a_pickle_or_a_file(tmp_path):
    gated = gated_for(BernoulliLikelihood(), BINARY, 1)
    fastsb.save(gated._reference[0], tmp_path / "plain")
    for model in (gated, pickle.loads(pickle.dumps(gated)), fastsb.load(tmp_path / "plain")):
        small = fastsb.compress(model, (X, BINARY), timing=False)
        error = ((small(X) > 0) != BINARY.bool()).float().mean().item()
        assert small.report.after.error == pytest.approx(error)
        assert error <= small.report.before.error + 0.0021 < 0.1


@pytest.mark.parametrize("y", [BINARY, BINARY[:, 0].long(), 2 * BINARY - 1, 0.1 + 0.8 * BINARY])
def test_an_unclear_task_is_asked_for_unless_nothing_depends_on_it(y):
    gated = forget_the_likelihood(gated_for(BernoulliLikelihood(), BINARY, 1))
    with pytest.raises(ValueError, match=r"task must be known.*likelihood=.*metric="):
        fastsb.compress(gated, (X, y))
    assert fastsb.compress(gated, (X, y), budget=None).report.after.error is None


@pytest.mark.parametrize("y", [X[:, 0], X[:, 0].sigmoid(), (2 * X[:, 0]).abs().round()])
def test_a_regression_is_known_by_outputs_that_are_in_the_units_of_y(y):
    gated = forget_the_likelihood(gated_for(GaussianLikelihood(), y, 1))
    report = fastsb.compress(gated, (X, y), budget=0.1).report
    assert report.error_name == "RMSE"


def test_a_likelihood_of_ones_own_gives_its_loss():
    class Poisson(Likelihood):
        def log_prob(self, outputs, y):
            return torch.distributions.Poisson(outputs[:, 0].exp()).log_prob(y)

    y = torch.poisson(X[:, 0].exp(), generator=torch.Generator().manual_seed(0))
    small = fastsb.compress(gated := gated_for(Poisson(), y, 1), (X, y), budget=0.01)
    loss = -Poisson().log_prob(small(X), y).mean().item()
    assert small.report.after.error == pytest.approx(loss)
    assert loss <= small.report.before.error + 0.0101
    with pytest.raises(ValueError, match="trained with a Poisson; pass that as likelihood="):
        fastsb.compress(pickle.loads(pickle.dumps(gated)), (X, y))
    with pytest.raises(ValueError, match="task must be known"):
        fastsb.compress(forget_the_likelihood(gated), (X, y))


def test_a_metric_takes_validation_data_of_any_form():
    def error(model, validation):
        return (model(validation["x"]).argmax(1) != validation["labels"]).float().mean()

    gated, validation = gated_for(CategoricalLikelihood(), CLASSES, 3), {"x": X, "labels": CLASSES}
    small = fastsb.compress(gated, validation, metric=error, budget=0.05)
    assert small.report.flops_kept < gated.flops_kept
    assert small.report.after.error == pytest.approx(error(small, validation))
    assert small.report.after.error <= small.report.before.error + 0.0501


def test_a_loader_gives_what_its_arrays_do_and_is_timed_at_its_batch_size():
    gated = gated_for(CategoricalLikelihood(), CLASSES, 3, max_flops=0.3)
    loader = DataLoader(TensorDataset(X, CLASSES), 50)
    arrays = fastsb.compress(gated, (X, CLASSES), budget=None, timing=False).report
    loaded = fastsb.compress(gated, loader, budget=None).report
    assert (loaded.after.error, loaded.after.ece) == pytest.approx(
        (arrays.after.error, arrays.after.ece)
    )
    assert ([*loaded.after.latency], arrays.after.latency) == ([1, 50], {})
    tuned = fastsb.compress(gated, loader, train=loader, epochs=2, budget=None, seed=0).report
    assert tuned.after.error <= loaded.after.error


@pytest.mark.parametrize("layout", ["tokens", "pixels", "signals"])
def test_labels_for_each_position_count_unless_they_are_ignored(layout):
    x = X.view(100, 9, 8)
    y = x[..., :3].argmax(2).masked_fill(x[..., 7] > 0.5, -100)
    model = dense(3)
    if layout == "pixels":
        x, y = x.mT.reshape(100, 8, 3, 3), y.view(100, 3, 3)
        model = nn.Sequential(nn.Conv2d(8, 64, 1), nn.ReLU(), nn.Conv2d(64, 3, 1))
    elif layout == "signals":
        x, model = x.mT, nn.Sequential(nn.Conv1d(8, 64, 1), nn.ReLU(), nn.Conv1d(64, 3, 1))
    gated = gated_for(CategoricalLikelihood(), y, 3, x, model, max_flops=0.3)
    for each in (gated, forget_the_likelihood(copy.deepcopy(gated))):
        small = fastsb.compress(each, (x, y), train=(x, y), epochs=2, budget=None, seed=0)
        wrong = small(x).argmax(2 if layout == "tokens" else 1) != y
        assert small.report.after.error == pytest.approx(wrong[y != -100].float().mean())
        assert small.report.after.error < 0.4


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 48), nn.ReLU())
        self.main = nn.Sequential(nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 3))
        self.other = nn.Sequential(nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 2))

    def forward(self, x):
        h = self.trunk(x)
        return {"logits": self.main(h), "other": self.other(h)}


@pytest.mark.parametrize("max_flops", [0.5, None])
def test_an_output_that_no_loss_looks_at_keeps_working(max_flops):
    model, z = TwoOutputs(), X[:, 4:6].abs()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        out = model(X)
        (F.cross_entropy(out["logits"], CLASSES) + F.mse_loss(out["other"], z)).backward()
        optimizer.step()
    gated = fastsb.convert(model, X, max_flops=max_flops)
    fit(gated, CategoricalLikelihood(), X, CLASSES, epochs=12, seed=0)
    small = fastsb.compress(gated, (X, CLASSES), train=(X, CLASSES), budget=0.05, epochs=3, seed=0)
    assert small.report.flops_kept < 0.9
    assert F.mse_loss(small(X)["other"], z) < 0.1 * z.var()
    assert small.report.drift < 0.1


def test_a_gated_model_needs_no_data_and_is_rounded_only_on_request():
    gated = gated_for(CategoricalLikelihood(), CLASSES, 3, max_flops=0.5)
    small = fastsb.compress(gated)
    torch.testing.assert_close(small(X), gated(X))
    assert {layer.bits for layer in small.report.layers} == {32}
    assert small.report.gateable_flops == pytest.approx(1 - 8 / 64)
    rounded = fastsb.compress(gated, (X, CLASSES), budget=None, round_weights=True)
    assert rounded.report.after.bytes < small.report.after.bytes
    with pytest.raises(ValueError, match="needs rows"):
        fastsb.compress(gated, budget=0.01)
    with pytest.warns(UserWarning, match="max_flops=0.8 is more than"):
        fastsb.compress(gated, max_flops=0.8)
