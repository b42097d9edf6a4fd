import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import fastsb
from fastsb.io import _model_file
from fastsb.nn import LWTALinear
from fastsb.training import GaussianLikelihood, _checkpoint
from tests.compression.nets import KINDS, compressed, make
from tests.helpers import python

FORMAT_1 = Path(__file__).parent / "format-1.fastsb"


@pytest.fixture(params=KINDS)
def case(request):
    return make(request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fastsb"


def test_a_model_comes_back_the_same(case, path):
    model, x = case
    fastsb.save(model, path)
    generator = torch.get_rng_state()
    loaded = fastsb.load(path)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(loaded(x), model(x))
    assert torch.equal(fastsb.sample(loaded, x, 2, seed=0), fastsb.sample(model, x, 2, seed=0))
    (loaded.train()(x).sum() + fastsb.kl_loss(loaded, 10)).backward()
    assert sum(p.numel() for p in loaded.parameters()) == sum(p.numel() for p in model.parameters())


def test_options_dtypes_and_containers(path):
    layer = LWTALinear(3, 4, gates=False, alpha=2, threshold=0.3, dtype=torch.bfloat16)
    layer.temperature = 0.5
    both = nn.ModuleDict(
        {"model": torch.compile(layer, backend="eager"), "likelihood": GaussianLikelihood(0.2)}
    )
    fastsb.save(both, path)
    loaded = fastsb.load(path)
    layer = loaded["model"]
    assert (layer.gates, layer.alpha, layer.threshold, layer.temperature) == (False, 2, 0.3, 0.5)
    assert layer.weight.dtype is torch.bfloat16
    assert not layer.gate_logits.requires_grad
    assert loaded["likelihood"].log_scale.exp().item() == pytest.approx(0.2)


@pytest.mark.full
def test_a_fresh_process_loads_an_almost_empty_layer_from_the_file_alone(path, tmp_path):
    model, x = make("conv")
    model[3].gate_logits.data[1:] = -20
    model[-1].gate_logits.data[:] = -20
    model[-1].gate_logits.data[1, 7] = 20
    small = compressed(model, x)
    assert small.report.layers[-1].weights <= 1
    fastsb.save(small, path)
    script = (
        "import fastsb, torch; print(fastsb.load('model.fastsb')(torch.ones(1, 2, 8, 8)).tolist())"
    )
    shown = python("-c", script, cwd=tmp_path).stdout
    assert json.loads(shown) == small(torch.ones(1, 2, 8, 8)).tolist()


def test_a_loaded_model_saves_as_small_unless_it_was_trained_further(path):
    model, x = make("dense")
    fastsb.save(compressed(model, x), path)
    packed, loaded = path.read_bytes(), fastsb.load(path)
    fastsb.save(loaded, path)
    assert path.read_bytes() == packed
    for param in loaded.parameters():
        param.data += 1e-3 * torch.rand_like(param)
    fastsb.save(loaded, path)
    assert torch.equal(fastsb.load(path)(x), loaded(x))


def test_format_1_still_loads():
    """The file holds each kind of model, compressed and not, and its output for ones."""
    for kind, (model, small, answers) in fastsb.load(FORMAT_1).items():
        x = torch.ones(1, *small.row_shape)
        torch.testing.assert_close(torch.cat([model(x), small(x)]), answers.weight, msg=kind)


def test_every_truncation_and_every_damaged_byte_is_noticed():
    model, x = make("dense")
    data = _model_file.serialise(compressed(model, x))
    for end in range(0, len(data), 41):
        with pytest.raises(ValueError, match=r"truncated|not a fastsb model"):
            fastsb.io.deserialise(data[:end])
    for at in range(0, len(data), 13):
        damaged = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        with pytest.raises(ValueError, match="the data"):
            fastsb.io.deserialise(damaged)


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastsb.model"])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    change(header)
    path.write_bytes(_model_file.MODEL_FILE.write(header, tensors))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_text("a,b\n1,2\n"), "not a fastsb model file"),
        (lambda p: torch.save(nn.Linear(1, 1), p), "looks like a pickle"),
        (lambda p: save_file({"w": torch.ones(1)}, p), "another program's"),
        (lambda p: _checkpoint.write(p, {}, {}), "a training checkpoint"),
        (lambda p: rewrite(p, lambda h: h.update(version=7)), "format 7, .* upgrade fastsb"),
        (lambda p: rewrite(p, lambda h: h["model"].update(type="Popen")), "does not know"),
        (
            lambda p: rewrite(p, lambda h: h["model"]["args"].update(in_features=10**12)),
            r"weight must be \(2, 1000000000000\), and is \(2, 3\)",
        ),
    ],
)
def test_foreign_and_newer_files(path, spoil, message):
    fastsb.save(nn.Linear(3, 2), path)
    spoil(path)
    with pytest.raises(ValueError, match=message):
        fastsb.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    path.write_text("old")
    with pytest.raises(ValueError, match="meta device"):
        fastsb.save(nn.Linear(2, 2, device="meta"), path)

    def full(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        fastsb.save(nn.Linear(2, 2), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
