import copy

import pytest
import torch
from torch import nn

import fastsb
from fastsb.compression import BudgetError, Residual
from fastsb.io import precision_for
from fastsb.training import GaussianLikelihood, fit
from tests.compression.nets import Branching, compressed, rows, trained

TRAIN, VALIDATION = rows(1500, 0), rows(1000, 1)


def error(model, x, y):
    return (model(x).argmax(1) != y).double().mean().item()


def test_the_report_is_of_the_reloaded_file(tmp_path):
    model = trained()
    small = fastsb.compress(model, VALIDATION, train=TRAIN, budget=0.01, epochs=2, seed=0)
    fastsb.save(small, tmp_path / "small")
    loaded, report = fastsb.load(tmp_path / "small"), small.report
    assert report.before.error == error(model, *VALIDATION) < 0.1
    assert report.after.error == error(loaded, *VALIDATION) <= report.before.error + 0.01
    assert report.after.bytes == (tmp_path / "small").stat().st_size < report.before.bytes / 4
    assert report.before.weights == 20 * 64 + 64 * 32 + 32 * 3
    layers = [module for module in loaded.modules() if isinstance(module, nn.Linear)]
    assert report.after.weights == sum(layer.weight.count_nonzero() for layer in layers)
    assert report.weights_kept < 0.2
    assert report.layers[0].shape[0] < 64
    assert report.layers[0].shape[1] < 20
    assert set(report.after.latency) == {1, 128}
    for word in ("error", "ECE", "r_W", "bits", "bytes", "latency"):
        assert word in str(report)


def test_a_larger_budget_removes_more():
    reports = [fastsb.compress(trained(), VALIDATION, budget=b).report for b in (0, 0.3)]
    assert reports[0].after.error <= reports[0].before.error
    assert reports[1].after.weights < reports[0].after.weights


def test_fine_tuning_mends_what_pruning_broke_and_regrows_nothing():
    rough = fastsb.compress(trained(), VALIDATION, budget=0.3).report
    options = {"train": TRAIN, "lr": 1e-2, "input_dropout": 0.02, "seed": 0}
    tuned = fastsb.compress(trained(), VALIDATION, budget=0.3, **options).report
    assert tuned.after.error < rough.after.error
    assert tuned.after.weights <= rough.after.weights


def test_the_bits_follow_the_posterior_variance():
    model = copy.deepcopy(trained())
    for layer, log_std in zip(model, (-2.0, -3.0, -5.0), strict=True):
        layer.log_std.data.fill_(log_std)
    layers = fastsb.compress(model, VALIDATION, budget=0.1).report.layers
    expected = [precision_for(torch.e ** (2 * s)) for s in (-2, -3, -5)]
    assert [layer.precision for layer in layers] == expected == [5, 8, 14]
    assert [layer.bits for layer in layers] == [9, 12, 18]


def test_the_original_and_torchs_generator_are_left_alone(case):
    model, x = case
    y = model(x).argmax(1)
    state, generator = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    small = fastsb.compress(model, (x, y), train=(x, y), epochs=1, seed=0)
    assert torch.equal(small(x).argmax(1), y)
    assert model.training
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_budget_that_cannot_be_met():
    with pytest.raises(
        BudgetError, match=r"cannot be met: .* validation error is .* limit is"
    ) as e:
        fastsb.compress(trained(), VALIDATION, max_kept=0.002)
    assert e.value.model.report.weights_kept <= 0.002
    with pytest.raises(BudgetError, match=r"max_kept=0\.5 cannot be met"):
        fastsb.compress(nn.Linear(20, 3), VALIDATION, max_kept=0.5)


def test_an_adaptive_regression():
    x, y = (torch.tensor(v).float() for v in fastsb.datasets.periodic(400))
    model = fastsb.models.MLP(1, width=20)
    fit(model, GaussianLikelihood(), x[:300], y[:300], epochs=100, seed=0)
    small = fastsb.compress(model, (x[300:], y[300:]), train=(x[:300], y[:300]), budget=0.05)
    assert small.report.after.error <= 1.05 * small.report.before.error
    assert 1 <= sum(isinstance(layer, Residual) for layer in small.layers) <= 5
    assert "RMSE" in str(small.report)


def test_a_compressed_model_can_be_compressed_again():
    small = compressed(trained(), VALIDATION[0])
    assert compressed(small, VALIDATION[0]).report.after.error <= 0.002


X, Y = VALIDATION


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"validation": X}, TypeError, r"validation must be a pair"),
        ({"validation": (X, Y[:5])}, ValueError, "same number of rows"),
        ({"validation": (X[:0], Y[:0])}, ValueError, "at least 1"),
        ({"validation": (X[:, :5], Y)}, ValueError, "must have 20 features"),
        ({"validation": (X, Y + 1)}, ValueError, "class numbers from 0 to 2"),
        ({"train": (X / 0, Y)}, ValueError, "train x must be finite"),
        ({"max_kept": 8}, ValueError, "max_kept must be a share"),
        ({"model": nn.Linear(5, 3)}, ValueError, "does not fit the model"),
        ({"model": nn.Linear(20, 1)}, ValueError, "task must be known.*likelihood="),
    ],
)
def test_errors(arguments, kind, message):
    with pytest.raises(kind, match=message):
        fastsb.compress(**{"model": trained(), "validation": VALIDATION, **arguments})


@pytest.mark.parametrize("last", [nn.PReLU, Branching])
def test_a_model_that_no_file_rebuilds_keeps_its_modules(last):
    small = fastsb.compress(nn.Sequential(nn.Linear(20, 6), last()), VALIDATION, budget=1)
    assert [*map(type, small)] == [nn.Linear, last]
