"""Remembers the Python values that a graph has built in, to tell when it is out of date."""

import operator
from collections.abc import Callable, Collection, Sequence
from types import CellType
from typing import cast

from torch import Tensor

from fastsb import _compat


def contents(container: object) -> list[object]:
    """Return the objects in a cell, a dict or another collection."""
    if isinstance(container, CellType):
        return [container.cell_contents]
    if isinstance(container, dict):
        return [*container, *container.values()]
    return [*cast(Collection[object], container)]


def are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Snapshot:
    def __init__(self) -> None:
        self._objects: list[tuple[Callable[[], list[object]], list[object]]] = []
        self._versions: list[tuple[Tensor, int]] = []

    def watch(self, read: Callable[[], object]) -> None:
        self._objects.append((lambda: [read()], [read()]))

    def watch_contents(self, container: object) -> None:
        self._objects.append((lambda: contents(container), contents(container)))

    def watch_values(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._versions.append((tensor, _compat.version(tensor)))

    def is_current(self) -> bool:
        return all(are_identical(read(), before) for read, before in self._objects) and all(
            _compat.version(tensor) == version for tensor, version in self._versions
        )
