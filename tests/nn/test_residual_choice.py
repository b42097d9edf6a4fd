"""AdaptiveDepth adds a block's residual once, or asks whether the block has one."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP, LWTALinear, adopting_residuals

WIDTH = 8


class Block(nn.Module):
    """Computes `formula(self, x)` from the usual parts."""

    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.f, self.g = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return self.formula(self, x)


class Bottleneck(nn.Module):
    """As in torchvision, with its operations in place."""

    def __init__(self):
        super().__init__()
        self.reduce = nn.Sequential(nn.Conv2d(WIDTH, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.expand = nn.Sequential(nn.Conv2d(4, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.expand(self.reduce(x))
        out += x
        return self.relu(out)


class Rotary(nn.Linear):
    """It cannot run without its keyword argument, like a layer of a language model."""

    def __init__(self, residual=True):
        super().__init__(WIDTH, WIDTH)
        self.residual = residual

    def forward(self, x, angles=None):
        branch = super().forward(x * angles.cos())
        return x + branch if self.residual else branch


def drop_path(x):
    return x * x.new_empty(len(x), 1, 1).bernoulli_(1.0).div_(1.0)


def rms_norm(x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)


def add_through_a_view(m, x):
    out = m.f(x)
    out.view(-1).add_(x.reshape(-1))
    return out


def add_to_some_features(m, x):
    out = m.f(x)
    out[..., :2] += x[..., :2]
    return out


RESIDUAL = {
    "plain": lambda m, x: x + m.f(x),
    "a large branch": lambda m, x: torch.add(3 * m.f(x), other=x),
    "a weighted branch": lambda m, x: torch.add(x, m.f(x), alpha=0.2),
    "a subtracted branch": lambda m, x: x - m.f(x),
    "a zero layer scale and drop-path": lambda m, x: x + drop_path(m.gain * m.f(m.norm(x))),
    "an activation after the sum": lambda m, x: F.gelu(x + m.f(x)),
    "post-norm twice": lambda m, x: m.norm((h := m.norm(x + m.f(x))) + m.g(h)),
    "a norm written by hand": lambda m, x: rms_norm(x + m.f(x)),
    "a gated branch": lambda m, x: x + m.g(x).sigmoid() * m.f(x),
    "transposed": lambda m, x: (x.mT.contiguous() + m.f(x).mT).mT,
    "cast": lambda m, x: (x.double() + m.f(x)).type_as(x),
    "nested": lambda m, x: x + 0.2 * (x + m.f(x)),
    "in place on the input": lambda m, x: x.add_(m.f(x.clone())),
    "in place through a view": add_through_a_view,
    "fused": lambda m, x: torch.addmm(h := x.flatten(0, -2), h, m.f.weight).view_as(x),
    "checkpointed": lambda m, x: checkpoint(lambda h: h + m.f(h), x, use_reentrant=False),
}
BRANCHES = {
    "plain": lambda m, x: m.g(m.f(m.norm(x)).relu()),
    "zero": lambda m, x: m.gain * m.f(x),
    "close to the identity": lambda m, x: x @ (torch.eye(WIDTH) + 0.01 * m.f.weight),
    "an activation": lambda m, x: x.tanh(),
    "a gated unit": lambda m, x: F.silu(m.f(x)) * m.g(x),
    "a residual inside": lambda m, x: m.g(x + m.f(x)),
    "two branches": lambda m, x: m.f(x) + m.g(x.flip(-1)),
    "the input's shape and dtype": lambda m, x: m.f(x).type_as(x) + torch.zeros_like(x),
}
UNCLEAR = {
    "highway": lambda m, x: (gate := m.g(x).sigmoid()) * m.f(x) + (1 - gate) * x,
    "interpolated": lambda m, x: torch.lerp(x, m.f(x), 0.5),
    "a gated input": lambda m, x: x * (1 + m.f(x)),
    "a scaled input": lambda m, x: m.norm(2 * x + m.f(x)),
    "a weighted input": lambda m, x: torch.add(m.f(x), x, alpha=0.5),
    "a normalised input": lambda m, x: m.norm(x) + m.f(x),
    "cancelled": lambda m, x: (x + m.f(x)) - x,
    "some features": add_to_some_features,
    "one row": lambda m, x: x[:1] + m.f(x),
    "outside torch": lambda m, x: torch.from_numpy(x.numpy() + m.f(x).numpy()),
}


def assert_computes_the_chain(blocks, x, feature_dim=-1, **arguments):
    stack = AdaptiveDepth(copy.deepcopy(blocks), WIDTH, feature_dim=feature_dim)
    stack.train(blocks[0].training)
    stack.sticks.log_a.data.fill_(30.0)  # At the start, one feature in 100,000 is still dropped.
    expected = x.clone()
    for block in blocks:
        expected = block(expected, **arguments)
        expected = expected[0] if isinstance(expected, tuple) else expected
    for _ in range(2):
        assert_close(stack(x, 2, **arguments), expected.expand(2, *x.shape), rtol=1e-3, atol=5e-3)
    assert stack.adds_residual is True


@pytest.mark.parametrize("name", RESIDUAL)
def test_residual_blocks_compute_what_they_did(name):
    assert_computes_the_chain([Block(RESIDUAL[name]) for _ in range(2)], torch.randn(3, 5, WIDTH))
    assert AdaptiveDepth(lambda: Block(RESIDUAL[name]), WIDTH, 1).adds_residual is True


@pytest.mark.parametrize("name", BRANCHES)
def test_branches_need_no_argument(name):
    assert AdaptiveDepth(lambda: Block(BRANCHES[name]), WIDTH, 1).adds_residual is False
    assert AdaptiveDepth([Block(BRANCHES[name])], WIDTH).adds_residual is False


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_block_needs_the_argument(name):
    with pytest.raises(ValueError, match="cannot tell whether a Block adds a residual"):
        AdaptiveDepth(lambda: Block(UNCLEAR[name]), WIDTH, 1)
    block, x = Block(UNCLEAR[name]), torch.randn(3, WIDTH)
    with torch.no_grad():
        stack = AdaptiveDepth([block], WIDTH, adds_residual=True).eval()
        assert_close(stack(x), block(x), rtol=0, atol=1e-3)


def test_fastsbs_own_layers_as_blocks():
    assert AdaptiveDepth(lambda: LWTALinear(WIDTH, WIDTH), WIDTH, 1).adds_residual is False
    assert AdaptiveDepth(lambda: AdaptiveDepthMLP(WIDTH, 2), WIDTH, 1).adds_residual is True


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_frozen_resnet_blocks_in_any_mode(mode, training, hooked):
    blocks = [Bottleneck().train(training).requires_grad_(False) for _ in range(2)]
    if hooked:
        blocks[0].register_forward_hook(lambda *_: None)
    with mode():
        assert_computes_the_chain(blocks, torch.randn(4, WIDTH, 5, 5), feature_dim=1)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer_layers_are_decided_at_construction(norm_first):
    options = {"dropout": 0.0, "batch_first": True, "norm_first": norm_first}
    x = torch.randn(2, 5, WIDTH)
    for kind, arguments in [
        (nn.TransformerEncoderLayer, {}),
        (nn.TransformerDecoderLayer, {"memory": x}),
    ]:
        layers = [kind(WIDTH, 2, 16, **options).eval()]
        assert AdaptiveDepth(layers, WIDTH).adds_residual is True
        assert_computes_the_chain(layers, x, **arguments)


@pytest.mark.full
@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "llama", "mixtral"])
def test_the_layers_of_hugging_face(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        name, num_hidden_layers=2, intermediate_size=16, vocab_size=10, **sizes
    )
    model, x = transformers.AutoModel.from_config(config).eval(), torch.randn(2, 5, WIDTH)
    layers = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    arguments = {}
    if hasattr(model, "rotary_emb"):
        arguments["position_embeddings"] = model.rotary_emb(x, torch.arange(5)[None])
    assert_computes_the_chain([*layers], x, **arguments)


def test_examining_a_block_changes_nothing():
    blocks, seen, x = [Bottleneck(), Bottleneck()], [], torch.randn(4, WIDTH, 5, 5)
    before, generator = copy.deepcopy(blocks[0].state_dict()), torch.get_rng_state()
    AdaptiveDepth(blocks, WIDTH, feature_dim=1)
    assert_close(blocks[0].state_dict(), before, rtol=0, atol=0)
    assert blocks[0].training
    assert torch.equal(torch.get_rng_state(), generator)

    blocks[0].reduce.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    AdaptiveDepth(blocks, WIDTH, feature_dim=1)(x)
    assert_close(seen, [x])
    assert blocks[0].reduce[1].num_batches_tracked == 1


def test_blocks_that_need_their_arguments_are_examined_in_the_first_call():
    x, angles = torch.randn(3, WIDTH), torch.randn(WIDTH)
    assert_computes_the_chain([Rotary(), Rotary()], x, angles=angles)
    branches = AdaptiveDepth(lambda: Rotary(residual=False), WIDTH, 2)
    assert branches.adds_residual is None
    branches(x, angles=angles).sum().backward()
    assert branches.adds_residual is False
    mixed = AdaptiveDepth([Rotary(), Rotary(residual=False)], WIDTH)
    for _ in range(2):
        with pytest.raises(ValueError, match="all add a residual or none"):
            mixed(x, angles=angles)


def test_lazy_blocks_are_examined_in_the_first_call():
    stack = AdaptiveDepth(lambda: nn.LazyLinear(WIDTH), WIDTH, 2)
    stack(torch.randn(3, WIDTH))
    assert stack.adds_residual is False


@pytest.mark.full
def test_under_torch_compile():
    x, angles = torch.randn(3, WIDTH), torch.randn(WIDTH)
    for block, arguments in (Block(RESIDUAL["plain"]), {}), (Rotary(), {"angles": angles}):
        expected = block(x, **arguments)
        inside = AdaptiveDepth([torch.compile(block, backend="aot_eager")], WIDTH).eval()
        outside = AdaptiveDepth([block], WIDTH).eval()
        outside.compile(backend="aot_eager", fullgraph=not arguments)
        for stack in (inside, outside) * 2:
            assert_close(stack(x, **arguments), expected, rtol=0, atol=1e-3)


def resnet(**options):
    return nn.Sequential(AdaptiveDepth(Bottleneck, WIDTH, 2, feature_dim=1, **options)).eval()


@pytest.mark.parametrize("keeps_metadata", [False, True])
def test_a_state_of_the_second_version_adds_the_residual_twice_as_it_did(keeps_metadata):
    old, new, x = resnet(adds_residual=False), resnet(), torch.randn(2, WIDTH, 3, 3)
    state = old.state_dict()
    state._metadata["0"] = {"version": 2}
    with pytest.warns(UserWarning, match="residual added twice"):
        new.load_state_dict(state if keeps_metadata else dict(state))
    assert torch.equal(new(x), old(x))
    assert torch.equal(pickle.loads(pickle.dumps(new))(x), old(x))


@pytest.mark.parametrize(
    ("written", "read", "convert"),
    [(None, None, dict), (None, True, dict), (None, None, copy.copy), (True, None, copy.copy)],
)
def test_a_new_state_records_the_choice(written, read, convert):
    first, second = resnet(adds_residual=written), resnet(adds_residual=read)
    second.load_state_dict(convert(first.state_dict()))
    x = torch.randn(2, WIDTH, 3, 3)
    assert torch.equal(second(x), first(x))
    with pytest.raises(ValueError, match="were used with adds_residual=True"):
        resnet(adds_residual=False).load_state_dict(convert(first.state_dict()))


def test_the_weights_of_the_blocks_alone_leave_the_choice():
    net = resnet()
    state = {name: value for name, value in net.state_dict().items() if ".blocks." in name}
    net.load_state_dict(state, strict=False)
    assert net[0].adds_residual is True


def test_a_files_choice_is_adopted_only_if_the_file_loads():
    net, explicit = nn.Sequential(AdaptiveDepth([Rotary()], WIDTH)), resnet(adds_residual=False)
    with pytest.raises(OSError, match="damaged"), adopting_residuals(net, {"0": True}):
        raise OSError("the file is damaged")
    assert net[0].adds_residual is None
    for model, expected in (net, True), (explicit, False):
        with adopting_residuals(model, {"0": True}):
            assert model[0].adds_residual is expected
