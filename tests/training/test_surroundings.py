"""`fit` amid what users set up around it: autocast, frozen parts and global hooks."""

import pytest
import torch
from torch import nn

import fastsb
from fastsb.nn import AdaptiveDepthMLP, LWTAConv2d, LWTALinear
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, _cuda_graphs, fit


@pytest.mark.parametrize("offset", [0.0, 3.0])
@pytest.mark.full
def test_a_fit_inside_autocast_learns_as_well(offset):
    x, model = torch.randn(400, 3), fastsb.models.MLP(3, width=16)
    y = x[:, 0].abs() - x[:, 1] + offset
    with torch.autocast("cpu", torch.bfloat16):
        fit(model, GaussianLikelihood(), x, y, epochs=80, seed=0)
        inside = model(x)[:, 0]  # from fresh casts of the weights
    for found in (inside, model(x)[:, 0]):
        assert (found - y).square().mean().sqrt() < 0.2


def _train(*parts):
    x = torch.randn(64, 3) + 5
    model = nn.Sequential(*parts, AdaptiveDepthMLP(8, 3), nn.Linear(8, 1))
    return model, lambda **options: fit(
        model, GaussianLikelihood(), x, x[:, 0], epochs=3, **options
    )


@pytest.mark.parametrize("validated", [False, True])
def test_a_frozen_part_in_eval_stays_the_same_function(validated):
    backbone = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.BatchNorm1d(8))
    backbone.requires_grad_(False).eval()
    modes, x = set(), torch.randn(9, 3)
    before = backbone(x)
    backbone[1].register_forward_hook(lambda module, *_: modes.add(module.training))
    model, train = _train(backbone)
    train(validation=(x, x[:, 0]) if validated else None)
    assert torch.equal(backbone(x), before)
    assert modes == {False}
    assert model[1].running_count.any()


def test_a_norm_layer_that_was_put_in_eval_keeps_its_statistics():
    norm = nn.BatchNorm1d(8).eval()
    _train(nn.Linear(3, 8), norm)[1]()
    assert not norm.running_mean.any()
    assert not torch.equal(norm.weight, torch.ones(8))


def test_a_model_that_is_wholly_in_eval_trains_as_usual():
    model, train = _train(nn.Linear(3, 8), norm := nn.BatchNorm1d(8))
    model.eval()
    train()
    assert norm.running_mean.any()


def test_global_hooks_prevent_capture_and_shortcuts():
    model, seen = fastsb.models.LeNet5().eval(), []
    assert _cuda_graphs.runs_no_user_code(model)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        assert not _cuda_graphs.runs_no_user_code(model)
        with torch.no_grad():
            model(torch.randn(2, 1, 28, 28))
    assert all(layer in seen for layer in model.layers)


def test_a_layer_with_no_live_block_is_named():
    model = nn.Sequential(LWTAConv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), LWTALinear(4, 2, 1))
    model[0].gate_logits.data.fill_(-9)
    x, y = torch.randn(32, 1, 3, 3), torch.arange(32) % 2
    with pytest.warns(UserWarning, match=r"^0 has no live block.*norm=True") as caught:
        fit(model, CategoricalLikelihood(), x, y, epochs=1)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="^0 has no live block"):
        fastsb.compress(model, (x, y), budget=1)
    assert "no block is live" in str(fastsb.summary(model))
