"""Seeded passes over a DataLoader or any other iterable of batches.

The keys of a sampler, the rows that share a batch and the workers are the loader's own affair. So
it is only iterated, and never rebuilt.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from fastsb._warnings import warn
from fastsb.kernels import rationed_torch_threads
from fastsb.nn import Inputs, copy_inputs, count_rows, row_tensors
from fastsb.training._read_ahead import Demand, join_alike
from fastsb.training._row_hashes import Pair
from fastsb.training._seeding import PrivateRandomness
from fastsb.training._sources import PairChecker

_LONG_COUNT = 20_000  # A count of this many batches may never end.


def is_dataset(data: object) -> bool:
    return isinstance(data, Dataset | DataLoader)


def set_epoch(number: int, *parts: object) -> None:
    """Follow the convention of torch's DistributedSampler, for any part that has it."""
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(number)


def _copied(batch: object) -> object:
    if not isinstance(batch, tuple | list):
        return batch
    return [part.copy() if isinstance(part, np.ndarray) else copy_inputs(part) for part in batch]


class Reader:
    """Reads batches as checked pairs on the model's device. A Dataset gets a plain DataLoader.

    Attributes:
        demand: The number of batches to read at once.
    """

    def __init__(
        self, data: Dataset | Iterable[object], check: PairChecker, batch_size: int
    ) -> None:
        self._name, self.check = f"{check.prefix}data", check
        self.demand = Demand()
        if isinstance(data, Iterator) and not is_dataset(data):
            raise TypeError(
                f"{self._name} must be iterable more than once, got a {type(data).__name__}; pass "
                "the DataLoader itself, or make an IterableDataset of the generator's function"
            )
        self.data: Iterable[object] = (
            DataLoader(data, batch_size) if isinstance(data, Dataset) else data
        )
        self.dataset = getattr(self.data, "dataset", None)
        # Otherwise the batches come as the workers finish them, and no seed decides their order.
        self.in_order: bool = getattr(self.data, "in_order", True)
        # Any other loader might write each batch into the memory of the last.
        self._has_new_tensors = type(self.data) is list or (
            type(self.data) is DataLoader and self.data.collate_fn is default_collate
        )
        batch_sampler = getattr(self.data, "batch_sampler", None)
        samplers = (getattr(part, "sampler", None) for part in (self.data, batch_sampler))
        ordering = [self.data, batch_sampler, *samplers]
        ordering += [self.dataset] if isinstance(self.dataset, IterableDataset) else []
        # These parts may decide the order of the rows.
        self._ordering = [*{id(part): part for part in ordering}.values()]

    def pair(self, batch: object) -> Pair:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            size = f" of {len(batch)}" if isinstance(batch, tuple | list | Mapping) else ""
            raise TypeError(
                f"the {self._name} must yield pairs (inputs, target), got a {type(batch).__name__}"
                f"{size}; put several inputs in a tuple or a dict, and the target apart from them"
            )
        # torch's collate function makes lists of tuples.
        x, y = (tuple(v) if isinstance(v, list) and row_tensors(v) else v for v in batch)
        return self.check(x, y)

    def _pairs(self, batches: list[Inputs]) -> Iterator[Pair]:
        """Check the batches together where they can be joined, which takes as long as for one."""
        for joined, parts in join_alike(batches):
            checked = None
            if len(parts) > 1:
                # An error is raised again below, with the row's number within its own batch.
                with suppress(ValueError):
                    checked = self.pair(joined)
            if checked is None:
                yield from map(self.pair, parts)
            else:
                sizes = [x.shape[0] for x, _ in parts]
                yield from zip(*(part.split_with_sizes(sizes) for part in checked), strict=True)

    def _take(self, batches: Iterator[Inputs], count: int) -> list[Inputs]:
        """Return the next `count` batches, or as many as are left."""
        taken = itertools.islice(batches, count)
        return [*(taken if count == 1 or self._has_new_tensors else map(_copied, taken))]

    def _randomness(self, seed: int) -> PrivateRandomness:
        generators = (getattr(part, "generator", None) for part in self._ordering)
        distinct = dict.fromkeys(g for g in generators if isinstance(g, torch.Generator))
        distinct.pop(torch.default_generator, None)
        return PrivateRandomness(seed, distinct)

    @contextmanager
    def _seeding_workers(self, seed: int) -> Iterator[None]:
        """A DataLoader seeds its workers from its `generator`. Its sampler has a reference of its
        own to that, so the order of the rows does not follow the workers' seed."""
        if not isinstance(loader := self.data, DataLoader):
            yield
            return
        original, loader.generator = loader.generator, torch.Generator().manual_seed(seed)
        try:
            yield
        finally:
            loader.generator = original

    def read(self, seed: int = 0, epoch: int = 0, order_seed: int | None = None) -> Iterator[Pair]:
        """Make one pass, whose random numbers follow from `seed` alone.

        With an `order_seed`, the pass starts as that of `read(order_seed)` does, and takes its
        further random numbers from `seed`. A sampler usually draws its whole order at the start,
        so the rows then come in the same order, with another augmentation.
        """
        if not isinstance(self.dataset, IterableDataset):
            set_epoch(epoch, self.dataset)
        set_epoch(epoch if order_seed is None else 0, *self._ordering)
        randomness = self._randomness(seed)
        at_start = randomness if order_seed is None else self._randomness(order_seed)
        with at_start, self._seeding_workers(seed), rationed_torch_threads(True):
            batches = iter(self.data)
            upcoming = self._take(batches, self.demand.batches if order_seed is None else 1)
        if not upcoming:
            raise ValueError(
                f"the {self._name} must yield pairs (inputs, target) in every pass, and yielded "
                "none; check that it has rows, and that its __iter__ starts afresh each time"
            )
        while upcoming:
            yield from self._pairs(upcoming)
            with randomness, rationed_torch_threads(True):
                upcoming = self._take(batches, self.demand.batches)

    def declared_size(self) -> tuple[int, int, int] | None:
        """Return the rows, the batches and the batch size, if they are known without a pass."""
        loader = self.data
        if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
            return None
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return None
        try:
            batches = len(loader)
        except TypeError:
            return None
        if loader.batch_size and isinstance(loader.sampler, Sized):
            return min(len(loader.sampler), batches * loader.batch_size), batches, loader.batch_size
        with self._randomness(0):
            sizes = [len(keys) for keys in loader.batch_sampler]
        return sum(sizes), len(sizes), max(sizes)

    def count(self) -> tuple[int, int]:
        """Return the rows and the batches of a stream, which may take a pass over it."""
        loader = self.data
        # With several workers, each ends with a short batch, so the loader's length can be wrong.
        exact = type(loader) is DataLoader and loader.batch_size and loader.num_workers < 2
        if exact and isinstance(self.dataset, IterableDataset) and isinstance(self.dataset, Sized):
            assert isinstance(loader, DataLoader)
            return len(self.dataset), len(loader)
        rows = batches = 0
        for batches, (x, _) in enumerate(self.read(), 1):
            rows += count_rows(x)
            if batches == _LONG_COUNT:
                warn(f"fit has counted {rows:,} rows so far; pass dataset_size to skip the count")
        return rows, batches
