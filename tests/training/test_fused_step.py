"""`fit` takes an `MLP` or a dense SB-LWTA net as one operation, and the rest by its modules."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from fastsb.models import MLP, LeNet300
from fastsb.nn import LWTALinear
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, Run, Settings, fit


class OwnMLP(MLP):
    pass


class OwnLikelihood(GaussianLikelihood):
    pass


def is_fused(model, likelihood, samples=2):
    settings = Settings(epochs=1, batch_size=16, num_samples=samples, lr=0.01)
    return Run(model, likelihood, settings, rows=64, seed=0)._fused_update is not None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_input": True},
        {"norm": False, "bias": False, "mask_input": True},
        {"cutoff": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("likelihood", [GaussianLikelihood, CategoricalLikelihood])
def test_both_routes_learn_the_same(options, likelihood):
    x = torch.randn(100, 3)
    y = x.sin() if likelihood is GaussianLikelihood else x.argmax(1)
    fused = nn.ModuleList([MLP(3, 3, width=24, max_depth=5, **options), likelihood()])
    fused[0].head.bias.requires_grad_(False)
    general, calls = copy.deepcopy(fused), []
    general[0].stack.register_forward_hook(lambda *_: calls.append(1))
    assert is_fused(*fused)
    settings = {"epochs": 3, "batch_size": 32, "optimizer": "sgd", "kl_warmup": 0.5, "seed": 1}
    ours, theirs = (fit(*pair, x, y, **settings).loss for pair in (fused, general))
    assert len(calls) > 12
    assert ours == pytest.approx(theirs, rel=1e-5)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


CHANGES = {
    "a hook": lambda m, _: m.head.register_forward_pre_hook(lambda *_: None),
    "a hook on the sticks": lambda m, _: m.stack.sticks.register_forward_hook(lambda *_: None),
    "a gradient hook": lambda m, _: m.stack.gain.register_hook(lambda grad: grad),
    "a hook on the likelihood": lambda _, own: own.register_forward_hook(lambda *_: None),
    "a hook on the noise": lambda _, own: own.log_scale.register_hook(lambda grad: grad),
    "a subclass": lambda m, _: setattr(m, "__class__", OwnMLP),
    "a likelihood's subclass": lambda _, own: setattr(own, "__class__", OwnLikelihood),
    "another head": lambda m, _: setattr(m, "head", nn.Sequential(m.head, nn.Tanh())),
    "a parametrisation": lambda m, _: parametrizations.weight_norm(m.input),
    "a further module": lambda m, _: setattr(m, "other", MLP(1)),
    "a part in eval()": lambda m, _: m.stack.eval(),
    "another norm": lambda m, _: setattr(m, "input_norm", nn.BatchNorm1d(8, momentum=0.5)),
    "tied parameters": lambda m, _: setattr(m.stack, "shift", m.stack.bias),
    "float64": lambda m, own: (m.double(), own.double()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_takes_the_general_route(change):
    model, likelihood = MLP(3, width=8), GaussianLikelihood()
    assert is_fused(model, likelihood)
    CHANGES[change](model, likelihood)
    assert not is_fused(model, likelihood)


def test_an_input_norm_without_a_masked_input():
    x, fused = torch.randn(64, 3), MLP(3, width=8)
    fused.input_norm = nn.BatchNorm1d(8)
    general = copy.deepcopy(fused)
    general.__class__ = OwnMLP
    for model in (fused, general):
        fit(model, GaussianLikelihood(), x, x[:, 0], epochs=3, optimizer="sgd", seed=0)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("competitors", [1, 2, 3])
def test_both_routes_teach_a_gated_chain_the_same(competitors):
    x, y = torch.randn(100, 2, 3), torch.randint(4, (100,))
    fused = LeNet300(6, 4, competitors=competitors)
    general = copy.deepcopy(fused)
    general.layers[1].register_forward_hook(lambda *_: None)
    models, likelihood = (fused, general), CategoricalLikelihood()
    assert [is_fused(model, likelihood, samples=1) for model in models] == [True, False]
    settings = {"epochs": 3, "batch_size": 32, "optimizer": "sgd", "kl_warmup": 0.5, "seed": 1}
    ours, theirs = (fit(model, likelihood, x, y, kl_weight=0.1, **settings) for model in models)
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert ours.winner_kl == pytest.approx(theirs.winner_kl, rel=1e-4)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


CHAIN_CHANGES = {
    "no gates": lambda m: setattr(m[0], "gates", False),
    "a layer in eval()": lambda m: m[0].eval(),
    "another layer": lambda m: m.insert(1, nn.Tanh()),
    "a layer twice": lambda m: m.insert(1, m[0]),
    "a gradient hook": lambda m: m[0].weight.register_hook(lambda grad: grad),
    "a partial flattening": lambda m: m.insert(0, nn.Flatten(0, 1)),
    "float64": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHAIN_CHANGES)
def test_which_chains_take_the_general_route(change):
    model = nn.Sequential(LWTALinear(4, 4), LWTALinear(4, 2, 1))
    assert is_fused(model, CategoricalLikelihood(), samples=1)
    assert not is_fused(model, CategoricalLikelihood(), samples=2)
    assert not is_fused(model, GaussianLikelihood(), samples=1)
    CHAIN_CHANGES[change](model)
    assert not is_fused(model, CategoricalLikelihood(), samples=1)
