import pytest
import torch
from scipy import stats
from torch import nn

import fastsb
from fastsb.models import MLP
from fastsb.nn import AdaptiveDepthMLP


@pytest.fixture(params=["takes num_samples", "any model"])
def model(request):
    if request.param == "any model":
        net = nn.Sequential(nn.Linear(3, 16), AdaptiveDepthMLP(16), nn.Dropout(), nn.Linear(16, 2))
    else:
        net = MLP(3, 2, width=16)
    for _ in range(5):
        net(torch.randn(30, 3))
    return net


def test_draws_differ_and_follow_the_seed(model):
    x, state = torch.ones(4, 3), torch.get_rng_state()
    draws = fastsb.sample(model, x, num_samples=6, seed=0)
    assert draws.shape == (6, 4, 2)
    assert len(draws.unique(dim=0)) == 6
    assert not draws.requires_grad
    assert torch.equal(fastsb.sample(model, x, 6, seed=0), draws)
    assert not torch.equal(fastsb.sample(model, x, 6, seed=1), draws)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(fastsb.sample(model, x, 6), fastsb.sample(model, x, 6))


def test_a_row_does_not_depend_on_its_chunk(model):
    x = torch.randn(50, 3)
    whole = fastsb.sample(model, x, 4, seed=0)
    torch.testing.assert_close(fastsb.sample(model, x, 4, seed=0, chunk_size=7), whole)
    torch.testing.assert_close(fastsb.sample(model, x[9:10], 4, seed=0), whole[:, 9:10])
    assert fastsb.sample(model, x[:0], 4).shape == (4, 0, 2)


def test_the_model_is_left_as_it_was(model):
    next(model.children()).eval()
    modes = [module.training for module in model.modules()]
    before = [value.clone() for value in model.state_dict().values()]
    fastsb.sample(model, torch.randn(5, 3), 2)
    with pytest.raises((ValueError, RuntimeError)):
        fastsb.sample(model, torch.randn(5, 4), 2)
    assert [module.training for module in model.modules()] == modes
    assert all(map(torch.equal, model.state_dict().values(), before))
    x = torch.randn(5, 3)
    assert torch.equal(model.eval()(x), model(x))


def test_a_model_that_loses_the_rows_is_refused():
    with pytest.raises(ValueError, match="keep the rows on the first axis"):
        fastsb.sample(nn.Flatten(0), torch.ones(3, 2), 2)


def test_summary():
    stack = AdaptiveDepthMLP(10, 4, prior=(1, 9), start=(1, 3), start_depth=2)
    state = torch.get_rng_state()
    found = fastsb.summary(nn.ModuleDict({"body": stack, "head": nn.Identity()}))
    (body,) = found.stacks
    assert (body.name, body.depth, found.depth) == ("body", 2, 2)
    assert body.keep_rates == pytest.approx([0.25, 0.0625, 0.00625, 0.000625])
    assert sum(body.depth_posterior) == pytest.approx(1)
    assert body.depth_posterior[0] == pytest.approx(stats.beta(1, 3).cdf(0.05), abs=0.03)
    assert (found.parameters, found.live_parameters) == (528, round(130 * 0.319375) + 8)
    assert "body: untrained" in str(found)
    assert "depth" not in str(found)
    assert (body.trained, found.supported_depth) == (False, 0)
    torch.set_rng_state(state)
    assert fastsb.summary(stack).stacks[0].depth_posterior == body.depth_posterior


def test_a_summary_tells_the_data_from_the_prior_and_the_start():
    stack = AdaptiveDepthMLP(10, 4)
    with torch.no_grad():
        stack.sticks.log_a[:2] += 0.01
        assert (fastsb.summary(stack).depth, fastsb.summary(stack).supported_depth) == (4, 0)
        stack.sticks.log_a[:2] += 3
    shown = str(fastsb.summary(stack))
    assert "stack: depth 4 of at most 4" in shown
    assert "2 supported by the data, 2 following the prior" in shown
    assert "larger max_depth" in shown


def test_the_plot_has_a_row_for_each_stack(tmp_path):
    model = nn.ModuleDict({"$a_$": AdaptiveDepthMLP(4), "b": AdaptiveDepthMLP(4)})
    model["b"].sticks.open(3)
    figure = fastsb.plot_depth(model, tmp_path / "depth.svg")
    assert [axes.get_title() for axes in figure.axes[::2]] == [
        "$a_$: untrained",
        "b: depth 3, 3 supported",
    ]
    stack = fastsb.summary(model).stacks[1]
    assert [bar.get_height() for bar in figure.axes[2].patches] == [*stack.keep_rates[:7]]
    assert [bar.get_height() for bar in figure.axes[3].patches] == [*stack.depth_posterior[:10]]
    assert "<svg" in (tmp_path / "depth.svg").read_text("utf-8")
    with pytest.raises(ValueError, match="must hold an adaptive stack"):
        fastsb.plot_depth(nn.Linear(2, 2))


def test_many_samples_are_drawn_a_few_at_a_time():
    model, counts = fastsb.models.MLP(2, width=8), []
    model(torch.randn(50, 2))
    model.stack.register_forward_hook(lambda module, inputs, out: counts.append(len(out)))
    x = torch.randn(1, 2).expand(3, 2)
    draws = fastsb.sample(model, x, 1000, seed=0, chunk_size=2)
    assert draws.shape == (1000, 3, 1)
    assert max(counts) <= 256
    torch.testing.assert_close(draws[:, 0], draws[:, 2])  # all rows meet the same structures
    assert not torch.equal(draws[:256], draws[256:512])


@pytest.mark.parametrize("is_hooked", [False, True])
def test_thousands_of_outputs_come_in_blocks_of_a_few_rows(is_hooked):
    net = MLP(3, 10_000, width=16, max_depth=3)
    net(x := torch.randn(64, 3), num_samples=8)
    if is_hooked:
        net.head.register_forward_hook(lambda *_: None)
    with fastsb.nn.sampling(net, x, 100, seed=0) as sampled:
        (part,) = next(iter(sampled.blocks))
    assert part.components.nbytes <= 2**26
    rows = part.components.shape[1]
    torch.testing.assert_close(part.expanded()[:, :2], fastsb.sample(net, x[:2], 100, seed=0))
    assert rows > 8
