import numpy as np
import pytest
import torch
from torch import nn

import fastsb
from fastsb.datasets import periodic
from fastsb.models import MLP
from fastsb.nn import AdaptiveDepthMLP
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, Run, fit, predict
from tests.training.watching import before_each_epoch

X, Y = periodic(200)


def trained(x=X, y=Y, width=20, bias=True, **options):
    torch.manual_seed(0)
    model, likelihood = MLP(1, width=width, bias=bias), GaussianLikelihood()
    return model, likelihood, fit(model, likelihood, x, y, **{"seed": 0, **options})


def rmse(model, likelihood):
    x, y = periodic(1000, seed=1)
    return float((predict(model, likelihood, x).mean - torch.tensor(y)).square().mean().sqrt())


def on_both_backends(rows=256, **options):
    for name in ("cpu", "reference"):
        with fastsb.backend(name):
            model, likelihood, history = trained(*periodic(rows), **options)
            result = history.loss, rmse(model, likelihood)
        yield result


def test_both_backends_follow_one_curve():
    # With SGD. Adam turns a gradient that is only rounding error, as a bias's is, into a full step.
    (ours, _), (theirs, _) = on_both_backends(epochs=10, optimizer="sgd", lr=3e-3)
    assert ours == pytest.approx(theirs, rel=1e-6)


def test_both_backends_take_the_same_first_step_of_adam():
    (ours, _), (theirs, _) = on_both_backends(epochs=1, bias=False)  # for the same reason
    assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.long
@pytest.mark.full
def test_both_backends_end_equally_well():
    # Rounding sends two fits apart, so they must converge to be compared. Between instruction sets
    # the final loss and the error of this one differ with a standard deviation of 0.03 and 3%.
    settings = {"width": 64, "epochs": 250, "batch_size": 256, "lr": 0.02}
    (ours, our_error), (theirs, their_error) = on_both_backends(1024, **settings)
    assert np.mean(ours[-50:]) == pytest.approx(np.mean(theirs[-50:]), abs=0.15)
    assert our_error == pytest.approx(their_error, rel=0.15)
    assert our_error < 0.2


def test_a_seed_repeats_the_fit_and_leaves_the_generator_alone():
    first = trained(epochs=5)
    state = torch.get_rng_state()
    second = trained(epochs=5)
    assert first[2] == second[2] != trained(epochs=5, seed=1)[2]
    assert all(map(torch.equal, first[0].parameters(), second[0].parameters()))
    torch.manual_seed(0)
    MLP(1, width=20)
    assert torch.equal(torch.get_rng_state(), state)


def test_sgd_learns():
    history = trained(epochs=1500, optimizer="sgd", lr=3e-3, weight_decay=1e-5)[2]
    assert np.mean(history.loss[-20:]) < history.loss[0] - 0.7


@pytest.mark.parametrize(
    ("schedule", "shares"), [("constant", [1, 1, 1]), ("cosine", [1, 0.75, 0.25])]
)
def test_schedules(monkeypatch, schedule, shares):
    rates, take = [], Run.step

    def watched(run, block):
        rates.extend(block.learning_rates)
        return take(run, block)

    monkeypatch.setattr(Run, "step", watched)
    trained(epochs=3, batch_size=200, lr=0.5, schedule=schedule)
    assert rates == pytest.approx([0.5 * share for share in shares])


def test_any_model_learns_classes():
    x = torch.randn(400, 2)
    y = (x[:, 0] * x[:, 1] > 0).long()
    model = nn.Sequential(nn.Linear(2, 16), AdaptiveDepthMLP(16), nn.Linear(16, 2))
    likelihood = CategoricalLikelihood()
    fit(model, likelihood, x[:300], y[:300], epochs=60, num_samples=2)
    assert not model.training
    assert (predict(model, likelihood, x[300:]).mode == y[300:]).float().mean() > 0.9


def test_layers_that_are_never_reached_do_not_change():
    model = MLP(1, width=8, max_depth=100)
    before = model.stack.weight.detach().clone()
    model.stack.sticks.log_a.data[60:] -= 1
    fit(model, GaussianLikelihood(), X, Y, epochs=10)
    assert torch.equal(model.stack.weight[50:], before[50:])
    assert (model.stack.weight[0] != before[0]).all()
    assert (model.stack.sticks.log_a[60:] > np.log(1.1) - 0.95).all(), "the KL moves every stick"


@pytest.mark.parametrize(("rows", "batch_size"), [(33, 32), (5, 32), (3, 2), (1, 32)])
def test_awkward_batches(rows, batch_size):
    model, sizes = MLP(1, width=8), []
    model.register_forward_pre_hook(
        lambda m, args: sizes.append(len(args[0])) if m.training else None
    )
    history = fit(model, GaussianLikelihood(), X[:rows], Y[:rows], epochs=1, batch_size=batch_size)
    assert np.isfinite(history.loss).all()
    assert sum(sizes) == rows
    assert min(sizes) >= min(rows, 2)


def test_targets_in_a_column_and_other_containers_give_the_same_fit():
    expected = trained(epochs=2)[2]
    assert trained(y=Y[:, None], epochs=2)[2] == expected
    assert trained(X.tolist(), torch.tensor(Y), epochs=2)[2] == expected
    assert trained(X[::-1].copy()[::-1], epochs=2)[2] == expected


def test_patience_ends_with_the_best_weights():
    validation = periodic(100, seed=2)
    scales = []
    with before_each_epoch(lambda run: scales.append(run.likelihood.log_scale.item())):
        model, likelihood, history = trained(X[:12], Y[:12], validation=validation, patience=20)
    scores = history.validation_loss
    assert len(scores) == len(history.loss) == np.argmin(scores) + 21
    lower, upper = predict(model, likelihood, validation[0], num_samples=16).interval(0.9)
    assert ((lower.numpy() < validation[1]) & (validation[1] < upper.numpy())).mean() > 0.85
    # The epoch was scored with the scale that it had learned, which the next one starts with.
    likelihood.log_scale.data.fill_(scales[np.argmin(scores) + 1])
    predictive = predict(model, likelihood, validation[0], num_samples=16)
    assert -float(predictive.log_prob(validation[1]).mean()) == pytest.approx(min(scores))


def test_the_progress_bar(capsys):
    trained(epochs=3)
    assert not capsys.readouterr().err
    trained(epochs=3, progress=True, validation=(X, Y))
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "validation" in shown


@pytest.mark.parametrize("options", [{"lr": 1e4}, {"lr": 1e4, "optimizer": "sgd"}])
def test_divergence_stops_with_its_cause(options):
    with pytest.raises(FloatingPointError, match=r"stopped in epoch \d+: .*; standardise"):
        trained(epochs=50, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.where(np.arange(200)[:, None] == 7, np.nan, X)}, r"nan at index \[7, 0\]"),
        ({"y": Y * 1e300}, "y must be finite in torch.float32"),
        ({"y": Y[:-1]}, "each of the 200"),
        ({"y": np.stack([Y, Y], 1)}, "the model's outputs"),
        ({"x": X[:, 0]}, r"\(rows, 1\)"),
        ({"x": X[:0], "y": Y[:0]}, "at least one row"),
        ({"x": X.astype(str)}, "must hold numbers"),
        ({"optimizer": "adam"}, "'adamw', 'sgd'"),
        ({"schedule": "step"}, "schedule"),
        ({"lr": -1}, "lr"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": 3}, "validation="),
        ({"validation": X}, "pair"),
        ({"validation": (X, Y[:5])}, "validation y"),
    ],
)
def test_errors(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(**options)


@pytest.mark.parametrize("label", [-1, 2, 0.5, np.nan])
def test_labels_outside_the_classes(label):
    with pytest.raises(ValueError, match=f"from 0 to 1, got {label}.* in row 2"):
        fit(MLP(1, 2), CategoricalLikelihood(), X[:3], [0, 1, label])
