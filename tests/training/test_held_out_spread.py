"""A default fit's noise scale, temperature and dropout come from rows that it did not train on."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.datasets import periodic
from fastsb.models import MLP
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from tests.training.watching import before_each_step


def noisy_table(rows, noise=0.3):
    x = torch.randn(rows, 8)
    return x, x[:, 0] * x[:, 1].sin() + (2 * x[:, 2]).cos() + noise * torch.randn(rows)


def coverage(model, likelihood, x, y):
    lower, upper = predict(model, likelihood, x, num_samples=16).interval(0.9)
    return float(((lower <= y) & (y <= upper)).float().mean())


def fitted(*data, model=None, **options):
    model, likelihood = model or MLP(8, width=48), GaussianLikelihood()
    fit(model, likelihood, *data, **options)
    return model, likelihood


@pytest.mark.parametrize("rows", [16, pytest.param(100, marks=pytest.mark.full)])
def test_intervals_hold_on_few_rows(rows):
    found = []
    for seed in range(12):
        x, y = (torch.tensor(part).float() for part in periodic(rows + 500, seed=seed))
        model = MLP(1, width=32)
        found.append(coverage(*fitted(x[:rows], y[:rows], model=model), x[rows:], y[rows:]))
    assert 0.83 < np.mean(found) < 0.97


@pytest.mark.parametrize("as_loader", [False, True])
def test_intervals_hold_when_rows_repeat(as_loader):
    data = [torch.cat([part] * 3) for part in noisy_table(300)]
    if as_loader:
        data = [DataLoader(TensorDataset(*data), 128, shuffle=True)]
    assert 0.8 < coverage(*fitted(*data, epochs=150), *noisy_table(2000)) < 0.98


def test_intervals_hold_after_a_second_fit():
    model, likelihood = fitted(*(data := noisy_table(500)))
    fit(model, likelihood, *data)
    assert 0.8 < coverage(model, likelihood, *noisy_table(2000)) < 0.98


def test_the_scale_is_that_of_the_finished_network():
    x, y = noisy_table(20_000, noise=0.02)
    model, likelihood = fitted(x[2000:], y[2000:])
    assert 0.85 < coverage(model, likelihood, x[:2000], y[:2000]) < 0.95


def test_groups_are_held_out_whole():
    x, y = (part.repeat_interleave(4, 0) for part in noisy_table(200))
    x, groups = x + 0.01 * torch.randn_like(x), [f"patient {row // 4}" for row in range(800)]
    new = noisy_table(2000)
    assert coverage(*fitted(x, y), *new) < 0.7 < 0.8 < coverage(*fitted(x, y, groups=groups), *new)


@pytest.mark.parametrize(
    ("groups", "message"), [([0, 1], "each of the 20 rows"), ([0] * 20, "two or more different")]
)
def test_wrong_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        fitted(*noisy_table(20), groups=groups)


def test_a_classifier_is_not_sure_of_what_it_has_memorised():
    x, y = noisy_table(2600, noise=0.7)
    model, likelihood = (
        nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 2)),
        CategoricalLikelihood(),
    )
    fit(model, likelihood, x[:600], (y[:600] > 0).long())
    probs = predict(model, likelihood, x[600:]).probs
    accuracy = (probs.argmax(1) == (y[600:] > 0)).float().mean()
    assert likelihood.temperature > 3
    assert probs.amax(1).mean() == pytest.approx(float(accuracy), abs=0.1)


def test_few_noisy_rows_get_dropout_and_many_clean_ones_none():
    def keep_rate(rows, noise):
        return (
            fastsb.summary(fitted(*noisy_table(rows, noise), model=MLP(8))[0])
            .stacks[0]
            .keep_rates[0]
        )

    assert 0.4 < np.median([keep_rate(1000, 0.3) for _ in range(3)]) < 0.85
    assert keep_rate(20_000, 0.02) > 0.99


def test_stand_ins_hold_out_every_row_and_no_hook_sees_them():
    (x, y), model, seen, folds = noisy_table(50), MLP(8, width=8), set(), []
    model.register_forward_pre_hook(lambda module, _: seen.add(module))

    def note(run, *_):
        folds[:] = run.course.stand_ins

    with before_each_step(note):
        fitted(x, y, model=model, epochs=60)
    assert seen == {model}
    assert sorted(v for fold in folds for v in fold.held_out[1].flatten().tolist()) == sorted(
        y.tolist()
    )
    for fold in folds:
        assert not {*fold.held_out[1].flatten().tolist()} & {*y[fold.row_map].tolist()}


def test_a_trial_fit_does_not_lock_the_depth_and_fine_tuning_keeps_the_layers():
    x, y = (torch.tensor(part).float() for part in periodic(1600))
    model, likelihood = fitted(x, y, model=MLP(1), epochs=5)
    fit(model, likelihood, x, y)
    depth = fastsb.summary(model).depth
    assert depth >= 2
    assert (model(x)[:, 0] - y).std() < 0.14
    fit(model, likelihood, x[:300], x[:300, 0], epochs=30)
    assert fastsb.summary(model).depth >= depth


def test_a_loop_that_ends_within_the_search_leaves_the_best_prefix():
    stack = fastsb.nn.AdaptiveDepthMLP(4, 9)

    def losses():
        return torch.full((20,), abs(stack.sticks.depth() - 2.0))

    scheduler = fastsb.DepthScheduler(stack, losses, total_steps=10_000, dataset_size=100)
    for _ in range(40):
        scheduler.step()
    assert scheduler.searching
    assert stack.eval().sticks.keep_rates()[:3].tolist() == pytest.approx([1, 1, 0], abs=1e-3)
