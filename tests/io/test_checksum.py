"""A model file's checksum covers everything that decides what is loaded."""

import json

import pytest
import torch
from torch import nn

import fastsb
from fastsb._container import checksum
from fastsb.io import deserialise, serialise_any
from fastsb.io._model_file import MODEL_FILE
from tests.helpers import ROOT

RELEASE = ROOT / "tests/compatibility/a1b54ba"


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.layer(x)


def edited(data, old, new):
    assert old in data
    return data.replace(old, new, 1)


def in_format_4(data):
    header, tensors = MODEL_FILE._parse(data, "")
    model = header["model"] | {"settings": {"the class at layer": "Linear"}}
    return MODEL_FILE.write({"version": 4, "packed": {}, "model": model}, tensors)


@pytest.mark.parametrize("make", [Skip, lambda: nn.Linear(4, 4)])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"F32"', b'"I32"'),
        (b'"shape":[4,4]', b'"shape":[2,8]'),
        (b'bias":{', b'bian":{'),
        (b"network", b"networc"),
        *[(b'version\\":6', b'version\\":%d' % version) for version in range(6)],
    ],
)
def test_an_edited_network_is_damaged(make, old, new):
    with pytest.raises(ValueError, match="damaged"):
        deserialise(edited(serialise_any(make()), old, new), into=make())


def test_the_order_of_the_layers_is_covered():
    data = serialise_any(nn.Sequential(nn.ReLU(), nn.SiLU()))
    first, second = rb"\"0\":{\"type\":\"ReLU\"}", rb"\"1\":{\"type\":\"SiLU\"}"
    with pytest.raises(ValueError, match="damaged"):
        deserialise(edited(data, first + b"," + second, second + b"," + first))


def test_an_edited_estimator_is_refused_in_the_new_format_and_the_old(tmp_path):
    fastsb.save(fastsb.load(old := RELEASE / "regressor.fastsb"), new := tmp_path / "model")
    for path, message in ((new, "damaged"), (old, "is stored as torch.int64")):
        with pytest.raises(ValueError, match=message):
            deserialise(edited(path.read_bytes(), b'"F64"', b'"I64"'))


@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        (Skip, b'"F32"', b'"I32"'),
        (lambda: nn.BatchNorm1d(4), b'"I16"', b'"F16"'),
        (lambda: Skip().bfloat16(), b'"BF16"', b' "F16"'),
    ],
)
def test_an_old_file_with_a_wrong_dtype_is_refused(make, old, new):
    data = in_format_4(serialise_any(saved := make()))
    torch.testing.assert_close(deserialise(data, into=make()).state_dict(), saved.state_dict())
    with pytest.raises(ValueError, match="is stored as"):
        deserialise(edited(data, old, new), into=make())


def test_a_file_loads_into_another_precision():
    saved = Skip().bfloat16()
    for data in (serialise_any(saved), in_format_4(serialise_any(saved))):
        for dtype in (torch.float16, torch.float64):
            loaded = deserialise(data, into=Skip().to(dtype))
            assert torch.equal(loaded.layer.weight, saved.layer.weight.to(dtype))


def test_the_checksum_is_that_of_released_checkpoints():
    from safetensors import safe_open

    with safe_open(min(RELEASE.glob("*.checkpoint")), "pt") as file:
        header = json.loads(file.metadata()["fastsb.checkpoint"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert header.pop("checksum") == checksum(header, tensors)
