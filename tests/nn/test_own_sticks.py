"""Priors for each stick, the authors' sticks and initialisations, and sticks of a user's own."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Beta, kl_divergence
from torch.testing import assert_close

import fastsb
import fastsb.functional as SF
from fastsb.models import MLP, ConvNet
from fastsb.nn import AdaptiveDepth, AdaptiveDepthConv1d, AdaptiveDepthMLP, SoftplusSticks, Sticks
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit

X, Y = (torch.as_tensor(part).float() for part in fastsb.datasets.periodic(120, seed=0))
ALPHA, BETA = torch.tensor([9.0, 4.0, 1.0, 0.5]), torch.tensor([1.0, 2.0, 3.0, 8.0])


class IndependentLayers(Sticks):
    """Each layer has a keep rate of its own, which is no product of sticks."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.logits = nn.Parameter(torch.zeros(len(self.log_a)))

    def draw(self, num_samples, generator):
        logits = self.logits[:, None].expand(num_samples, -1, self.width)
        return SF.concrete_bernoulli(logits, 0.3, hard=not self.training, generator=generator)

    def keep_rates(self):
        return self.logits.sigmoid()

    def kl(self, weight):
        return weight * self.logits.square().sum()


@pytest.mark.parametrize("kind", [Sticks, SoftplusSticks])
@pytest.mark.parametrize("prior", [(ALPHA, BETA), (ALPHA.numpy(), 2.0), torch.stack([ALPHA, BETA])])
def test_each_stick_is_compared_with_its_own_prior(kind, prior):
    given = AdaptiveDepthMLP(4, 4, prior=prior, sticks=kind)
    assigned = AdaptiveDepthMLP(4, 4, sticks=kind)
    assigned.sticks.prior = prior
    target = Beta(*(torch.as_tensor(part) for part in prior))
    assert_close(given.sticks.concentrations()[0][2:], ALPHA[2:])
    for stack in (given, assigned):
        expected = kl_divergence(Beta(*stack.sticks.concentrations()), target).sum() / 10
        kl, parameters = fastsb.kl_loss(stack, 10), [*stack.sticks.parameters()]
        assert_close(kl, expected)
        assert_close(*(torch.autograd.grad(each, parameters) for each in (kl, expected)))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ((ALPHA[:3], BETA), r"prior\[0\] must have a value for each of the 4 sticks, got 3"),
        ((ALPHA, -BETA), r"prior\[1\]\[0\] must be positive"),
        ((ALPHA[:, None], BETA), r"prior\[0\]\[0\] must be"),
        (ALPHA, "prior must be a pair"),
    ],
)
def test_a_bad_prior_is_refused_when_it_is_assigned(prior, message):
    sticks = Sticks(4, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        sticks.prior = prior
    assert sticks.prior == (1.1, 2.0)


@pytest.mark.parametrize("cap", [1.0, 0.8])
@pytest.mark.parametrize(
    "options",
    [
        {"prior": (ALPHA, BETA)},
        {"sticks": SoftplusSticks, "start_depth": 0, "initialisation": "torch"},
        {"sticks": SoftplusSticks, "prior": (ALPHA, BETA), "mask_input": True},
    ],
)
def test_the_fused_route_learns_what_the_general_one_does(options, cap):
    nets = [MLP(1, width=8, max_depth=4, max_keep_rate=cap, **options)]
    nets.append(copy.deepcopy(nets[0]))
    nets[1].register_forward_hook(lambda *_: None)
    settings = {"epochs": 8, "optimizer": "sgd", "lr": 0.02, "decay_all": True, "seed": 0}
    likelihoods = [GaussianLikelihood(0.5**0.5).requires_grad_(False) for _ in nets]
    runs = [
        fit(net, likelihood, X, Y, depth_search=False, **settings)
        for net, likelihood in zip(nets, likelihoods, strict=True)
    ]
    assert [run.route for run in runs] == ["fused", "general"]
    assert_close(runs[0].loss, runs[1].loss, rtol=1e-3, atol=1e-3)
    assert_close(*(net.stack.sticks.state_dict() for net in nets), rtol=1e-3, atol=1e-3)


def test_a_default_fit_keeps_to_a_prior_for_each_stick():
    net, alpha = MLP(1, width=8, max_depth=4), torch.tensor([900.0, 700.0, 500.0, 10.0])
    sticks = net.stack.sticks
    sticks.prior = alpha, 1000 - alpha
    sticks.reset_parameters()
    fit(net, GaussianLikelihood(), X, Y, epochs=400, seed=0)
    assert_close(sticks.keep_rates(), (alpha / 1000).cumprod(0), atol=0.08, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda sticks: MLP(1, width=8, max_depth=3, sticks=sticks),
        lambda sticks: fastsb.nn.Ensemble(lambda: MLP(1, width=8, max_depth=3, sticks=sticks), 2),
        lambda sticks: nn.Sequential(
            nn.Linear(1, 8),
            AdaptiveDepth(lambda: nn.Linear(8, 8), 8, 3, sticks=sticks(8, 3)),
            nn.Linear(8, 1),
        ),
    ],
)
def test_a_default_fit_trains_a_users_sticks_and_never_overwrites_them(make):
    net = make(IndependentLayers)
    sticks = next(m for m in net.modules() if isinstance(m, Sticks))
    unused = sticks.log_a.detach().clone()
    history = fit(net, GaussianLikelihood(), X, Y, epochs=40, seed=0)
    assert history.loss[-1] < history.loss[0] < 10
    assert torch.equal(sticks.log_a, unused)
    assert sticks.logits.abs().min() > 0
    whole, chunks = (fastsb.sample(net, X, 6, seed=1, chunk_size=size) for size in (120, 7))
    assert_close(whole, chunks)
    assert whole.std(0).mean() > 0
    assert fastsb.summary(net).stacks[0].depth_posterior[3] > 0.9


@pytest.mark.parametrize(
    ("sticks", "message"),
    [
        (Sticks(5, 3), "the stack's width 4 and max_depth 3, got 5 and 3"),
        (nn.Linear(1, 1), "must be a subclass of fastsb.nn.Sticks"),
        ("softplus", "must be a subclass of fastsb.nn.Sticks"),
    ],
)
def test_sticks_that_do_not_fit_are_refused(sticks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AdaptiveDepthConv1d(4, 3, sticks=sticks)


def test_masks_of_another_shape_are_refused():
    stack = AdaptiveDepthMLP(4, 3)
    stack.sticks.draw = lambda samples, generator: torch.ones(samples, 4)
    with pytest.raises(ValueError, match="the result of draw must have"):
        stack(torch.randn(5, 4))


def test_softplus_sticks_start_at_the_prior_and_take_their_own_gradient():
    sticks = SoftplusSticks(2, 3, prior=(1.1, 200), start_depth=0)
    a, b = sticks.concentrations()
    assert_close((a, b), (torch.full((3,), 1.1), torch.full((3,), 200.0)))
    assert_close(a, nn.functional.softplus(sticks.raw_a) + 0.01)
    assert_close(torch.autograd.grad(a.sum(), sticks.raw_a)[0], sticks.raw_a.sigmoid())


@pytest.mark.parametrize(
    ("initialisation", "variance", "gain"),
    [("near_identity", 2, 0.1), ("he", 2, 1), ("torch", 1 / 3, 1)],
)
def test_initialisations(initialisation, variance, gain):
    net = ConvNet(width=64, max_depth=2, initialisation=initialisation)
    for _ in range(2):
        for layers in (net.stack, net.dense):
            fan_in = 64 * (9 if layers is net.stack else 1)
            assert fan_in * layers.weight.var().item() == pytest.approx(variance, rel=0.1)
            assert_close(layers.gain.detach(), torch.full_like(layers.gain, gain))
        expected = 2 if initialisation == "he" else 1 / 3
        assert 25 * net.input.weight.var().item() == pytest.approx(expected, rel=0.15)
        net.reset_parameters()


def test_decaying_everything_takes_the_steps_of_torchs_optimiser():
    net = nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.Linear(4, 1))
    twin, likelihood = copy.deepcopy(net), GaussianLikelihood(0.5**0.5).requires_grad_(False)
    options = {"lr": 0.01, "weight_decay": 2.0}
    fit(net, likelihood, X, Y, epochs=5, schedule="constant", decay_all=True, **options)
    optimizer = torch.optim.AdamW(twin.parameters(), **options)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(X)[:, 0], Y.flatten()).backward()
        optimizer.step()
    assert_close(net.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pooling", ["max", "average"])
def test_the_authors_image_network_survives_files_and_compression(pooling, tmp_path):
    options = {"sticks": SoftplusSticks, "prior": (ALPHA, BETA), "mask_input": True}
    net = ConvNet(width=4, max_depth=4, input_norm=True, pooling=pooling, **options)
    x, y = torch.randn(16, 1, 6, 6), torch.arange(16) % 10
    fit(net, CategoricalLikelihood(), x, y, epochs=4, seed=0)
    pool = nn.MaxPool2d(2) if pooling == "max" else nn.AvgPool2d(2)
    h = net.stack(pool(net.input_norm(nn.functional.leaky_relu(net.input(x))))).mean((2, 3))
    expected = net.head(net.dense(h, torch.ones(4)))
    fastsb.save(net, tmp_path / "net.fastsb")
    for each in (net, fastsb.load(tmp_path / "net.fastsb"), pickle.loads(pickle.dumps(net))):
        assert_close(each(x), expected)
        assert each.stack.sticks.prior == (tuple(ALPHA.tolist()), tuple(BETA.tolist()))
    assert fastsb.compress(net, (x, y))(x).shape == expected.shape


def test_a_file_with_a_users_sticks_is_loaded_into_their_model(tmp_path):
    net, other = (MLP(1, width=4, max_depth=3, sticks=IndependentLayers) for _ in range(2))
    fit(net, GaussianLikelihood(), X, Y, epochs=3)
    fastsb.save(net, tmp_path / "net.fastsb")
    with pytest.raises((TypeError, ValueError), match="into="):
        fastsb.load(tmp_path / "net.fastsb")
    assert_close(fastsb.load(tmp_path / "net.fastsb", into=other).eval()(X), net(X))
