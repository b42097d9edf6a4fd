"""A graph with stored draws gives the samples of `fastsb.sample`, and does not grow with them."""

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastsb
from fastsb.io import open_session
from fastsb.models import MLP, LeNet5, LeNet300
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP, LWTALinear

full = pytest.mark.full


def around(*layers):
    return nn.Sequential(nn.Linear(3, 4), *layers, nn.Linear(4, 2))


def blocks(make_block=lambda: nn.Linear(4, 4)):
    return AdaptiveDepth(make_block, 4, 3, start=(0.2, 0.1), start_depth=2)


def repeating():
    """Most of its samples are equal."""
    model = around(AdaptiveDepthMLP(4, 3))
    model[1].sticks.open(2)
    return model


class OneCall(nn.Module):
    def __init__(self, centres=False):
        super().__init__()
        self.input, self.stack, self.centres = nn.Linear(3, 4), blocks(), centres

    def forward(self, x, num_samples=None):
        h = self.stack(self.input(x), num_samples)
        return h - h.mean(0) if self.centres else h


class TwoWays(nn.Module):
    """It calls its stack twice, and one of its outputs depends on no draw."""

    def __init__(self):
        super().__init__()
        self.input, self.stack = nn.Linear(3, 4), AdaptiveDepthMLP(4, 2)

    def forward(self, x):
        h = self.input(x)
        return {"drawn": self.stack(h) * self.stack(-h), "shared": h, "class": h.argmax(1)}


def exported(model, row_shape, samples, path):
    """Check the graph on another number of rows, and return its nodes."""
    example, x = torch.randn(9, *row_shape), torch.randn(5, *row_shape)
    fastsb.nn.run_samples(model, example, 8)  # This gives the stacks running statistics.
    fastsb.export_onnx(model, path, example, num_samples=samples, seed=3)
    onnx.checker.check_model(path, full_check=True)
    session, expected = open_session(path.read_bytes()), fastsb.sample(model, x, samples, seed=3)
    outputs = map(torch.from_numpy, session.run(None, {"input": x.numpy()}))
    got = dict(zip((output.name for output in session.get_outputs()), outputs, strict=True))
    assert_close(got, expected if isinstance(expected, dict) else {"output": expected})
    assert all(output.shape[:2] == [samples, "batch"] for output in session.get_outputs())
    return onnx.load(path).graph.node


@pytest.mark.parametrize(
    ("make", "row_shape"),
    [
        (repeating, (3,)),
        (lambda: around(blocks(), LWTALinear(4, 4, unit_gates=True)), (3,)),
        pytest.param(around, (3,), marks=full),
        pytest.param(OneCall, (3,), marks=full),
        pytest.param(TwoWays, (3,), marks=full),
        pytest.param(lambda: LeNet300(6, 3), (6,), marks=full),
        pytest.param(LeNet5, (1, 28, 28), marks=full),
    ],
)
def test_the_graph_of_one_sample_is_looped_over(make, row_shape, tmp_path):
    nodes = exported(make(), row_shape, 12, tmp_path / "model.onnx")
    assert [node.op_type for node in nodes].count("Loop") == 1


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: MLP(3, 2, width=4, max_depth=2), id="packed samples", marks=full),
        pytest.param(lambda: OneCall(centres=True), id="samples that interact"),
        pytest.param(lambda: around(blocks(lambda: LWTALinear(4, 4))), id="nested", marks=full),
    ],
)
def test_other_models_are_traced_for_all_their_samples(make, tmp_path):
    nodes = exported(make(), (3,), 4, tmp_path / "model.onnx")
    assert "Loop" not in [node.op_type for node in nodes]
