"""`fit` hands its steps over in blocks, and where it cuts them changes nothing."""

import pickle
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastsb.models import MLP
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP, may_reach
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, History, Run, fit
from fastsb.training._epoch_seeds import seed_pairs
from fastsb.training._scoring import _NetworkScorer
from tests.training import loaders
from tests.training.watching import in_blocks_of, interrupting_epoch

X, Y = loaders.X, loaders.Y


def with_dropout():
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), AdaptiveDepthMLP(8), nn.Linear(8, 2))


def trained(*data, make=with_dropout, **options):
    torch.manual_seed(0)
    model, options = make(), {"epochs": 6, "num_samples": 2, "seed": 3} | options
    options |= {} if isinstance(data[0], DataLoader) else {"batch_size": 10}
    history = fit(model, CategoricalLikelihood(), *data, **options)
    assert history.route == "fused"
    return history.loss, model.state_dict()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def block_lengths(monkeypatch):
    def noting(run, block):
        lengths.append(len(block.sizes))
        return take(run, block)

    lengths, take = [], Run.step
    monkeypatch.setattr(Run, "step", noting)
    # Stand-ins with torch's dropout share its generator, and so take their steps one at a time.
    monkeypatch.setattr("fastsb.training._stand_ins._MOST_ROWS", 0)
    monkeypatch.setattr("fastsb.training._block_loop._BLOCK_SECONDS", 1e6)
    return lengths


@pytest.mark.parametrize(("rows", "epochs"), [(8, 120), (37, 40)])
def test_blocks_span_epochs_and_change_nothing(rows, epochs, block_lengths):
    data, options = (X[:rows], Y[:rows]), {"epochs": epochs, "kl_warmup": 0.5}
    whole = trained(*data, **options)
    assert max(block_lengths) > 50
    for steps in (1, 7):
        with in_blocks_of(steps):
            assert_same(trained(*data, **options), whole)


def test_the_general_route_does_not_depend_on_its_blocks_either(block_lengths):
    def general():
        torch.manual_seed(0)
        (model := with_dropout()).register_forward_hook(lambda *_: None)
        options = {"epochs": 3, "batch_size": 5, "num_samples": 1, "seed": 0}
        return fit(model, CategoricalLikelihood(), X, Y, **options).loss, model.state_dict()

    whole = general()
    assert max(block_lengths) > 10
    with in_blocks_of(1):
        assert_same(general(), whole)


def test_a_resumed_run_in_long_blocks_equals_an_unbroken_one(tmp_path):
    with interrupting_epoch(1), pytest.raises(KeyboardInterrupt):
        trained(X, Y, checkpoint=tmp_path / "run", checkpoint_seconds=0)
    assert_same(trained(X, Y, checkpoint=tmp_path / "run"), trained(X, Y))


def reusing_memory():
    x, y = torch.empty(10, 3), torch.empty(10, dtype=torch.int64)
    for rows in torch.randperm(100).split(10):
        yield x.copy_(X[rows]), y.copy_(Y[rows])


KINDS = "dataset", "shuffled", "with replacement", "python noise", "noisy shuffle buffer"
READ_AHEAD = {name: loaders.SEEDED[name] for name in KINDS} | {
    "a small last batch": lambda y: DataLoader(TensorDataset(X, y), 12, shuffle=True),
    "reused memory": lambda _: DataLoader(loaders.Stream(reusing_memory), None),
    "no seed": loaders.UNSEEDED["private order, noisy"],
}


@pytest.mark.parametrize("name", READ_AHEAD)
def test_reading_ahead_changes_nothing(name, block_lengths):
    whole = trained(READ_AHEAD[name](Y))
    assert max(block_lengths) >= 8
    with in_blocks_of(1):
        assert_same(trained(READ_AHEAD[name](Y)), whole)


def test_a_bad_batch_is_reported_by_its_own_rows():
    batches = [(x.clone(), y) for x, y in zip(X.split(10), Y.split(10), strict=True)]
    batches[7][0][3, 2] = torch.nan
    with pytest.raises(ValueError, match=r"got nan at index \[3, 2\]"):
        trained(batches)


def test_a_loader_that_looks_at_the_model_sees_every_step():
    def batches():
        for pair in zip(X.split(10), Y.split(10), strict=True):
            seen.append(model[0].bias[0].item())
            yield pair

    model, seen = with_dropout(), []
    trained(DataLoader(loaders.Stream(batches), None), make=lambda: model, depth_search=False)
    assert len({*seen[-50:]}) == 50


def test_the_ways_in_which_a_loader_can_reach_the_model(monkeypatch):
    model = with_dropout()
    monkeypatch.setitem(globals(), "MODEL", model)
    view, reference = model[0].weight.detach()[1:], weakref.ref(model)
    reaching = [
        lambda: model,
        lambda: view,
        lambda: reference(),
        lambda: MODEL,  # noqa: F821
        lambda: globals()["MODEL"],
        lambda: vars(sys.modules[__name__])["MODEL"],
        model.forward,
    ]
    for function in reaching:
        assert may_reach(DataLoader(loaders.Rows(noise=function)), model)
    assert not may_reach(DataLoader(loaders.Rows(noise=with_dropout().forward)), model)


@pytest.mark.parametrize("prefix", [(0,), (5,), (2**32,), (2**63 - 1,), (2**40, 7, 1)])
def test_the_seeds_of_many_epochs_are_numpys(prefix):
    numbers = range(0, 20) if prefix == (0,) else range(2**20, 2**20 + 20)
    sequences = (np.random.SeedSequence((*prefix, number)) for number in numbers)
    expected = [sequence.generate_state(2, np.uint64).tolist() for sequence in sequences]
    assert seed_pairs(prefix, numbers) == expected


SEARCHED = {
    "MLP": lambda: MLP(3, 2, width=8),
    "a masked input and a cap": lambda: MLP(3, 2, width=8, mask_input=True, max_keep_rate=0.8),
    "two stacks": lambda: nn.Sequential(
        nn.Linear(3, 8), AdaptiveDepthMLP(8), AdaptiveDepthMLP(8, norm=False), nn.Linear(8, 2)
    ),
    "blocks": lambda: nn.Sequential(
        nn.Linear(3, 8),
        AdaptiveDepth(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), 8, max_depth=4),
        nn.Linear(8, 2),
    ),
}


@pytest.mark.parametrize("name", SEARCHED)
def test_the_search_scores_all_prefixes_at_once_as_the_modules_do(name, monkeypatch):
    def compared(scorer, sticks, keep_rate, scored):
        losses = score(scorer, sticks, keep_rate, scored)
        if scorer._fused[sticks]:
            expected = torch.stack([scorer._losses_at(sticks, each, keep_rate) for each in scored])
            torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
            depths.append(scored[-1])
        return losses

    score, depths = _NetworkScorer.prefix_losses, []
    monkeypatch.setattr(_NetworkScorer, "prefix_losses", compared)
    trained(X, Y, make=SEARCHED[name])
    assert sum(depth > 0 for depth in depths) >= 7


def test_a_history_names_its_route_and_compares_its_losses():
    model = MLP(3, width=8)
    fused = fit(model, GaussianLikelihood(), X, X[:, 0], epochs=1)
    model.head.register_forward_hook(lambda *_: None)
    general = fit(model, GaussianLikelihood(), X, X[:, 0], epochs=1)
    assert (fused.route, fused.reason, general.route) == ("fused", "", "general")
    assert "hook" in general.reason
    assert fused == History(fused.loss) != general
    # This is the state of a pickle from before there were routes.
    del vars(general)["route"], vars(general)["reason"]
    assert "route=''" in repr(pickle.loads(pickle.dumps(general)))


def test_a_class_does_not_lead_to_the_classes_that_were_compared_with_it():
    model, stream = with_dropout(), loaders.Stream(reusing_memory)
    holder = type("Holder", (), {"model": model})
    assert not isinstance(holder(), loaders.Stream)
    assert not may_reach(stream, model)
