"""Benchmark data. Files come from the folder FASTSB_DATA, else from a checksummed download."""

from fastsb import _pickles
from fastsb.datasets._images import load_cifar10, load_fashion_mnist, load_mnist, load_svhn
from fastsb.datasets._split import Split
from fastsb.datasets._synthetic import periodic, periodic_function, spirals
from fastsb.datasets._uci import UCI_NAMES, count_splits, load_uci

__all__ = [
    "UCI_NAMES",
    "Split",
    "load_cifar10",
    "load_fashion_mnist",
    "load_mnist",
    "load_svhn",
    "load_uci",
    "periodic",
    "periodic_function",
    "spirals",
]

_pickles.use_public_paths(__name__)
