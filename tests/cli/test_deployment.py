import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fastsb
from fastsb.cli import main
from tests.compression.nets import rows, trained

COMPRESS = "compress model --validation held-out.npz -o small"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fastsb.save(trained(), "model")
    for name, (x, y) in {"train": rows(1500, 0), "held-out": rows(500, 1)}.items():
        np.savez(name, x=x.double(), y=y)


def test_sparse_filters_are_a_flag(capsys):
    layer = fastsb.nn.LWTAConv2d(1, 2, (1, 3))
    layer.log_std.data.fill_(-2.0)
    layer.weight.data.copy_(torch.tensor([[0.6, 1e-3, 1e-3], [1e-3, 1e-3, -0.6]]).view(2, 1, 1, 3))
    fastsb.save(torch.nn.Sequential(layer, torch.nn.Flatten()), "model")
    x = torch.randn(200, 1, 1, 3)
    np.savez("held-out", x=x, y=fastsb.load("model")(x).argmax(1))
    kept = []
    for flag in ("", "--sparse-filters"):
        assert main(f"{COMPRESS} --budget 0.02 --json {flag}".split()) == 0
        kept.append(json.loads(capsys.readouterr().out)["after"]["weights"])
    assert kept[1] < kept[0]


def test_compress_then_export(capsys):
    assert main(f"{COMPRESS} --train train.npz --epochs 1 --budget 0.02 --seed 0".split()) == 0
    shown = capsys.readouterr().out
    assert re.search(rf"bytes +[\d,]+ +{Path('small').stat().st_size:,} ", shown)
    assert re.search(r"error .*ECE .*r_W .*latency, batch 128 .*bits", shown, re.DOTALL)
    assert (
        main(["export", "small", "-o", "small.onnx", "--validation", "held-out.npz", "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["after"]["bytes"] == Path("small.onnx").stat().st_size
    assert report["after"]["error"] == report["before"]["error"] < 0.1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{COMPRESS} --max-kept 0.002", "the budget cannot be met.* Nothing was written"),
        (f"{COMPRESS} -o model", "must not be one of the inputs"),
        (f"{COMPRESS} -o .", "must name a file"),
        (f"{COMPRESS} --train model", "must be an .npz file"),
        (f"{COMPRESS} --train names.npz", "must hold the arrays x and y, and holds a"),
        (f"{COMPRESS} --train objects.npz", "must be an .npz file of numbers"),
        ("export train.npz -o small", "not a fastsb model file"),
        ("export missing -o small", "No such file"),
        ("export model -o small --shape 7", "must have 20 features"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(capsys, command, message):
    np.savez("names", a=[1])
    np.savez("objects", x=np.array([None]), y=[1])
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert main(command.split()) == 1
    assert re.fullmatch(f"fastsb: .*{message}.*\n", capsys.readouterr().err)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
