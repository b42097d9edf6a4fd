"""Each baseline against its definition, written out in plain PyTorch."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Beta, Categorical, Kumaraswamy, Normal, kl_divergence
from torch.testing import assert_close

import fastsb
from fastsb.models import create
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from fastsb.training._expectation import ExpectedNLL

SHAPES = pytest.mark.parametrize("shape", [(3,), (2, 6, 6)], ids=["dense", "conv"])


def scrambled(method, shape=(3,), outputs=1, **options):
    """No parameter is left at a value that would hide a wrong formula."""
    model = create(method, shape, outputs, **{"width": 6, "depth": 3} | options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def branch(stack, k, h):
    """BatchNorm(LeakyReLU(W h + b)), on the batch's statistics."""
    weight, bias = stack.weight[k], stack.bias[k]
    y = F.conv2d(h, weight, bias, padding=1) if h.dim() == 4 else F.linear(h, weight, bias)
    return F.batch_norm(F.leaky_relu(y), None, None, stack.gain[k], stack.shift[k], training=True)


@SHAPES
@pytest.mark.parametrize(
    "method", ["mc_dropout", "concrete_dropout", "ibp_dropout", "stochastic_depth", "bal"]
)
def test_a_baseline_is_the_residual_block_under_its_masks(method, shape, backend):
    model = scrambled(method, shape)
    stack, h = model.stack, torch.randn(8, 6, *shape[1:])
    torch.manual_seed(1)
    ours = stack(h)
    torch.manual_seed(1)
    for k, mask in enumerate(stack.draw_masks(1, len(h))[0]):
        mask = torch.where(mask > 1e-4, mask, 0)
        h = h + branch(stack, k, h) * mask.view(*mask.shape, *[1] * len(shape[1:]))
    assert_close(ours, h, atol=1e-4, rtol=1e-4)
    direction, parameters = torch.randn_like(h), [*stack.parameters()]
    grads = (torch.autograd.grad(out, parameters, direction) for out in (ours, h))
    assert_close(*grads, atol=2e-3, rtol=2e-3)


def test_mc_dropout_drops_each_row_and_unit_and_stays_on_in_prediction():
    model = create("mc_dropout", 3, width=50, depth=2, p=0.25).eval()
    masks = model.stack.draw_masks(4, 500)
    assert masks.shape == (4, 2, 500, 50)
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (masks == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert not torch.equal(masks[0, 0, 0], masks[0, 0, 1])
    x = torch.randn(20, 3)
    model.train()(x)
    assert fastsb.sample(model, x, 10).std(0).min() > 0


def test_concrete_dropout_has_relaxed_masks_and_gals_penalty():
    assert_close(
        create("concrete_dropout", 3).stack.rates.keep_logit.sigmoid(), torch.full([5], 0.9)
    )
    model = scrambled("concrete_dropout", length_scale=0.7)
    stack = model.stack
    keep = stack.rates.keep_logit.sigmoid()
    terms = 0.7**2 * stack.weight.square().sum((1, 2)) / (2 * keep) - 6 * Bernoulli(keep).entropy()
    assert_close(fastsb.kl_loss(model, 40), terms.sum() / 40)
    gates = stack.draw_masks(1, 20_000)[0] * keep[:, None, None]
    for level in (0.01, 0.5, 0.99):  # P(gate > z) = sigmoid(logit(1 - p) - τ logit z)
        expected = (keep.logit() - 0.1 * math.log(level / (1 - level))).sigmoid()
        assert_close((gates > level).float().mean((1, 2)), expected, atol=0.005, rtol=0)


def test_ibp_dropout_against_torchs_kumaraswamy():
    model = scrambled("ibp_dropout", concentration=2.5, dtype=torch.float64)
    stack = model.stack
    with torch.no_grad():
        stack.rates.log_a -= 1.5
    a, b = stack.rates.log_a.exp(), stack.rates.log_b.exp()
    harmonic = -0.5772156649015329 - b.digamma() - 1 / b
    formula = (1 - 2.5 / a) * harmonic + (a * b / 2.5).log() - 1 + 1 / b
    assert_close(fastsb.kl_loss(model, 7), formula.sum() / 7)
    q = Kumaraswamy(a, b)
    pi = q.sample([100_000]).clamp(max=1 - 1e-12)
    estimate = (q.log_prob(pi) - Beta(2.5, torch.ones_like(a)).log_prob(pi)).mean(0)
    assert_close(formula, estimate, atol=0.02, rtol=0.02)
    assert_close(stack.expected_masks(), q.mean)
    # Rows share a draw of π, so two of them are both on with probability E[π²].
    on = (stack.draw_masks(20_000, 2) > 0.5).double()
    assert_close(on.mean((0, 2)), q.mean, atol=0.015, rtol=0)
    assert_close(on.prod(2).mean(0), q.variance + q.mean**2, atol=0.015, rtol=0)


def test_ibp_dropout_prunes_below_a_thousandth_and_predicts_without_drawing():
    model, x = create("ibp_dropout", 3, width=2, depth=1), torch.randn(9, 3)
    model(x)
    with torch.no_grad():  # with b = 1 the mean is a / (1 + a)
        model.stack.rates.log_a[0] = torch.tensor([0.9e-3, 1.1e-3]).log()
    assert model.stack.expected_masks()[0].tolist() == pytest.approx([0, 1.1e-3 / 1.0011], rel=1e-4)
    assert_close(fastsb.sample(model, x, 3), model.eval()(x).expand(3, -1, -1))


@pytest.mark.parametrize("log_a", [-20.0, 20.0])
@pytest.mark.parametrize("log_b", [-20.0, 20.0])
def test_ibp_dropout_has_finite_gradients_at_extreme_rates(log_a, log_b):
    model = create("ibp_dropout", 3, width=8, depth=2)
    with torch.no_grad():
        model.stack.rates.log_a.fill_(log_a)
        model.stack.rates.log_b.fill_(log_b)
    model(torch.randn(16, 3), 4).square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_bal_mixes_a_layer_with_its_input_and_pays_the_bernoulli_kl():
    start = create("bal", 3, skip=0.3)
    assert fastsb.kl_loss(start, 1).item() == pytest.approx(0, abs=1e-6)
    model = scrambled("bal", depth=1, skip=0.3)
    stack, h = model.stack, torch.randn(8, 6)
    q, prior = Bernoulli(logits=-stack.rates.keep_logit), Bernoulli(torch.tensor([0.3]))
    assert_close(fastsb.kl_loss(model, 9), kl_divergence(q, prior).sum() / 9)
    skipped = (stack.eval().draw_masks(200_000, 1)[:, :, 0] == 0).float()
    estimate = (q.log_prob(skipped) - prior.log_prob(skipped)).mean()
    assert_close(fastsb.kl_loss(model, 1), estimate, atol=0.003, rtol=0)
    torch.manual_seed(2)
    s = 1 - stack.train().draw_masks(50, 8)[:, :, :1]
    assert ((s > 0.01) & (s < 0.99)).any()
    torch.manual_seed(2)
    assert_close(stack(h, 50), s * h + (1 - s) * (h + branch(stack, 0, h)), atol=1e-3, rtol=0)


def test_stochastic_depth_decays_linearly_and_predicts_with_every_layer():
    model, survival = scrambled("stochastic_depth", depth=4), torch.tensor([7, 6, 5, 4]) / 8
    stack, h = model.stack, torch.randn(8, 6)
    masks = stack.draw_masks(40_000, 8)
    assert set(masks.unique().tolist()) == {0, 1}
    assert (masks == masks[..., :1]).all()
    assert_close(masks[..., 0].mean(0), survival, atol=0.01, rtol=0)
    stack(h, 50)
    ours = stack.eval()(h, 2)
    for k in range(4):
        y = F.leaky_relu(F.linear(h, stack.weight[k], stack.bias[k]))
        stats = stack.running_mean[k], stack.running_var[k]
        h = h + survival[k] * F.batch_norm(y, *stats, stack.gain[k], stack.shift[k])
    assert_close(ours, h.expand(2, -1, -1), atol=1e-4, rtol=1e-4)


@SHAPES
def test_dun_has_one_head_on_every_depth(shape):
    model, x = scrambled("dun", shape, 2), torch.randn(8, *shape)
    network = model.network
    states = [network._stem(x)]
    for k in range(3):
        states.append(states[-1] + branch(network.stack, k, states[-1]))
    expected = network._read_out(torch.cat(states)).view(4, 8, 2)
    assert_close(model.components(x), expected, atol=1e-4, rtol=1e-4)


@SHAPES
@pytest.mark.parametrize("training", [True, False])
def test_duns_depths_in_one_call_are_those_of_its_layers_in_turn(shape, training):
    model, x, results = scrambled("dun", shape, 2).train(training), torch.randn(8, *shape), []
    for backend in ("auto", "reference"):
        twin = copy.deepcopy(model)
        with fastsb.backend(backend):
            outputs = twin.components(x)
        gradients = torch.autograd.grad(outputs.square().mean(), [*twin.network.parameters()])
        results.append([outputs, *gradients, *twin.buffers()])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_duns_loss_and_prediction_are_weighted_by_q():
    model, x, y = scrambled("dun"), torch.randn(8, 3), torch.randn(8)
    likelihood, q = GaussianLikelihood(0.7), Categorical(logits=model.depths.logit)
    assert_close(fastsb.kl_loss(model, 5), kl_divergence(q, Categorical(torch.ones(4))) / 5)
    each = -Normal(model.components(x)[..., 0], 0.7).log_prob(y).mean(1)
    assert_close(ExpectedNLL(model, likelihood, 1)(x, y), q.probs @ each)

    means = model.eval().components(x)[..., 0].T.detach()
    mixture = torch.distributions.MixtureSameFamily(q.expand([8]), Normal(means, 0.7))
    ours = predict(model, likelihood, x, num_samples=1)
    assert_close((ours.mean, ours.stddev), (mixture.mean, mixture.stddev))
    assert_close((ours.log_prob(y), ours.cdf(y)), (mixture.log_prob(y), mixture.cdf(y)))
    assert_close(mixture.cdf(ours.interval(0.8)[1]), torch.full([8], 0.9))
    assert_close(model(x)[:, 0], mixture.mean)
    drawn = (fastsb.sample(model, x[:1], 20_000)[:, :, 0] - means[0]).abs().argmin(1)
    assert_close(drawn.bincount() / 20_000, q.probs, atol=0.015, rtol=0)


def test_dun_weighs_class_probabilities():
    model, x = scrambled("dun", outputs=3), torch.randn(8, 3)
    model(x)
    each = model.eval().components(x).softmax(2)
    expected = torch.einsum("d,dbc->bc", model.depths.logit.softmax(0), each)
    assert_close(predict(model, CategoricalLikelihood(), x).probs, expected)


def test_an_ensemble_mixes_five_members_that_do_not_touch_each_other():
    model, x, y = scrambled("ensemble", outputs=3), torch.randn(8, 3), torch.arange(8) % 3
    assert len({member.input.weight[0, 0].item() for member in model.members}) == 5
    loss = ExpectedNLL(model, CategoricalLikelihood(), 5)(x, y)
    for member in model.members:
        parameters = [*member.parameters()]
        alone = torch.autograd.grad(F.cross_entropy(member(x), y), parameters)
        assert_close(torch.autograd.grad(5 * loss, parameters, retain_graph=True), alone)
    mean = torch.stack([member.eval()(x).softmax(1) for member in model.members]).mean(0)
    assert_close(predict(model, CategoricalLikelihood(), x, num_samples=2).probs, mean)


@pytest.mark.parametrize("method", ["concrete_dropout", "ibp_dropout", "bal", "dun"])
def test_weight_decay_leaves_the_learned_rates_alone(method):
    def after_a_step(decay):
        torch.manual_seed(0)
        model, x = scrambled(method), torch.randn(8, 3)
        fit(model, GaussianLikelihood(), x, x[:, 0], epochs=1, weight_decay=decay, seed=0)
        return [*(model.depths if method == "dun" else model.stack.rates).parameters()]

    assert_close(after_a_step(0.0), after_a_step(10.0), atol=0, rtol=0)


@SHAPES
@pytest.mark.parametrize("method", ["mc_dropout", "concrete_dropout", "ibp_dropout"])
def test_a_masked_input_layer_takes_the_first_mask(method, shape):
    stack = scrambled(method, shape, mask_input=True, norm=False).stack
    h = torch.randn(8, 6, *shape[1:])
    torch.manual_seed(1)
    ours = stack(h)
    torch.manual_seed(1)
    masks = F.threshold(stack.draw_masks(1, len(h))[0], 1e-4, 0)
    first, *others = masks.view(*masks.shape, *[1] * len(shape[1:]))
    h, layer = h * first, F.linear if len(shape) == 1 else functools.partial(F.conv2d, padding=1)
    for weight, bias, mask in zip(stack.weight, stack.bias, others, strict=True):
        h = h + F.leaky_relu(layer(h, weight, bias)) * mask
    assert len(others) == 2
    assert_close(ours, h, atol=1e-4, rtol=1e-4)
    assert fastsb.kl_loss(stack, 8).isfinite()
