import pytest
import torch
from torch.testing import assert_close

import fastsb
from fastsb.models import METHODS, create
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict

pytestmark = pytest.mark.parametrize("method", METHODS)
SHAPES = pytest.mark.parametrize("shape", [(3,), (2, 6, 6)], ids=["dense", "conv"])


def test_it_learns_a_product_through_its_stack(method):
    x = torch.randn(1200, 2)
    y = x[:, 0] * x[:, 1]  # no linear model beats the constant's RMSE of 1
    model, likelihood = create(method, 2, width=24, depth=3), GaussianLikelihood()
    before = {name: p.clone() for name, p in model.named_parameters()}
    fit(model, likelihood, x[:1000], y[:1000], epochs=25, num_samples=2, weight_decay=0, seed=0)
    predicted = predict(model, likelihood, x[1000:])
    assert (predicted.mean - y[1000:]).square().mean().sqrt() < 0.3
    assert predicted.log_prob(y[1000:]).mean() > -0.5
    assert [name for name, p in model.named_parameters() if torch.equal(p, before[name])] == []


@pytest.mark.long_grid
def test_it_learns_the_direction_of_stripes(method):
    y = torch.arange(320) % 2
    x = torch.randn(320, 1, 8, 1) + 0.3 * torch.randn(320, 1, 8, 8)
    x = torch.where(y[:, None, None, None] == 1, x, x.mT)
    model, likelihood = create(method, x.shape[1:], 2, width=8, depth=2), CategoricalLikelihood()
    fit(model, likelihood, x[:256], y[:256], epochs=8, batch_size=32, num_samples=1, seed=0)
    guess = predict(model, likelihood, x[256:], num_samples=10).probs.argmax(1)
    assert (guess == y[256:]).float().mean() > 0.9


@SHAPES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_interface_is_the_same(method, shape, dtype):
    model, x = create(method, shape, 4, width=5, depth=2, dtype=dtype), torch.randn(7, *shape)
    x = x.to(dtype)
    assert (model(x).shape, model(x, num_samples=3).shape) == ((7, 4), (3, 7, 4))
    assert model(x).dtype == dtype
    assert fastsb.kl_loss(model, 7).isfinite()
    state = torch.get_rng_state()
    assert torch.equal(fastsb.sample(model, x, 3, seed=1), fastsb.sample(model, x, 3, seed=1))
    assert torch.equal(model.eval()(x), model(x))
    assert torch.equal(torch.get_rng_state(), state)

    twin = create(method, shape, 4, width=5, depth=2, dtype=dtype).eval()
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(x), model(x))
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.fill_(torch.nan)
    twin.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in twin.parameters())


def test_channels_last_changes_nothing(method):
    model, x = create(method, (2, 6, 6), width=4, depth=2), torch.randn(5, 2, 6, 6)
    model(x)
    before = model.eval()(x)
    assert_close(model.to(memory_format=torch.channels_last)(x), before)


def test_a_checkpoint_restores_the_run(method, tmp_path):
    x, models = torch.randn(40, 3), []
    for _ in range(2):
        models.append(create(method, 3, width=4, depth=2))
        options = {"validation": (x, x[:, 0]), "checkpoint": tmp_path / "run", "seed": 0}
        fit(models[-1], GaussianLikelihood(), x, x[:, 0], epochs=2, **options)
    assert_close(models[0].state_dict(), models[1].state_dict(), atol=0, rtol=0)


def test_bad_arguments_are_named(method):
    with pytest.raises(ValueError, match=r"one of 'adaptive', .*got 'dropout'"):
        create("dropout", 3)
    with pytest.raises(ValueError, match=r"\(features,\) or \(channels, H, W\), got \(8, 8\)"):
        create(method, (8, 8))
    with pytest.raises(ValueError, match="depth must be at least 1, got 0"):
        create(method, 3, depth=0)
    with pytest.raises(TypeError, match="rate"):
        create(method, 3, rate=0.5)
    with pytest.raises(ValueError, match=r"shape \(rows, 3\), got \(2, 4\)"):
        create(method, 3, width=4)(torch.ones(2, 4))
    if method != "adaptive":
        with pytest.raises(TypeError, match=r"baselines; store its state_dict"):
            fastsb.compress(create(method, 3, 2, width=4), (torch.ones(4, 3), torch.arange(4) % 2))
    option = {"mc_dropout": "p", "concrete_dropout": "length_scale", "bal": "skip"}
    option |= {"ibp_dropout": "concentration", "ensemble": "members", "adaptive": "temperature"}
    if method in option:
        with pytest.raises(ValueError, match=f"{option[method]} must be"):
            create(method, 3, **{option[method]: -1})


@SHAPES
def test_without_batch_norm_nothing_is_kept_of_a_batch(method, shape):
    model = create(method, shape, 4, width=5, depth=2, norm=False)
    assert model(torch.randn(7, *shape), num_samples=3).shape == (3, 7, 4)
    assert not [*model.buffers()]
