"""Keeps tensors in a temporary folder, so that memory does not grow with the calibration rows."""

import tempfile
from collections.abc import Hashable
from pathlib import Path

import torch

from fastsb.nn import Inputs


class Store:
    """Maps keys to trees of tensors. Call `close` to delete the folder."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fastsb-")
        self._numbers: dict[Hashable, int] = {}

    def _path(self, key: Hashable) -> Path:
        return Path(self._folder.name) / str(self._numbers.setdefault(key, len(self._numbers)))

    def __setitem__(self, key: Hashable, tensors: Inputs) -> None:
        torch.save(tensors, self._path(key))

    def __getitem__(self, key: Hashable) -> Inputs:
        return torch.load(self._path(key), weights_only=True)

    def close(self) -> None:
        self._folder.cleanup()
