"""MNIST, Fashion-MNIST, CIFAR-10 and SVHN: where their files are, and their checksums."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fastsb.datasets import _formats
from fastsb.datasets._download import download, user_file
from fastsb.datasets._split import Split

Parsed = TypeVar("Parsed")

_URLS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist",
    "fashion-mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "cifar10": "https://www.cs.toronto.edu/~kriz",
    "svhn": "http://ufldl.stanford.edu/housenumbers",
}
_MD5 = {
    "mnist/train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "mnist/train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "mnist/t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "mnist/t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    "fashion-mnist/train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "fashion-mnist/train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "fashion-mnist/t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "fashion-mnist/t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    "cifar10/cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530",
    "svhn/train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
    "svhn/test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
}
_CIFAR_BATCHES = (*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin")
_REMEDY = "replace the file, or remove it to download the original"


def _load(
    parse: Callable[[bytes], Parsed], folder: str, file: str, *, also_in: str | None = None
) -> Parsed:
    """Parse the user's copy, gzipped or not, or else the download. Only a download has a checksum
    to meet: the same contents compress to different bytes.
    """
    name, plain = f"{folder}/{file}", file.removesuffix(".gz")
    names = file, plain, f"{plain}.gz"
    places = [f"{place}/{n}" for place in (folder, also_in or folder) for n in names]
    if path := user_file(*places):
        data = path.read_bytes()
    elif name in _MD5:
        data = download(f"{_URLS[folder]}/{file}", name, f"md5:{_MD5[name]}")
    else:
        raise FileNotFoundError(
            f"FASTSB_DATA must hold {name}, and does not; add it, or remove the folder to download"
        )
    try:
        return parse(_formats.decompressed(data))
    except _formats.FormatError as error:
        raise ValueError(f"{path or name} must be {error}; {_REMEDY}") from error


def _load_idx(folder: str, also_in: str) -> Split:
    arrays = []
    for part in ("train", "t10k"):
        x = _load(_formats.idx_images, folder, f"{part}-images-idx3-ubyte.gz", also_in=also_in)
        y = _load(_formats.idx_labels, folder, f"{part}-labels-idx1-ubyte.gz", also_in=also_in)
        if len(x) != len(y):
            raise ValueError(
                f"{folder} must have a {part} label for each of its {len(x)} images, got {len(y)}; "
                f"{_REMEDY}"
            )
        arrays += [x, y]
    return Split(*arrays)


def load_mnist() -> Split:
    """uint8 images (N, 1, 28, 28) and their int64 digits (LeCun, Cortes and Burges).

    Your own copy is the four idx files in mnist/ or MNIST/raw/, under FASTSB_DATA.

    Examples:
        >>> x_train, y_train, x_test, y_test = fastsb.datasets.load_mnist()
    """
    return _load_idx("mnist", "MNIST/raw")


def load_fashion_mnist() -> Split:
    """uint8 images (N, 1, 28, 28) and their int64 classes (Xiao, Rasul and Vollgraf 2017).

    Your own copy is the four idx files in fashion-mnist/ or FashionMNIST/raw/, under FASTSB_DATA.

    Examples:
        >>> x_train, y_train, x_test, y_test = fastsb.datasets.load_fashion_mnist()
    """
    return _load_idx("fashion-mnist", "FashionMNIST/raw")


def load_cifar10() -> Split:
    """uint8 images (N, 3, 32, 32) and their int64 classes (Krizhevsky, Nair and Hinton 2009).

    Your own copy is cifar-10-batches-bin/ or cifar-10-binary.tar.gz, in FASTSB_DATA or its
    cifar10/. The Python version is a pickle, and is not read.

    Examples:
        >>> x_train, y_train, x_test, y_test = fastsb.datasets.load_cifar10()
    """
    folders = (f"{parent}cifar-10-batches-bin" for parent in ("cifar10/", ""))
    if folder := next(filter(user_file, folders), None):
        batches = [_load(_formats.cifar_batch, folder, name) for name in _CIFAR_BATCHES]
    else:
        batches = _load(
            lambda data: [_formats.cifar_batch(b) for b in _formats.untar(data, _CIFAR_BATCHES)],
            "cifar10",
            "cifar-10-binary.tar.gz",
            also_in=".",
        )
    x, y = (np.concatenate(arrays) for arrays in zip(*batches[:-1], strict=True))
    return Split(x, y, *batches[-1])


def load_svhn() -> Split:
    """uint8 images (N, 3, 32, 32) and their int64 digits (Netzer et al. 2011).

    Your own copy is train_32x32.mat and test_32x32.mat, in FASTSB_DATA or its svhn/. SciPy reads
    them in a process of its own, as a damaged one can crash it.

    Examples:
        >>> x_train, y_train, x_test, y_test = fastsb.datasets.load_svhn()
    """
    train, test = (
        _load(_formats.svhn, "svhn", f"{p}_32x32.mat", also_in=".") for p in ("train", "test")
    )
    return Split(*train, *test)
