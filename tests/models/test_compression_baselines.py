"""VIBNet, BC-GNJ and BC-GHS against their definitions, and through `fit` and `compress`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Gamma, InverseGamma, LogNormal, Normal, kl_divergence
from torch.testing import assert_close

import fastsb
from fastsb._structure import lower
from fastsb.models import VGG, CifarNet, LeNet5, LeNet300
from fastsb.models.baselines import SCALES, ScaledLayer
from fastsb.training import CategoricalLikelihood, fit

EACH = pytest.mark.parametrize("method", SCALES)
SHAPES = pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2, 2)], ids=["dense", "conv"])


@torch.no_grad()
def scrambled(method, shape=(4, 3), relu=False, **options):
    """Its noise is of the size of its means, so that a wrong variance shows."""
    layer = ScaledLayer(method, shape, relu, dtype=torch.float64, **options)
    for name, parameter in layer.named_parameters():
        parameter.add_(0.3 * torch.randn_like(parameter) + 4 * name.endswith("log_std"))
    return layer


def weights_kl(layer):
    return kl_divergence(Normal(layer.weight, layer.log_std.exp()), Normal(0, 1)).sum()


def assert_same_penalty(layer, expected):
    ours, parameters = fastsb.kl_loss(layer, 7), [*layer.parameters()]
    assert_close(ours, expected / 7)
    grads = (
        torch.autograd.grad(v, parameters, materialize_grads=True) for v in (ours, expected / 7)
    )
    assert_close(*grads)


def test_vibnets_penalty_and_its_rule():
    layer = scrambled("vibnet")
    mean, variance = layer.scales.mean, (2 * layer.scales.log_std).exp()
    assert_same_penalty(layer, 0.5 * torch.log(1 + mean**2 / variance).sum())
    mean.data, layer.scales.log_std.data = torch.tensor([0.99, -1.01, 3]).double(), 0 * mean.data
    assert layer.expected_scales().tolist() == pytest.approx([0, -1.01, 3])


def test_gnjs_penalty_is_its_formula():
    layer = scrambled("bc_gnj")
    alpha = (2 * layer.scales.log_std).exp() / layer.scales.mean**2
    k1, k2, k3 = 0.63576, 1.87320, 1.48695
    scales = k1 - k1 * torch.sigmoid(k2 + k3 * alpha.log()) + 0.5 * torch.log(1 + 1 / alpha)
    assert_same_penalty(layer, scales.sum() + weights_kl(layer))


@pytest.mark.parametrize("log_alpha", [-6.0, -2.0, 0.0, 3.0])
def test_gnjs_formula_is_the_kl_from_the_log_uniform_prior(log_alpha):
    """That is E ln|z| less the entropy of z, up to the constant that makes it 0 at α = ∞."""
    scales = SCALES["bc_gnj"](1)
    scales.reset_parameters()
    scales.log_std.data.fill_(log_alpha / 2)
    estimate = scales.draw(400_000).abs().log().mean() - log_alpha / 2
    at_infinity = -(0.5772157 + math.log(2)) / 2  # E ln|ε|
    assert scales.kl(1).item() == pytest.approx(estimate.item() - at_infinity, abs=0.02)


def test_the_horseshoes_penalty_is_its_formula_and_a_monte_carlo_estimate():
    layer = scrambled("bc_ghs")
    m, v = layer.scales.log_median, (2 * layer.scales.log_std).exp()
    theta, constant = torch.tensor([1e-10, 1, 1, 1], dtype=m.dtype), 1 + math.log(2)
    gamma = theta.log() / 2 + (m[0] + v[0] / 2).exp() / theta - (m[0] + v[0].log() + constant) / 2
    inverse = (v[1] / 2 - m[1]).exp() - (-m[1] + v[1].log() + constant) / 2
    assert_same_penalty(layer, (gamma + inverse).sum() + weights_kl(layer))

    q, half = LogNormal(m.detach(), v.detach().sqrt()), torch.full_like(theta, 0.5)
    draws = q.sample((200_000,))
    priors = Gamma(half, 1 / theta), InverseGamma(half, 2 * half)
    log_prior = sum(prior.log_prob(draws[:, i]).sum(1) for i, prior in enumerate(priors))
    estimate = (q.log_prob(draws).sum((1, 2)) - log_prior).mean()
    assert layer.scales.kl(1).item() == pytest.approx(estimate.item(), abs=0.03)


@torch.no_grad()
def test_the_horseshoes_scales_are_the_root_of_four_log_normals():
    scales = scrambled("bc_ghs").scales
    parts = LogNormal(scales.log_median, scales.log_std.exp()).sample((100_000,)).prod(1)
    theirs, ours = (parts[:, :1] * parts[:, 1:]).sqrt(), scales.draw(100_000)
    assert_close(ours.mean(0), theirs.mean(0), atol=0, rtol=0.01)
    assert_close(ours.T.cov(), theirs.T.cov(), atol=0, rtol=0.06)  # the global scale is shared
    assert_close(scales.moments(), (theirs.mean(0), theirs.var(0)), atol=0, rtol=0.04)
    mode = (theirs.log().mean(0) - theirs.log().var(0)).exp()
    assert_close(scales.scores(), mode / mode.max(), atol=0.02, rtol=0)


@EACH
@SHAPES
@torch.no_grad()
def test_the_layer_is_a_product_with_sampled_weights_and_scales(method, shape):
    layer, count = scrambled(method, shape), 100_000
    x = torch.randn(shape[1:], dtype=torch.float64)
    z = layer.scales.draw(count)
    if method != "bc_ghs":
        assert_close(z.mean(0), layer.scales.mean, atol=0.01, rtol=0)
        assert_close(z.std(0), layer.scales.log_std.exp(), atol=0.01, rtol=0)
    spread = 0 if method == "vibnet" else layer.log_std.exp()
    w = layer.weight + spread * torch.randn(count, *shape)
    w = w * (z[:, None] if len(shape) == 2 else z[..., None, None, None])
    theirs = (w * x).flatten(2).sum(2) + layer.bias * (1 if len(shape) == 2 else z)
    ours = layer(x.expand(count, *x.shape)).flatten(1)
    assert_close(ours.mean(0), theirs.mean(0), atol=0.04, rtol=0.02)
    assert_close(ours.std(0), theirs.std(0), atol=0, rtol=0.03)
    assert_close(layer.eval()(x[None]).flatten(), theirs.mean(0), atol=0.04, rtol=0.02)
    if method != "vibnet":
        assert_close(layer.weight_variance(), w.var(0), atol=0, rtol=0.06)


@EACH
@pytest.mark.parametrize("norm", [False, True])
def test_lowering_keeps_the_output_and_drops_a_pruned_filter(method, norm):
    layer = scrambled(method, (4, 3, 3, 3), relu=True, padding=1, norm=norm)
    x = torch.randn(5, 3, 6, 6, dtype=torch.float64)
    layer(x)
    layer.scales.log_std.data[..., -1] = 3
    plain = torch.nn.Sequential(*lower(layer.eval(), None))
    assert_close(plain(x), layer(x))
    assert plain[0].weight.flatten(1).any(1).tolist() == [True, True, True, False]
    if norm:
        h = F.conv2d(x, layer.weight, padding=1)
        h = F.batch_norm(h, layer.running_mean, layer.running_var, layer.gain, layer.bias)
        assert_close(layer(x), F.relu(h * layer.expected_scales()[:, None, None]))


@EACH
@pytest.mark.long_grid
def test_it_learns_to_drop_the_inputs_that_do_not_matter(method, tmp_path):
    x = torch.randn(2500, 20)
    y = x[:, :3].argmax(1)
    model, weight = LeNet300(20, 3, method=method), 5.0 if method == "vibnet" else 0.05
    options = {"epochs": 15, "lr": 5e-3, "kl_weight": weight, "kl_warmup": 0.3, "seed": 0}
    fit(model, CategoricalLikelihood(), x[:2000], y[:2000], **options)
    assert set(model.layers[1].scales.scores().topk(3).indices.tolist()) == {0, 1, 2}
    small = fastsb.compress(model, (x[2000:], y[2000:]), budget=0.01)
    assert small.report.after.error < 0.08
    assert small.report.weights_kept < 0.3
    fastsb.save(small, tmp_path / "small")
    assert_close(fastsb.load(tmp_path / "small")(x), small(x))
    fastsb.save(model, tmp_path / "whole")
    assert_close(fastsb.load(tmp_path / "whole", into=LeNet300(20, 3, method=method))(x), model(x))


@EACH
@pytest.mark.parametrize("network", [LeNet300, LeNet5, CifarNet, VGG])
def test_every_network_has_the_weights_of_sb_lwtas_and_samples(method, network):
    options = {"width": 4} if network is VGG else {}
    model, twin = network(method=method, **options), network(competitors=1, **options)
    shapes = ([m.weight.shape for m in n.layers if hasattr(m, "weight")] for n in (model, twin))
    assert next(shapes) == next(shapes)
    x, state = torch.randn(2, *model.row_shape), torch.get_rng_state()
    draws = fastsb.sample(model, x, 2, seed=1)
    assert torch.equal(draws, fastsb.sample(model, x, 2, seed=1))
    assert not torch.equal(*draws)
    assert torch.equal(model.eval()(x), model(x))
    assert torch.equal(torch.get_rng_state(), state)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"method must be one of 'sb_lwta', 'vibnet'.*got 'gnj'"):
        LeNet300(method="gnj")
    with pytest.raises(TypeError, match="got alpha, competitors; the others are SB-LWTA's"):
        LeNet5(method="vibnet", competitors=4, alpha=2)
    with pytest.raises(ValueError, match="in_features must be at least 1, got 0"):
        LeNet300(0, method="bc_ghs")
    with pytest.raises(TypeError, match="dtype must be a floating-point"):
        LeNet300(method="bc_gnj", dtype=torch.int64)
