"""Remembers what a graph has built in, to tell when it is out of date."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from types import CellType
from typing import cast

import torch
from torch import Tensor

from fastsb import _compat


def contents(container: object) -> list[object]:
    """Return the objects in a cell, a dict or another collection."""
    if isinstance(container, CellType):
        return [container.cell_contents]
    if isinstance(container, dict):
        return [*container, *container.values()]
    return [*cast(Collection[object], container)]


def are_identical(first: Iterable[object], second: Collection[object]) -> bool:
    first = [*first]
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _state(tensor: Tensor) -> tuple[int, bool, bool]:
    return tensor.data_ptr(), tensor.requires_grad, _compat.has_gradient_hooks(tensor)


class Snapshot:
    """The general route checks it in every step, so a collection's items take no step in Python."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], object]] = []
        self._results: list[object] = []
        self._collections: list[Collection[object]] = []
        self._sizes: list[int] = []
        self._items: list[object] = []
        self._states: dict[Tensor, tuple[int, bool, bool]] = {}
        self._copies: dict[Tensor, Tensor] = {}

    def watch(self, read: Callable[[], object]) -> None:
        """Record what `read` returns. It must go on returning the same object."""
        self._results.append(read())
        self._readers.append(read)

    def watch_contents(self, collection: Collection[object]) -> None:
        for part in (
            (collection, collection.values()) if isinstance(collection, dict) else [collection]
        ):
            self._collections.append(part)
            self._sizes.append(len(part))
            self._items += part

    def watch_tensor(self, tensor: Tensor) -> None:
        """Record a tensor.

        It must keep its memory, gain no hook, and be neither frozen nor unfrozen.
        """
        self._states.setdefault(tensor, _state(tensor))

    def watch_values(self, tensor: Tensor) -> None:
        """Record a copy of a tensor's values, since a write through `.data` or NumPy changes no
        version counter.
        """
        if tensor not in self._copies:
            self._copies[tensor] = tensor.clone()

    def is_current(self) -> bool:
        return (
            self._sizes == [*map(len, self._collections)]
            and are_identical(itertools.chain(*self._collections), self._items)
            and are_identical((read() for read in self._readers), self._results)
            and [*map(_state, self._states)] == [*self._states.values()]
            and all(itertools.starmap(torch.equal, self._copies.items()))
        )
