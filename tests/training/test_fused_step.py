"""`fit` fuses what it can be certain of, and says why it takes the rest by its modules."""

import copy
import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader

import fastsb
from fastsb.models import MLP, CifarNet, ConvNet, LeNet5, LeNet300
from fastsb.nn import LWTAConv2d, LWTALinear, Sticks, is_builtin, keeps_method
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, Run, Settings, fit
from fastsb.training._cuda_graphs import runs_no_user_code
from tests.training import loaders


class OwnLikelihood(GaussianLikelihood):
    def log_prob(self, outputs, y):
        return -(outputs - y).abs()


def reason_not_to_fuse(model, likelihood, samples=2):
    settings = Settings(epochs=1, batch_size=16, num_samples=samples, lr=0.01)
    run, x = Run(model, likelihood, settings, rows=64, seed=0), torch.randn(16, 3)
    is_class = isinstance(likelihood, CategoricalLikelihood)
    run.choose_step((x, (x[:, 0] > 0).long() if is_class else x[:, :1]))
    assert run.usual_step.route == ("general" if run.usual_step.reason else "fused")
    return run.usual_step.reason


def is_fused(model, likelihood, samples=2):
    return not reason_not_to_fuse(model, likelihood, samples)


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
    settings = {"epochs": 3, "batch_size": 32, "optimizer": "sgd", "kl_warmup": 0.5, "seed": 1}
    ours, theirs = (fit(*pair, x, y, **settings) for pair in (fused, general))
    assert (ours.route, theirs.reason) == ("fused", "model.stack has a forward hook")
    assert len(calls) > 12
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


def nothing(*args):
    return None


CHANGES = {
    "model.head has a forward hook": lambda m, _: m.head.register_forward_pre_hook(nothing),
    "sticks has a forward hook": lambda m, _: m.stack.sticks.register_forward_hook(nothing),
    "stack.gain has a gradient hook": lambda m, _: m.stack.gain.register_hook(nothing),
    "likelihood has a forward hook": lambda _, noise: noise.register_forward_hook(nothing),
    "log_scale has a gradient hook": lambda _, noise: noise.log_scale.register_hook(nothing),
    "OwnLikelihood has no fused": lambda _, noise: setattr(noise, "__class__", OwnLikelihood),
    "softmax in model.head": lambda m, _: setattr(m, "head", nn.Sequential(m.head, nn.Softmax(0))),
    "model.input has a parametrisation": lambda m, _: parametrizations.weight_norm(m.input),
    "the KL term of a Sticks": lambda m, _: setattr(m, "other", MLP(1)),
    "stays in eval()": lambda m, _: m.stack.eval(),
    "float32 parameters": lambda m, noise: (m.double(), noise.double()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_what_takes_the_general_route(reason):
    model, likelihood = MLP(3, width=8), GaussianLikelihood()
    assert is_fused(model, likelihood)
    CHANGES[reason](model, likelihood)
    assert reason in reason_not_to_fuse(model, likelihood)


def test_an_input_norm_without_a_masked_input_and_tied_parameters():
    x, fused = torch.randn(64, 3), MLP(3, width=8)
    fused.input_norm, fused.stack.shift = nn.BatchNorm1d(8), fused.stack.bias
    general = copy.deepcopy(fused)
    general.register_forward_hook(nothing)
    for model in (fused, general):
        fit(model, GaussianLikelihood(), x, x[:, 0], epochs=3, optimizer="sgd", seed=0)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("competitors", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"unit_gates": True}, {"gates": False}], ids=str)
def test_both_routes_teach_a_gated_chain_the_same(competitors, options):
    x, y = torch.randn(100, 2, 3), torch.randint(4, (100,))
    fused = LeNet300(6, 4, competitors=competitors, **options)
    general = copy.deepcopy(fused)
    general.layers[1].register_forward_hook(lambda *_: None)
    models, likelihood = (fused, general), CategoricalLikelihood()
    settings = {"epochs": 3, "batch_size": 32, "optimizer": "sgd", "kl_warmup": 0.5, "seed": 1}
    ours, theirs = (fit(model, likelihood, x, y, kl_weight=0.1, **settings) for model in models)
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert (ours.route, theirs.route) == ("fused", "general")
    assert ours.winner_kl == pytest.approx(theirs.winner_kl, rel=1e-4)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


class Pooling(nn.Module):
    """A user's classifier, with options that the zoo's do not have."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.pool = layout, nn.MaxPool2d((3, 2), 2, (1, 0))
        self.first = LWTAConv2d(3, 6, (3, 5), 3, padding="same")
        self.second = LWTAConv2d(6, 4, 2, stride=(1, 2), dilation=2, bias=False)
        self.head = LWTALinear(4 * 4 * 3, 4, 1)

    def forward(self, x):
        h = self.pool(self.first(x.to(memory_format=self.layout)))
        return self.head(self.second(h).flatten(1))


class Functional(nn.Module):
    """A user's classifier that pools and flattens with functions. One layer has no gates."""

    def __init__(self, flatten):
        super().__init__()
        self.flatten, self.first = flatten, LWTAConv2d(2, 9, 3, 3, gates=False)
        self.hidden, self.head = LWTALinear(81, 10, unit_gates=True), LWTALinear(10, 4, 1)

    def forward(self, x):
        h = F.max_pool2d(self.first(x), 3, 2, padding=1)
        return self.head(self.hidden(self.flatten(h)))


FLATTENINGS = {
    "a width": lambda h: h.view(-1, 81),
    "size(0)": lambda h: h.view(h.size(0), -1),
    "shape[0]": lambda h: h.reshape((h.shape[0], 81)),
    "len": lambda h: h.reshape(len(h), -1),
    "start_dim": lambda h: torch.flatten(h, start_dim=1),
}
IMAGE_CHAINS = {
    **{name: lambda f=f: (Functional(f), (2, 7, 8)) for name, f in FLATTENINGS.items()},
    "LeNet5": lambda: (LeNet5(out_features=4), (1, 28, 28)),
    "contiguous": lambda: (Pooling(torch.contiguous_format), (3, 12, 14)),
    "channels-last": lambda: (Pooling(torch.channels_last), (3, 12, 14)),
}


@pytest.mark.parametrize("name", IMAGE_CHAINS)
def test_fused_convolutions_learn_as_torchs_do(monkeypatch, name):
    fused, shape = IMAGE_CHAINS[name]()
    x, y, general = torch.randn(31, *shape), torch.randint(4, (31,)), copy.deepcopy(fused)
    settings = {"epochs": 2, "batch_size": 16, "optimizer": "sgd", "kl_weight": 0.01, "seed": 1}
    ours = fit(fused, CategoricalLikelihood(), x, y, **settings)
    monkeypatch.setattr("fastsb.nn._lwta.suits_convolution_kernel", lambda *_: False)
    theirs = fit(general, CategoricalLikelihood(), x, y, **settings)
    assert (ours.route, theirs.route) == ("fused", "general")
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert ours.winner_kl == pytest.approx(theirs.winner_kl, rel=1e-4)
    torch.testing.assert_close(fused.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "flatten",
    [lambda h: h.view(-1, 27), lambda h: h.view(h.size(1), -1), lambda h: h.flatten(2)],
    ids=["a wrong width", "another axis", "a later axis"],
)
def test_a_wrong_flattening_is_not_fused_into_a_right_one(flatten):
    x, y = torch.randn(32, 2, 7, 8), torch.randint(4, (32,))
    with pytest.raises(ValueError, match="x must have 81 features"):
        fit(Functional(flatten), CategoricalLikelihood(), x, y, epochs=1, batch_size=16)


@pytest.mark.parametrize(
    ("option", "value"), [("gates", False), ("weighted_kl", False), ("alpha", 9.0)]
)
def test_a_chain_follows_an_option_that_its_loader_changes(option, value):
    x, y, start = torch.randn(64, 3), torch.randint(2, (64,)), LeNet300(3, 2)

    def train(model):
        def batches():
            for pair in zip(x.split(16), y.split(16), strict=True):
                if model.layers[1].bias.any():  # The first step has been taken.
                    setattr(model.layers[1], option, value)
                yield pair

        loader = DataLoader(loaders.Stream(batches), None)
        return fit(model, CategoricalLikelihood(), loader, epochs=2, optimizer="sgd", seed=0)

    general = copy.deepcopy(start)
    general.register_forward_hook(nothing)
    ours, theirs = train(start), train(general)
    assert (ours.route, theirs.route) == ("fused", "general")
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    torch.testing.assert_close(start.state_dict(), general.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_small_convolution_is_fused_even_if_most_lanes_are_empty():
    model = nn.Sequential(LWTAConv2d(8, 6, 3), nn.Flatten(), LWTALinear(6, 2, 1))
    x, y = torch.randn(8, 8, 3, 3), torch.randint(2, (8,))
    assert fit(model, CategoricalLikelihood(), x, y, epochs=1, batch_size=4).route == "fused"


CHAIN_CHANGES = {
    "a layer in eval()": lambda m: m[0].eval(),
    "another layer": lambda m: m.insert(1, nn.Tanh()),
    "a layer twice": lambda m: m.insert(1, m[0]),
    "a gradient hook": lambda m: m[0].weight.register_hook(lambda grad: grad),
    "a partial flattening": lambda m: m.insert(0, nn.Flatten(0, 1)),
    "float64": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHAIN_CHANGES)
def test_which_chains_take_the_general_route(change):
    model = nn.Sequential(LWTALinear(3, 3, 3), LWTALinear(3, 2, 1))
    assert is_fused(model, CategoricalLikelihood(), samples=1)
    assert not is_fused(model, CategoricalLikelihood(), samples=2)
    assert not is_fused(model, GaussianLikelihood(), samples=1)
    CHAIN_CHANGES[change](model)
    assert not is_fused(model, CategoricalLikelihood(), samples=1)


def test_a_chain_notices_a_changed_option_but_not_the_annealing():
    model, x = LeNet300(3, 2), torch.randn(16, 3)
    settings = Settings(epochs=1, batch_size=16, num_samples=1, lr=0.01, temperature=(1.0, 0.5))
    run = Run(model, CategoricalLikelihood(), settings, rows=64, seed=0)
    run.step_on(x, x.argmax(1) % 2, 0.01)
    run.annealing.set(0.5)
    assert run.usual_step.is_current()
    model.layers[1].alpha = 5.0
    assert not run.usual_step.is_current()


def spy_on(monkeypatch, owner, name):
    """Replaces a method of an instance or a class as a careful user would. Returns its calls."""
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def replacement(*args, **options):
        calls.append(name)
        return original(*args, **options)

    if inspect.isclass(owner):
        monkeypatch.setattr(owner, name, replacement)
    else:
        monkeypatch.setitem(vars(owner), name, replacement)
    return calls


FUSED_PAIRS = {
    "MLP": lambda: (MLP(3, width=8, mask_input=True), GaussianLikelihood()),
    "LeNet300": lambda: (LeNet300(3, 2), CategoricalLikelihood()),
}


@pytest.mark.parametrize("name", FUSED_PAIRS)
def test_any_method_replaced_on_any_instance_rules_out_fusing_and_cuda_graphs(name):
    pair = nn.ModuleList(FUSED_PAIRS[name]())
    assert is_fused(*pair, samples=1)
    assert runs_no_user_code(pair)
    for module in [*pair.modules()][1:]:
        for method, _ in inspect.getmembers(type(module), inspect.isfunction):
            if method.startswith("__") or (hasattr(nn.Module, method) and method != "forward"):
                continue
            with pytest.MonkeyPatch.context() as patch:
                spy_on(patch, module, method)
                assert not is_fused(*pair, samples=1), (module, method)
                assert not runs_no_user_code(pair), (module, method)


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("name", "path", "method"),
    [
        ("MLP", "0.stack.sticks", "kl"),
        ("MLP", "0", "_stem"),
        ("MLP", "0.head", "forward"),
        ("MLP", "1", "forward"),
        ("MLP", "1", "log_prob"),
        ("LeNet300", "1", "log_prob"),
        ("LeNet300", "0.layers.1", "_activate"),
        ("LeNet300", "0.layers.2", "kl"),
    ],
)
def test_fit_calls_a_replaced_method_in_every_step(monkeypatch, name, path, method, on_class):
    pair, x = nn.ModuleList(FUSED_PAIRS[name]()), torch.randn(16, 3)
    module = pair.get_submodule(path)
    assert is_fused(*pair, samples=1)
    calls = spy_on(monkeypatch, type(module) if on_class else module, method)
    fit(*pair, x, (x[:, 0] > 0).float(), epochs=8, num_samples=1, depth_search=False)
    assert len(calls) >= 8
    monkeypatch.undo()
    assert is_fused(*pair.train(), samples=1)


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("make", "path", "method"),
    [
        (lambda: ConvNet(3, width=4), "", "_read_out"),
        (lambda: ConvNet(3, width=4), "stack", "forward"),
        (CifarNet, "layers.2", "forward"),
        (CifarNet, "layers", "forward"),
    ],
)
def test_a_forward_pass_skips_no_replaced_method(monkeypatch, make, path, method, on_class):
    net, x = make().eval(), torch.randn(1, 3, 32, 32)
    expected, module = net(x), net.get_submodule(path)
    calls = spy_on(monkeypatch, type(module) if on_class else module, method)
    torch.testing.assert_close(net(x), expected)
    assert calls


def test_a_subclass_is_builtin_until_it_overrides_a_method():
    class Named(MLP):
        def __init__(self):
            super().__init__(3, width=4)

        def describe(self):
            return "a small network"

    class Clipped(Named):
        def _stem(self, x):
            return super()._stem(x.clamp(-1, 1))

    assert (is_builtin(Named()), is_builtin(Clipped())) == (True, False)


def test_the_libraries_own_layers_are_builtin():
    packages = torch.nn.modules, fastsb.nn, fastsb.models, fastsb.training
    kinds = [getattr(package, name) for package in packages for name in package.__all__]
    for kind in (kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, nn.Module)):
        if hasattr(kind, "__deprecated__"):
            continue
        module = object.__new__(kind)
        nn.Module.__init__(module)
        assert is_builtin(module), kind


def test_keeps_method(monkeypatch):
    class Flat(Sticks):
        def kl(self, weight):
            return 0.0

    sticks, subclassed, patched = (MLP(3, width=4).stack.sticks for _ in range(3))
    subclassed.__class__ = Flat
    spy_on(monkeypatch, patched, "kl")
    answers = [keeps_method(module, Sticks, "kl") for module in (sticks, subclassed, patched)]
    assert answers == [True, False, False]
    assert keeps_method(subclassed, Sticks, "forward")
    spy_on(monkeypatch, Sticks, "kl")
    assert not keeps_method(sticks, Sticks, "kl")
