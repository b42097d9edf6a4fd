"""Feeds damaged files to fastsb's parsers: python -m tests.hardening.fuzz CASES [TARGET ...]

A case must load or raise ValueError, within the caps on time and memory. Each other one is printed
with the number that repeats it. Checksums are made right again, so that the damage reaches the
code behind them.
"""

import faulthandler
import gzip
import io
import json
import random
import resource
import signal
import sys
import tarfile
import tempfile
import warnings
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import torch
from scipy.io import savemat
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.cli._deployment import read_pair
from fastsb.datasets import _formats
from fastsb.experiments.runner import _store
from fastsb.io import _floats, _model_file
from fastsb.tabular import read_table
from fastsb.training import GaussianLikelihood, _checkpoint
from tests.compression.nets import compressed, make
from tests.helpers import ROOT
from tests.training.watching import in_blocks_of

SECONDS, BYTES = 5, 3 << 30  # of the processor, and beyond what the imports take
VALUES = [-1, 0, 1, 2, 7, 10**6, 2**31, 10**12, 2**70, 0.5, 1e300, float("nan"), float("inf")]
VALUES += ["", "same", "Linear", "x" * 1000, None, True, [], {}, [10**9, 10**9], [[]], {"a": 1}]
WORDS = [b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 8, b'"', b"\r", b"\n", b",", b";", b"[", b"1 "]
WORDS += [b" ", b"\t", b"9", b"\xef\xbb\xbf", b"1,2 ", b"\n1"]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([16, 256, len(data)])) + 1)
        word, size = rng.choice(WORDS), rng.choice([1, 4, 64])
        match rng.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = word * rng.choice([1, 3, 100_000])
            case 3:
                data[at : at + len(word)] = word
            case 4:
                data[at:at] = data[at : at + size] * rng.choice([1, 1000])
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def altered(tree, rng):
    tree = json.loads(json.dumps(tree))
    for _ in range(rng.choice([1, 1, 3])):
        if found := [*places(tree)]:
            parent, key = rng.choice(found)
            if rng.random() < 0.1:
                del parent[key]
            else:
                parent[key] = json.loads(json.dumps(rng.choice(VALUES)))
    return tree


def altered_tensors(tensors, rng):
    name, tensors = rng.choice(sorted(tensors)), dict(tensors)
    values = tensors[name].clone()
    if rng.random() < 0.3:
        values = values.to(rng.choice([torch.float64, torch.float16, torch.int64, torch.bool]))
    elif values.numel():
        raw = values.view(-1).view(torch.uint8)
        raw[rng.randrange(len(raw))] = rng.choice([0x7F, 0xFF, 0x80, 1])
    return tensors | {name: values}


def model_files(path):
    files = [
        (p.read_bytes(), None) for p in sorted(ROOT.glob("tests/estimators/format-2/*.fastsb"))
    ]
    for model, x in map(make, ["dense", "conv", "mlp", "convnet", "blocks"]):
        files += [(_model_file.serialise(each), x[:64]) for each in (model, compressed(model, x))]

    def case(rng):
        data, x = rng.choice(files)
        (header, tensors), kind = _model_file.MODEL_FILE._parse(data, ""), rng.random()
        if kind < 0.2:
            data = damaged(data, rng)
        elif kind < 0.45:
            data = _model_file.MODEL_FILE.write(header, altered_tensors(tensors, rng))
        else:
            header = {"version": None, "model": None, "packed": None} | altered(header, rng)
            data = _model_file.MODEL_FILE.write(header, tensors)
        path.write_bytes(data)
        model = fastsb.load(path)
        # A convolution with a padding of a million pixels is valid, and rightly takes long to run.
        is_huge = x is not None and any(
            isinstance(layer, torch.nn.Conv2d) and 10**6 in [*layer.padding]
            for layer in model.modules()
        )
        if x is not None and not is_huge:  # It may refuse the rows, but they reach the kernels.
            with torch.no_grad(), suppress(Exception):
                model(x)

    return case


def bit_packing(_):
    weight = torch.randn(8, 30) * (torch.rand(8, 30) < 0.5)
    form = _floats.choose_format(weight, 4, 1)
    parts = [part.numpy().tobytes() for part in _floats.pack(_floats.quantise(weight, form), form)]

    def case(rng):
        index, codes = (damaged(part, rng) if rng.random() < 0.3 else part for part in parts)
        fields = [rng.choice(VALUES[:8]) if rng.random() < 0.1 else field for field in form]
        shape = [8, 30]
        if rng.random() < 0.2:  # no weight is present, so a few bytes describe any size
            shape[0] = fields[3] = rng.choice([8, 10**6, 10**9])
            index, codes = zlib.compress(bytes(4)), b""
        sizes = {"out_features": shape[0], "in_features": shape[1], "bias": False}
        header = {"version": 6, "kind": "network", "model": {"type": "Linear", "args": sizes}}
        tensors = {"weight.index": index, "weight.codes": codes}
        tensors = {name: torch.tensor([*part], dtype=torch.uint8) for name, part in tensors.items()}
        fastsb.io.deserialise(
            _model_file.MODEL_FILE.write(header | {"packed": {"weight": fields}}, tensors)
        )

    return case


def checkpoints(path):
    x, likelihood = torch.randn(8, 2), GaussianLikelihood()

    def fit():
        model = fastsb.models.MLP(2, width=4, max_depth=2)
        options = {"validation": (x, x[:, 0]), "patience": 2, "checkpoint": path}
        fastsb.training.fit(model, likelihood, x, x[:, 0], epochs=2, **options)

    fit()
    data, (header, tensors) = path.read_bytes(), _checkpoint.read(path)

    def case(rng):
        if rng.random() < 0.4:
            path.write_bytes(damaged(data, rng))
        else:
            _checkpoint.write(path, altered(header, rng), tensors)
        with suppress(FloatingPointError):  # `write` gives an altered header a good checksum
            fit()

    return case


def interrupted_checkpoints(path):
    """The run reads a loader in large units, and stops within an epoch of its depth search."""
    x = 100 * torch.randn(64, 2)
    loader = DataLoader(TensorDataset(x, 5 + x[:, 0]), 8, shuffle=True)

    def fit(steps):
        """Take this many steps, from the checkpoint if there is one."""
        model, likelihood = fastsb.models.MLP(2, width=4, max_depth=2), GaussianLikelihood()
        writes = [*[mock.DEFAULT] * steps, KeyboardInterrupt]
        with (
            mock.patch.object(_checkpoint, "write", wraps=_checkpoint.write, side_effect=writes),
            in_blocks_of(1),
            suppress(KeyboardInterrupt, FloatingPointError),
        ):
            options = {"epochs": 8, "checkpoint": path, "checkpoint_seconds": 0, "seed": 0}
            fastsb.training.fit(model, likelihood, loader, **options)

    fit(12)
    header, tensors = _checkpoint.read(path)
    assert all(header[part] for part in ("course", "epoch", "passes", "units"))

    def case(rng):
        part = rng.choice(["course", "epoch", "passes", "units"])
        _checkpoint.write(path, header | altered({part: header[part]}, rng), tensors)
        fit(2)

    return case


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def damaged_member(data, rng):
    def write(file):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
            chosen = rng.choice(old.namelist())
            for name in old.namelist():
                new.writestr(
                    name, damaged(old.read(name), rng) if name == chosen else old.read(name)
                )

    return written(write)


def tables(path):
    frame = pd.DataFrame({"n": np.arange(30) / 4, "text": ['a "b"', "é,\n", None] * 10})
    frame["day"] = pd.date_range("2020-01-01", periods=30)
    texts = [frame.to_csv(sep=sep).encode(code) for sep, code in [(",", "utf-8"), (";", "utf-16")]]
    texts += [frame.to_csv(sep="\t").encode("cp1252"), b"n\n1,5\n2\n3,25\n"]
    book, parquet = written(frame.to_excel), written(frame.to_parquet)

    def case(rng):
        data = rng.choice([*texts, book, book, parquet, parquet])
        inside = data is book and rng.random() < 0.7
        path.write_bytes(damaged_member(data, rng) if inside else damaged(data, rng))
        read_table(path)

    return case


def images(path):
    pixels, batch = bytes(range(256)) * 13, bytes(3073) * 2
    idx = bytes([0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 28, 0, 0, 0, 28]) + pixels[: 2 * 784]
    arrays = {"X": np.ones((32, 32, 3, 1), np.uint8), "y": np.ones((1, 1))}

    def tar(file):
        with tarfile.open(fileobj=file, mode="w") as archive:
            member = tarfile.TarInfo("long" * 30 + "/a.bin")
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))

    def pair(data):
        path.write_bytes(data)
        read_pair(path)

    npz = written(lambda file: np.savez(file, x=np.ones((3, 2)), y=np.ones(3)))
    parsers = [
        (idx, _formats.idx_images),
        (bytes([0, 0, 8, 1, 0, 0, 0, 2, 3, 4]), _formats.idx_labels),
        (batch, _formats.cifar_batch),
        (written(tar), lambda data: _formats.untar(data, ["a.bin"])),
        (written(lambda file: savemat(file, arrays)), _formats.svhn),
        (written(lambda file: savemat(file, arrays, do_compression=True)), _formats.svhn),
        (npz, pair),
    ]

    def case(rng):
        data, parse = rng.choice(parsers)
        if data is npz and rng.random() < 0.5:
            return parse(damaged_member(data, rng))
        parse(
            _formats.decompressed(
                damaged(rng.choice([data, data, gzip.compress(data, mtime=0)]), rng)
            )
        )

    return case


def study_results(_):
    line = (ROOT / "results/cpu/summary.jsonl").read_bytes().partition(b"\n")[0]

    def case(rng):
        whole = rng.random() < 0.5
        _store._parse(
            json.dumps(altered(json.loads(line), rng)) if whole else damaged(line, rng), ""
        )

    return case


TARGETS = {
    f.__name__: f
    for f in (
        model_files,
        bit_packing,
        checkpoints,
        interrupted_checkpoints,
        tables,
        images,
        study_results,
    )
}


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


def is_clear(error):
    """A parser that turns a failed allocation into its own error has still tried to make it."""
    cause = error
    while cause is not None:
        if isinstance(cause, MemoryError) or "allocate" in str(cause):
            return False
        cause = cause.__cause__ or cause.__context__
    return isinstance(error, ValueError)


def main(count, names):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    signal.signal(signal.SIGPROF, too_slow)
    torch.manual_seed(0)
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: TARGETS[name](Path(folder, name)) for name in names or TARGETS}
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + BYTES,) * 2)
        for name, case in cases.items():
            refused = 0
            for number in range(count):
                signal.setitimer(signal.ITIMER_PROF, SECONDS)
                try:
                    case(random.Random(number))
                except (Exception, TooSlow) as error:
                    refused += 1
                    if not is_clear(error):
                        faults += 1
                        print(f"{name} {number}: {error!r:.300}", flush=True)
                signal.setitimer(signal.ITIMER_PROF, 0)
            print(f"{name}: {refused} of {count} refused", flush=True)
    return min(faults, 1)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
