"""Takes a loader's batches several at a time, so that they are checked and trained on together."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from fastsb.nn import count_rows
from fastsb.training._row_hashes import Pair
from fastsb.training._sources import Batches, EpochReader

Group = tuple[Pair, list[int]]  # A group is some batches joined together, and their sizes.


class Demand:
    """The number of batches that the loop is about to use. No more than these are read at once."""

    batches = 1

    @contextmanager
    def of(self, batches: int) -> Iterator[None]:
        self.batches = batches
        try:
            yield
        finally:
            self.batches = 1


def _layout(batch: object) -> object:
    """Return a value that is equal for batches that can be joined, or None if this one cannot."""
    if type(batch) not in (tuple, list) or [*map(type, pair := cast(Pair, batch))] != [Tensor] * 2:
        return None
    x, y = pair
    x_shape, y_shape = tuple(x.shape), tuple(y.shape)
    if not (x_shape and y_shape and 0 < x_shape[0] == y_shape[0]):
        return None
    return x_shape[1:], x.dtype, x.device, y_shape[1:], y.dtype, y.device


def join_alike(pairs: list[Pair]) -> Iterator[tuple[Pair, list[Pair]]]:
    """Yield each run of batches with one layout as a single pair, beside the batches themselves."""
    for layout, run in itertools.groupby(pairs, _layout if len(pairs) > 1 else lambda _: None):
        batches = [*run]
        if layout is None or len(batches) == 1:
            yield from ((pair, [pair]) for pair in batches)
        else:
            inputs, targets = zip(*batches, strict=True)
            yield (torch.cat(inputs), torch.cat(targets)), batches


def in_groups(pairs: Iterator[Pair], count: int) -> list[Group]:
    """Return the next `count` batches joined as far as they can be, each with their sizes."""
    groups = join_alike([*itertools.islice(pairs, count)])
    return [(pair, [count_rows(x) for x, _ in batches]) for pair, batches in groups]


class GroupReader(EpochReader):
    """Reads an epoch from an iterator whose groups of batches are as large as `demand` asks.

    Args:
        groups: The batches of the epoch.
        demand: The number of batches wanted, which the iterator reads.
        most_at_once: The limit on the demand.
        small_batch_limit: A batch with fewer rows than this comes by itself.
    """

    def __init__(
        self, groups: Iterator[Batches], demand: Demand, most_at_once: int, small_batch_limit: float
    ) -> None:
        self._groups, self._demand, self._most_at_once = groups, demand, most_at_once
        self._small_batch_limit = small_batch_limit
        self._left: Batches | None = None

    def read(self, most: int) -> Batches:
        with self._demand.of(min(most, self._most_at_once)):
            group, self._left = self._left or next(self._groups), None
        x, y, rows, sizes, weights = group
        usual = itertools.takewhile(lambda size: size >= self._small_batch_limit, sizes[:most])
        if (count := max(len([*usual]), 1)) == len(sizes):
            return group
        rows = torch.arange(sum(sizes), device="cpu") if rows is None else rows
        cut = sum(sizes[:count])
        self._left = Batches(x, y, rows[cut:], sizes[count:], weights[count:])
        return Batches(x, y, rows[:cut], sizes[:count], weights[:count])

    def finish(self) -> None:
        next(self._groups, None)
