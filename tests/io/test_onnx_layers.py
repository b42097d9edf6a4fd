import collections
import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fastsb
from fastsb.io import _onnx
from tests.compression.nets import Branching, compressed, make
from tests.helpers import ROOT, python

WITHOUT_FASTSB = """
import sys, numpy, onnxruntime
session, x = onnxruntime.InferenceSession("model.onnx"), numpy.load("x.npy")
parts = [session.run(None, {"input": rows})[0] for rows in (x[:1], x[1:3], x[3:])]
numpy.save("y.npy", numpy.concatenate(parts))
assert not {"torch", "fastsb"} & set(sys.modules)
"""


def test_a_compressed_model_runs_at_other_batch_sizes_without_fastsb(tmp_path):
    model, x = make("conv")
    small, path = compressed(model, x), tmp_path / "model.onnx"
    fastsb.export_onnx(small, path)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert str(ROOT).encode() not in path.read_bytes()
    np.save(tmp_path / "x.npy", x)
    python("-c", WITHOUT_FASTSB, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), small(x).detach(), atol=1e-4)


@pytest.mark.parametrize("kind", ["masked-mlp", "branching"])
def test_uncompressed_models(kind, tmp_path):
    model, x = (Branching().eval(), torch.randn(16, 6)) if kind == "branching" else make(kind)
    fastsb.export_onnx(model.train(), tmp_path / "model.onnx", x[:1])
    assert model.training
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(y, model.eval()(x).detach(), atol=1e-5)


def test_nothing_is_written_unless_the_graph_is_right(tmp_path):
    with pytest.raises(ValueError, match="pass an example"):
        fastsb.export_onnx(nn.Conv2d(1, 1, 1), tmp_path / "model.onnx")
    with pytest.raises(RuntimeError, match="treat each row alone"):
        fastsb.export_onnx(nn.Sequential(nn.Linear(2, 2), nn.Softmax(0)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_telemetry_is_off_before_onnxruntime_loads(monkeypatch):
    """With a stand-in for the import, so that nothing could be sent if this failed."""
    seen = {}
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(
        _onnx._checks,
        "installed",
        lambda package, *_: seen.update({package: os.environ.get("ORT_DISABLE_TELEMETRY")}),
    )
    _onnx.require_onnx()
    assert seen["onnxruntime"] == "1"


class Outputs(collections.OrderedDict):
    """A mapping that is registered as a pytree without keys, as older transformers' outputs are."""


torch.utils._pytree.register_pytree_node(
    Outputs,
    lambda outputs: ([*outputs.values()], [*outputs]),
    lambda values, names: Outputs(zip(names, values, strict=True)),
)


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x):
        return Outputs(logits=self.layer(x), hidden=(x.tanh(),))


def test_outputs_that_are_registered_without_keys_keep_their_names(tmp_path):
    fastsb.export_onnx(Named(), path := tmp_path / "named.onnx", torch.randn(4, 3))
    outputs = _onnx.open_session(path.read_bytes()).get_outputs()
    assert [output.name for output in outputs] == ["logits", "hidden_0"]
