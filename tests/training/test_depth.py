"""The depth follows the data, in `fit`, in a loop of one's own and in the estimators."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.datasets import periodic, spirals
from fastsb.models import MLP, ConvNet
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP
from fastsb.nn._prefix_search import choose_depth
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from tests.training.watching import before_each_step


def standard(values):
    return torch.tensor((values - values.mean(0)) / values.std(0)).float()


def wave(rows):
    return [*map(standard, periodic(rows))]


def fitted(x, y, seed=0, **options):
    torch.manual_seed(seed)
    classes = not y.is_floating_point()
    model = MLP(x.shape[1], int(y.max()) + 1 if classes else 1, **options)
    likelihood = CategoricalLikelihood() if classes else GaussianLikelihood()
    fit(model, likelihood, x, y, seed=seed)
    return model, likelihood


def depth(model):
    return fastsb.summary(model).depth


@pytest.mark.full
def test_the_start_the_limit_and_the_seed_hardly_matter():
    """One run's depth moves by a layer with the CPU's rounding, so this compares medians."""
    grid = (0, 12), (2, 100), (8, 12)
    found = [
        [depth(fitted(*wave(1600), seed, start_depth=start, max_depth=most)[0]) for seed in seeds]
        for seeds, (start, most) in zip(np.arange(9).reshape(3, 3).tolist(), grid, strict=True)
    ]
    assert np.ptp(np.median(found, 1)) <= 1
    assert np.abs(found - np.median(found)).max() <= 1


@pytest.mark.parametrize("slope", [0, 1], ids=["noise", "linear"])
def test_noise_and_a_line_get_no_layers_and_are_not_memorised(slope):
    x = torch.randn(1400, 8)
    y = slope * x[:, 0] + torch.randn(1400)
    model, likelihood = fitted(x[:400], y[:400], start_depth=8)
    assert depth(model) <= 1
    errors = predict(model, likelihood, x).mean - y
    assert errors[:400].std() > 0.75
    assert errors[400:].std() < 1.15
    assert likelihood.log_scale.exp().item() == pytest.approx(1, abs=0.25)


def test_shuffled_labels_get_no_layers_and_are_not_memorised():
    x, y = torch.randn(400, 8), torch.randint(2, (400,))
    model, likelihood = fitted(x, y)
    assert depth(model) <= 1
    assert (predict(model, likelihood, x).probs.argmax(1) == y).float().mean() < 0.8


def test_more_points_get_more_layers():
    """One run's depth moves by a layer with the CPU's rounding, so this takes a median."""
    x, y = wave(6400)
    many = [fitted(x, y, seed) for seed in range(3)]
    assert depth(fitted(*wave(16))[0]) + 2 <= np.median([depth(model) for model, _ in many])
    for model, likelihood in many:
        assert depth(model) == fastsb.summary(model).supported_depth
        assert (predict(model, likelihood, x).mean - y).std() < 0.13


def test_more_winding_gets_more_layers():
    def found(degrees):
        x, y = spirals(400, degrees)
        return sum(depth(fitted(standard(x), torch.tensor(y), seed)[0]) for seed in range(2))

    assert found(180) <= 1 < found(1080)


@pytest.mark.parametrize("kind", [fastsb.SBRegressor, fastsb.SBClassifier])
def test_an_estimator_tells_signal_from_noise(kind):
    x = np.random.default_rng(0).normal(size=(500, 4))
    y = x[:, 0] * x[:, 1] * x[:, 2]
    y = y if kind is fastsb.SBRegressor else y > 0
    real, shuffled = (kind(random_state=0, steps=600).fit(x, own) for own in (y, np.roll(y, 1)))
    assert shuffled.depth_ < real.depth_
    assert shuffled.depth_ <= 1
    assert len(fastsb.plot_depth(real).axes[0].patches) == real.depth_ + 4


@pytest.mark.full
def test_a_convolutional_stack_tells_signal_from_noise():
    """Whether two bright pixels share a line, which no one 5 x 5 window shows."""
    x, y, rows = torch.zeros(600, 1, 6, 12), torch.arange(600) % 2, torch.randint(2, (600,))
    x[torch.arange(600), 0, 1 + 3 * rows, 2] = x[torch.arange(600), 0, 1 + 3 * (rows ^ y), 9] = 8
    found = []
    for labels in (y, y[torch.randperm(600)]):
        model = ConvNet(1, 2, width=8)
        model.dense.gain.data.zero_()
        model.dense.requires_grad_(False)  # it could combine the two pixels by itself
        fit(model, CategoricalLikelihood(), x, labels, epochs=16, batch_size=32, num_samples=2)
        found.append(depth(model))
    assert found[1] < found[0]


def own_model(kind):
    def block():
        last = nn.Linear(32, 32)
        last.weight.data *= 0.1
        return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), last)

    stack = AdaptiveDepthMLP(32, start_depth=8) if kind == "dense" else AdaptiveDepth(block, 32)
    return nn.Sequential(nn.Linear(4, 32), stack, nn.Linear(32, 1), nn.Flatten(0))


@pytest.mark.parametrize("kind", ["dense", "blocks"])
@pytest.mark.parametrize(("linear", "depths"), [(True, {0}), (False, {1, 2, 3})])
@pytest.mark.full
def test_a_loop_of_ones_own(kind, linear, depths):
    x, model = torch.randn(500, 4), own_model(kind)
    y = (x[:, 0] if linear else x[:, 0] * x[:, 1]) + 0.3 * torch.randn(500)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = fastsb.DepthScheduler(
        model,
        lambda: F.mse_loss(model(x[300:]), y[300:], reduction="none"),
        total_steps=400,
        dataset_size=300,
    )
    for step in range(400):
        assert scheduler.searching == (step < 160)
        optimizer.zero_grad()
        (5 * F.mse_loss(model(x[:300]), y[:300]) + fastsb.kl_loss(model, 300)).backward()
        optimizer.step()
        scheduler.step()
    assert depth(model) in depths
    assert model.training


def scripted(model, needs, **options):
    """A scheduler whose held-out loss falls until each stack has the layers that it needs."""

    def losses():
        sticks = [m for m in model.modules() if isinstance(m, fastsb.nn.Sticks)]
        missing = sum(max(need - s.depth(), 0) for need, s in zip(needs, sticks, strict=True))
        return torch.full((20,), float(missing))

    return fastsb.DepthScheduler(model, losses, total_steps=20, dataset_size=1000, **options)


def test_each_stack_gets_its_own_depth_and_the_range_grows_only_as_needed():
    model = nn.Sequential(
        AdaptiveDepthMLP(4, 100), AdaptiveDepthMLP(4, 100), AdaptiveDepthMLP(4, 2)
    )
    scheduler = scripted(model, (1, 11, 5))
    for _ in range(7):
        scheduler.step()
    assert [stack["deepest"] for stack in scheduler.state_dict()["stacks"]] == [4, 13, 2]
    scheduler.step()
    assert [stack.depth for stack in fastsb.summary(model).stacks] == [1, 11, 2]


def test_the_search_draws_whole_prefixes_evenly_and_costs_nothing(backend):
    stack = AdaptiveDepthMLP(8, 6)
    scripted(stack, (1,))
    masks = stack.sticks(2000)
    assert ((masks == 0) | (masks == 1)).float().mean() > 0.99
    shares = masks.round().amin(2).sum(1).long().bincount(minlength=7) / 2000
    assert shares.tolist() == pytest.approx([0.2] * 5 + [0, 0], abs=0.03)
    (masks.sum() + fastsb.kl_loss(stack, 10)).backward()
    assert fastsb.kl_loss(stack, 10) == 0
    assert stack.sticks.log_a.grad.isfinite().all()
    assert not fastsb.summary(stack).stacks[0].trained


def test_trained_sticks_are_kept_and_further_layers_are_charged():
    stack = AdaptiveDepthMLP(50, 5)
    stack.sticks.open(2)
    before, kl = copy.deepcopy(stack.state_dict()), fastsb.kl_loss(stack, 1).item()
    assert not scripted(stack, (4,)).searching
    torch.testing.assert_close(stack.state_dict(), before, rtol=0, atol=0)
    units = 50 * sum(fastsb.summary(stack).stacks[0].keep_rates[2:])
    cost = 0.5 * math.log(1000 / (2 * math.pi)) * units
    assert fastsb.kl_loss(stack, 1).item() == pytest.approx(kl + cost, rel=1e-5)


@pytest.mark.parametrize("stop", [6, 9])
def test_a_scheduler_resumes(stop):
    first, second = AdaptiveDepthMLP(4, 9), AdaptiveDepthMLP(4, 9)
    unbroken, resumed = scripted(first, (5,)), scripted(second, (5,))
    for _ in range(stop):
        unbroken.step()
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    for scheduler in [unbroken, resumed] * 4:
        scheduler.step()
    assert depth(second) == 5
    assert fastsb.kl_loss(first, 1) == fastsb.kl_loss(second, 1)


def test_a_later_norm_is_scored_on_its_batch_and_left_as_it_was():
    model, x, modes = nn.Sequential(AdaptiveDepthMLP(4), nn.BatchNorm1d(4)), torch.randn(9, 4), {}

    def losses():
        modes.update({type(m): m.training for m in model})
        return model(x).square()

    fastsb.DepthScheduler(model, losses, total_steps=1, dataset_size=9).step()
    assert modes == {AdaptiveDepthMLP: False, nn.BatchNorm1d: True}
    assert model[1].num_batches_tracked == 0
    assert all(module.training for module in model.modules())


def test_the_choice_ignores_the_scale_and_offset_of_the_loss_and_a_single_row():
    losses = torch.rand(200).double() + torch.tensor([1, 0.5, 0.2, 0.1999, 0.1998])[:, None]
    assert choose_depth(losses, 1) == choose_depth(1e-4 * losses - 7, 1) == 2
    losses[4, 0] -= 1
    assert choose_depth(losses, 1) == 2


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (torch.ones(()), ValueError, "reduction='none'"),
        (0.5, TypeError, "the result of validation_loss"),
        (torch.full((5,), math.nan), FloatingPointError, "not finite at any depth"),
    ],
)
def test_a_wrong_validation_loss(result, error, message):
    options = {"total_steps": 1, "dataset_size": 9}
    with pytest.raises(error, match=message):
        fastsb.DepthScheduler(AdaptiveDepthMLP(4), lambda: result, **options).step()


def test_wrong_arguments():
    with pytest.raises(ValueError, match="must hold gates, or an adaptive stack"):
        scripted(AdaptiveDepthMLP(4).requires_grad_(False), (1,))
    with pytest.raises(TypeError, match="validation_loss must be a function"):
        fastsb.DepthScheduler(AdaptiveDepthMLP(4), torch.ones(3), total_steps=1, dataset_size=1)
    with pytest.raises(ValueError, match="of the same model"):
        scripted(AdaptiveDepthMLP(4, 2), (1,)).load_state_dict(
            scripted(AdaptiveDepthMLP(4, 9), (1,)).state_dict()
        )
    with pytest.raises(TypeError, match="depth_search"):
        fit(MLP(1), GaussianLikelihood(), *wave(20), depth_search="paper")


def run(path=None, *, y=None, stop_at=None, model=None, **options):
    """100 steps, of which 35 search and 80 hold rows out. A hook notes the rows of each."""
    torch.manual_seed(0)
    model, likelihood, seen = model or MLP(1, width=8), GaussianLikelihood(), []
    x = torch.linspace(-2, 2, 300)[:, None]

    def note(module, inputs):
        if module.training:
            seen.append({*inputs[0].flatten().tolist()})
            if len(seen) == stop_at:
                raise KeyboardInterrupt

    options |= {"epochs": 50, "batch_size": 150, "seed": 0, "checkpoint_seconds": 0}
    with model.register_forward_pre_hook(note):
        y = (3 * x).sin() if y is None else y
        history = fit(model, likelihood, x, y, checkpoint=path, lr=0.03, **options)
    return history, model.state_dict() | likelihood.state_dict(), seen


def test_held_out_rows_join_only_for_the_last_steps():
    seen = run()[2]
    assert (len(set().union(*seen[:80])), len(set().union(*seen[80:82]))) == (240, 300)
    assert len(set().union(*run(depth_search=False)[2][:2])) == 300


def test_one_captured_step_serves_the_whole_run(monkeypatch):
    """A captured step has its objective built in. This stand-in notes the one it began with."""
    model, objectives = MLP(1, width=8), []

    def capture(self, example):
        choose(self, example)
        captured[:] = [model.stack.sticks.objective()]

    def note(*_):
        objectives.append((*captured, model.stack.sticks.objective()))

    choose, captured = fastsb.training.Run.choose_step, []
    monkeypatch.setattr(fastsb.training.Run, "choose_step", capture)
    with before_each_step(note):
        run(model=model)
    assert [captured.kl_scale for captured, _ in objectives] == [0] * 100
    assert all(captured == now for captured, now in objectives)


def test_validation_does_not_change_the_search():
    torch.testing.assert_close(run(validation=wave(30))[1], run()[1], rtol=0, atol=0)


@pytest.mark.parametrize("stop_at", [4, 30, 70, 90])
@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.long_grid
def test_a_run_resumes_within_and_after_the_search(tmp_path, stop_at, noise):
    y, model = torch.randn(300) if noise else None, MLP(1, width=8)
    history, weights, _ = run(y=y)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", y=y, stop_at=stop_at)
    resumed = run(tmp_path / "run", y=y, model=model)
    assert resumed[0] == history
    torch.testing.assert_close(resumed[1], weights, rtol=0, atol=0)


def test_a_checkpoint_keeps_its_objective(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", stop_at=9, depth_search=False)
    model = MLP(1, width=8)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="its depth_search is missing"):
        run(tmp_path / "run", model=model, depth_search=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(run(tmp_path / "run")[1], run(depth_search=False)[1], rtol=0, atol=0)


@pytest.mark.parametrize("stop_at", [9, 70])
def test_an_interrupted_fit_leaves_usable_sticks_and_the_papers_kl(stop_at):
    model = MLP(1, width=8)
    with pytest.raises(KeyboardInterrupt):
        run(model=model, stop_at=stop_at)
    assert fastsb.summary(model).stacks[0].trained == (stop_at > 35)
    twin = MLP(1, width=8)
    twin.load_state_dict(model.state_dict())
    assert fastsb.kl_loss(model, 1) == fastsb.kl_loss(twin, 1) > 0


def test_patience_that_ends_the_search_leaves_the_supported_depth():
    x, model = torch.randn(600, 8), MLP(8)
    y = torch.randn(600)
    history = fit(
        model, GaussianLikelihood(), x[:300], y[:300], validation=(x[300:], y[300:]), patience=3
    )
    assert len(history.loss) < 50
    assert fastsb.summary(model).stacks[0].trained
    assert depth(model) <= 1
