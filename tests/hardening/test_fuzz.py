"""A short run of the fuzzer, and the kinds of fault that longer ones have found."""

import json

import pytest
import torch
from torch import nn

import fastsb
from fastsb.io import _floats, _model_file, set_format
from fastsb.tabular import read_table
from fastsb.training import GaussianLikelihood, _checkpoint, fit
from tests.helpers import python


@pytest.mark.full
def test_every_parser_loads_or_refuses_clearly():
    from tests.hardening.fuzz import TARGETS

    lines = python("-m", "tests.hardening.fuzz", 100).stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == [*TARGETS]
    assert all(10 < int(line.split()[1]) < 100 for line in lines)  # it reaches both outcomes


@pytest.mark.parametrize(
    "text",
    ["a" + " " * 120_000 + "b\nx\n", "a" + " 1" * 60_000 + "\nx\n", "a\nx" + "\r" * 500_000],
    ids=["spaces", "numbers", "returns"],
)
def test_long_runs_are_read_in_linear_time(text, tmp_path):
    """Each took minutes when a pattern could backtrack."""
    (tmp_path / "table").write_text(text, newline="")
    assert len(read_table(tmp_path / "table")) == 1


def test_a_network_too_sparse_to_be_believed_is_stored_whole(monkeypatch):
    layer = nn.Linear(2000, 500, bias=False)
    layer.weight.data.zero_()
    set_format(layer, _floats.FloatFormat(3, 3, 0, 4))
    packed = _model_file.serialise(layer)
    monkeypatch.setattr(_model_file, "_FREE_WEIGHTS", 0)
    with pytest.raises(ValueError, match=r"holds at most [\d,]+ weights, got 1,000,000"):
        fastsb.io.deserialise(packed)
    assert torch.equal(fastsb.io.deserialise(_model_file.serialise(layer)).weight, layer.weight)


@pytest.mark.parametrize(
    "change",
    [
        {"epoch": {"a": 1}},
        {"probe": None},
        {"units": {"y": [[0.0], ["1"]]}},
        {"passes": [{"training": {"batches": 1}}]},
        {"course": {"steps": 3}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_checkpoint_with_a_malformed_entry_is_refused_by_name(change, tmp_path):
    def run():
        x, model = torch.ones(8, 2), nn.Linear(2, 1)
        fit(model, GaussianLikelihood(), x, x[:, 0], epochs=2, checkpoint=tmp_path / "run")

    run()
    header, tensors = _checkpoint.read(tmp_path / "run")
    _checkpoint.write(tmp_path / "run", header | change, tensors)
    with pytest.raises(ValueError, match=f"not a whole fastsb checkpoint.*'{next(iter(change))}'"):
        run()


def test_a_header_nested_too_deeply(tmp_path):
    header = json.dumps({"__metadata__": {"fastsb.model": "[" * 100_000}}).encode()
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="truncated or damaged"):
        fastsb.load(tmp_path / "model")
