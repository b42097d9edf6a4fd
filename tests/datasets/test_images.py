import gzip
import hashlib
import io
import tarfile

import numpy as np
import pytest
from scipy.io import savemat

from fastsb.datasets import (
    _formats,
    _images,
    load_cifar10,
    load_fashion_mnist,
    load_mnist,
    load_svhn,
)
from tests.helpers import needs_data

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (12, 1, 28, 28), np.uint8)
COLOUR = RNG.integers(0, 256, (12, 3, 32, 32), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 10
TRAIN, TEST = slice(10), slice(10, None)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def idx_files(folder, pack=gzip.compress, suffix=".gz"):
    return {
        f"{folder}/{part}-{kind}-ubyte{suffix}": pack(idx(array[rows]))
        for part, rows in (("train", TRAIN), ("t10k", TEST))
        for kind, array in (("images-idx3", GREY[:, 0]), ("labels-idx1", LABELS))
    }


def cifar_files(folder="cifar-10-batches-bin"):
    records = np.column_stack([LABELS, COLOUR.reshape(12, -1)]).reshape(6, -1)
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    return {f"{folder}/{n}.bin": r.tobytes() for n, r in zip(names, records, strict=True)}


def cifar_archive(members=None):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, data in (members or cifar_files()).items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return {"cifar10/cifar-10-binary.tar.gz": file.getvalue()}


def mat(compressed=True, **arrays):
    file = io.BytesIO()
    savemat(file, arrays, do_compression=compressed)
    return file.getvalue()


def svhn_files():
    x, y = COLOUR.transpose(2, 3, 1, 0), np.where(LABELS == 0, 10, LABELS)[:, None]
    parts = ("train", TRAIN), ("test", TEST)
    return {f"svhn/{part}_32x32.mat": mat(X=x[..., rows], y=y[rows]) for part, rows in parts}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def assert_loads(load):
    images = COLOUR if load in (load_cifar10, load_svhn) else GREY
    expected = [a[rows] for rows in (TRAIN, TEST) for a in (images, LABELS.astype(np.int64))]
    for got, wanted in zip(load(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert got.flags.writeable


@pytest.fixture
def offline(server, monkeypatch):
    """Every download goes to the local server."""
    for name in _images._URLS:
        monkeypatch.setitem(_images._URLS, name, f"{server[1]}/{name}")
    return server[0]


@pytest.fixture
def own(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSB_DATA", str(tmp_path / "own"))
    return tmp_path / "own"


OFFICIAL = {
    "mnist": (load_mnist, idx_files("mnist")),
    "fashion": (load_fashion_mnist, idx_files("fashion-mnist")),
    "cifar": (load_cifar10, cifar_archive()),
    "svhn": (load_svhn, svhn_files()),
}
COPIES = {
    **OFFICIAL,
    "recompressed": (load_mnist, idx_files("mnist", lambda data: gzip.compress(data, 1))),
    "unpacked": (load_mnist, idx_files("mnist", bytes, "")),
    "unpacked, not renamed": (load_mnist, idx_files("mnist", bytes)),
    "torchvision's folder": (load_fashion_mnist, idx_files("FashionMNIST/raw")),
    "cifar batches": (load_cifar10, cifar_files()),
    "cifar batches in cifar10": (load_cifar10, cifar_files("cifar10/cifar-10-batches-bin")),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_users_copy(own, name):
    load, files = COPIES[name]
    write(own, files)
    assert_loads(load)


@pytest.mark.parametrize("name", OFFICIAL)
def test_a_download_is_checked_and_cached(offline, tmp_path, monkeypatch, name):
    load, files = OFFICIAL[name]
    assert set(files) <= set(_images._MD5)
    write(offline, files)
    with pytest.raises(OSError, match="checksum"):
        load()
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
    for file, data in files.items():
        monkeypatch.setitem(_images._MD5, file, hashlib.md5(data).hexdigest())
    assert_loads(load)
    write(offline, dict.fromkeys(files, b""))
    assert_loads(load)


IMAGES, DIGITS = "mnist/train-images-idx3-ubyte.gz", "mnist/train-labels-idx1-ubyte.gz"
BATCH, HOUSES = "cifar-10-batches-bin/test_batch.bin", "svhn/test_32x32.mat"
UNTYPED = mat(False, X=COLOUR).replace(b"X\0\0\0\2\0", b"X\0\0\0\xff\x7f", 1)
DAMAGE = [
    ("mnist", {IMAGES: gzip.compress(idx(GREY[:, 0]))[:-99]}, "a whole gzip file"),
    ("mnist", {IMAGES: idx(GREY[:, 0])[:-1]}, "bytes long"),
    ("mnist", {IMAGES: b"<html>"}, "an idx file that starts with"),
    ("mnist", {IMAGES: b""}, "an idx file that starts with"),
    ("mnist", {IMAGES: idx(COLOUR[:, 0])}, r"got \(32, 32\)"),
    ("mnist", {IMAGES: gzip.compress(bytes(1 << 21))}, "when unpacked"),
    ("mnist", {DIGITS: idx(LABELS[:9])}, "for each of its 10 images, got 9"),
    ("mnist", {DIGITS: idx(LABELS[:10] + 1)}, "labelled from 0 to 9, got 10"),
    ("cifar batches", {BATCH: bytes(3072)}, "whole records"),
    ("cifar", cifar_archive({BATCH: b""}), "holds 'data_batch_1.bin'"),
    ("cifar", {"cifar10/cifar-10-binary.tar.gz": b"no archive"}, "a whole tar archive"),
    ("svhn", {HOUSES: svhn_files()[HOUSES][:-50]}, "a MATLAB file"),
    ("svhn", {HOUSES: UNTYPED}, "must be a MATLAB"),
    ("svhn", {HOUSES: mat(X=COLOUR)}, "the arrays X and y"),
    ("svhn", {HOUSES: mat(X=COLOUR, y=LABELS)}, r"\(32, 32, 3, N\)"),
]


@pytest.mark.parametrize(("name", "damaged", "message"), DAMAGE, ids=[d[2] for d in DAMAGE])
def test_a_damaged_copy_is_named(own, monkeypatch, name, damaged, message):
    load, files = COPIES[name]
    monkeypatch.setattr(_formats, "MOST_BYTES", 1 << 20)
    write(own, {**files, **damaged})
    with pytest.raises(ValueError, match=f"{message}.*replace the file"):
        load()


def test_a_missing_batch(own):
    write(own, cifar_files())
    (own / BATCH).unlink()
    with pytest.raises(FileNotFoundError, match="test_batch"):
        load_cifar10()


@needs_data
def test_the_real_mnist():
    data = load_mnist()
    assert (data.x_train.shape, data.x_test.shape) == ((60_000, 1, 28, 28), (10_000, 1, 28, 28))
    assert data.y_train[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.x_train.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
