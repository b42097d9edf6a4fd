"""Saving, loading into, compressing and exporting models that are no chain of layers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastsb
from fastsb._structure import lower
from fastsb.io import open_session
from fastsb.io._model_file import MODEL_FILE
from fastsb.models import MLP, create
from fastsb.nn import AdaptiveDepthConv1d, AdaptiveDepthMLP, Sticks, find_variational
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit
from tests.pytorch.graphs import Branching, Encoder, tokens


class Chain(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.head, self.first, self.activation = nn.Linear(4, 2), nn.Linear(3, 4), activation
        self.auxiliary = nn.Linear(4, 1)

    def forward(self, x):
        h = self.activation(self.first(x))
        return self.auxiliary(h) if self.training else self.head(h)


class Tied(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.a, self.b, self.rnn = nn.Linear(3, 3), nn.Linear(3, 3), nn.GRU(3, 2)
        self.b.weight = self.a.weight if tied else self.b.weight

    def forward(self, x):
        return self.rnn(self.a(x) + self.b(x))[0]


class Weights(nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        for name, size in sizes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(size)))


def signals():
    stack = AdaptiveDepthConv1d(4, 3, activation="silu", layer_norm=True, max_keep_rate=0.8)
    pool = nn.AdaptiveAvgPool1d(1), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 1), stack, *pool, nn.Linear(4, 2))


def used(model, x):
    """With running statistics, and in eval()."""
    fastsb.nn.run_samples(model.train(), x, 8)
    return model.eval()


def version(path):
    return MODEL_FILE.read(path.read_bytes(), path, lambda header, _: header["version"])


def run_onnx(path, inputs):
    session = open_session(path.read_bytes())
    found = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return {o.name: torch.from_numpy(v) for o, v in zip(session.get_outputs(), found, strict=True)}


@pytest.mark.parametrize(
    "make", [Branching, Chain, Tied, signals, lambda: MLP(3, 2), lambda: create("ensemble", 3, 2)]
)
def test_any_module_loads_into_a_new_one(make, tmp_path):
    x, new = torch.randn(9, 3), make()
    fastsb.save(model := used(make(), x), path := tmp_path / "model")
    assert fastsb.load(path, into=new) is new
    torch.testing.assert_close(new.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(new(x), model(x))


def test_compiled_and_meta_and_lazy_models(tmp_path):
    model, compiled = Tied(tied=False).eval(), Tied(tied=False)
    compiled.a = torch.compile(compiled.a)
    fastsb.save(model, path := tmp_path / "model")
    fastsb.save(fastsb.load(path, into=torch.compile(compiled)), path)
    with torch.device("meta"):
        empty = Tied(tied=False)
    lazy = Tied(tied=False)
    lazy.a = nn.LazyLinear(3)
    for new in (empty, lazy):
        torch.testing.assert_close(fastsb.load(path, into=new).state_dict(), model.state_dict())


def test_every_network_is_written_in_the_newest_format(tmp_path):
    path, x = tmp_path / "model", torch.randn(9, 3)
    fastsb.save(nn.ModuleList([MLP(3), GaussianLikelihood(), CategoricalLikelihood()]), path)
    assert version(path) == 6
    for model in (signals(), MLP(3, activation="gelu"), Chain()):
        fastsb.save(used(model, x), path)
        assert version(path) == 6
        assert torch.equal(fastsb.load(path)(x), model(x))


@pytest.mark.parametrize(
    ("saved", "into", "message"),
    [
        (Branching, lambda: Branching(6), "out_features at stem must be 8, and is 6"),
        (
            Branching,
            lambda: Branching(activation="gelu"),
            'activation at stack must be "leaky_relu"',
        ),
        (Branching, Tied, "must be absent"),
        (Encoder, lambda: Encoder(3), "max_depth at stack must be 2, and is 3"),
        (Chain, lambda: Chain(torch.tanh), "the class at 1 must be ReLU, and is Tanh"),
        (Chain, Branching, "the file holds layers that run one after another"),
        (lambda: Tied(tied=False), Tied, "it ties b.weight to a.weight"),
        (lambda: nn.GRU(2, 3), lambda: nn.GRU(2, 4), "hidden_size at the top must be 3, and is 4"),
        (lambda: Weights(a=2), lambda: Weights(a=3), r"must have shape \(2,\), and has \(3,\)"),
        (lambda: Weights(a=2), lambda: Weights(a=2, b=2), "the file has no b"),
        (lambda: Weights(a=2, b=2), lambda: Weights(a=2), "it has no b"),
    ],
)
def test_a_model_that_does_not_match_is_left_untouched(saved, into, message, tmp_path):
    fastsb.save(saved(), path := tmp_path / "model")
    before = copy.deepcopy((model := into()).state_dict())
    with pytest.raises(ValueError, match=f"into must be built as.*{message}.*it is unchanged"):
        fastsb.load(path, into=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_a_state_alone_needs_into_and_is_checked_for_damage(tmp_path):
    fastsb.save(Branching(), path := tmp_path / "model")
    with pytest.raises(ValueError, match=r"the state of a Branching.*load\(path, into=model\)"):
        fastsb.load(path)
    path.write_bytes(path.read_bytes()[:-3] + b"bad")
    with pytest.raises(ValueError, match="damaged"):
        fastsb.load(path, into=Branching())


def test_a_branching_model_compresses_into_its_own_class(tmp_path):
    x, model = torch.randn(400, 3), Branching(32)
    y = (x[:, 0] * x[:, 1] > 0).long()
    fit(model, CategoricalLikelihood(), x, y, epochs=30, lr=0.01)
    small = fastsb.compress(model, (x, y), train=(x, y), epochs=1, budget=0.01)
    assert (type(small), find_variational(small)) == (Branching, [])
    assert small.report.after.bytes < small.report.before.bytes / 4
    errors = [(net(x).argmax(1) != y).float().mean() for net in (small, model)]
    assert errors[0] == pytest.approx(small.report.after.error)
    assert errors[0] <= errors[1] + 0.0101
    fastsb.save(small, path := tmp_path / "small")
    assert path.stat().st_size == small.report.after.bytes
    assert torch.equal(fastsb.load(path, into=Branching(32))(x), small(x))
    with pytest.raises(ValueError, match="it is unchanged"):
        fastsb.load(path, into=(other := Branching(8)))
    assert isinstance(other.stack, AdaptiveDepthMLP)


def test_an_encoder_compresses_to_fewer_blocks(tmp_path):
    model, (x, y) = Encoder(3), tokens(100)
    model.stack.sticks.open(1)
    fit(model, CategoricalLikelihood(), x, y, epochs=40, num_samples=1, lr=0.02)
    small = fastsb.compress(model, (x, y), train=(x, y), epochs=1)
    assert len(small.stack.blocks) == 1
    assert torch.equal(small(**x)["logits"].argmax(1), model(**x)["logits"].argmax(1))
    fastsb.save(small, path := tmp_path / "small")
    assert torch.equal(fastsb.load(path, into=Encoder(3))(**x)["logits"], small(**x)["logits"])


def test_the_other_blocks_compress(tmp_path):
    x = torch.randn(50, 3)
    model = used(signals(), x)
    lowered = nn.Sequential(*lower(model, None))
    torch.testing.assert_close(lowered(x), model(x))
    small = fastsb.compress(model, (x, model(x).argmax(1)), budget=0.0)
    assert torch.equal(small(x).argmax(1), model(x).argmax(1))


def test_a_branching_model_exports_with_its_draws(tmp_path):
    x, path = torch.randn(20, 3), tmp_path / "model.onnx"
    model = used(Branching(), x)
    fastsb.export_onnx(model, path, x, num_samples=3, seed=5)
    draws = run_onnx(path, {"input": x})["output"]
    torch.testing.assert_close(draws, fastsb.sample(model, x, 3, seed=5))
    assert draws.std(0).mean() > 1e-3
    assert "forward" not in vars(find_variational(model, Sticks)[0])


@pytest.mark.parametrize("make", [Branching, pytest.param(signals, marks=pytest.mark.full)])
def test_it_exports_its_expectation(make, tmp_path):
    x, path = torch.randn(20, 3), tmp_path / "model.onnx"
    fastsb.export_onnx(model := used(make(), x), path, x)
    torch.testing.assert_close(run_onnx(path, {"input": x})["output"], model(x))


@pytest.mark.parametrize("samples", [None, pytest.param(3, marks=pytest.mark.full)])
def test_keys_name_the_graph_and_the_length_is_free(samples, tmp_path):
    model, path, (x, _) = Encoder().eval(), tmp_path / "model.onnx", tokens(5, length=9)
    model.stack.sticks.open(1)
    fastsb.export_onnx(model, path, tokens(2)[0], num_samples=samples)
    expected = fastsb.sample(model, x, samples, seed=0) if samples else model(**x)
    del expected["penalty"]
    torch.testing.assert_close(run_onnx(path, x), expected)


@pytest.mark.full
def test_tuples_in_and_out(tmp_path):
    class Two(nn.Linear):
        def forward(self, a, b):
            return super().forward(a) + b, a.argmax(1)

    model, path, a, b = Two(3, 2), tmp_path / "model.onnx", torch.randn(4, 3), torch.randn(4, 2)
    fastsb.export_onnx(model, path, (np.ones((1, 3)), np.ones((1, 2))))
    expected = dict(zip(("output_0", "output_1"), model(a, b), strict=True))
    torch.testing.assert_close(run_onnx(path, {"input_0": a, "input_1": b}), expected)


def test_the_draws_of_a_baseline_are_refused(tmp_path):
    with pytest.raises(TypeError, match="got a MCDropout, one of the baselines"):
        fastsb.export_onnx(create("mc_dropout", 3), tmp_path / "m", torch.ones(2, 3), num_samples=2)
