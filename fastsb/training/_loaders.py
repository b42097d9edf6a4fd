"""Batches from a Dataset, a DataLoader or any other iterable, which need not fit in memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastsb._warnings import warn
from fastsb.nn import Inputs, count_rows, row_tensors, take_rows
from fastsb.training._data import count_batches
from fastsb.training._model_identity import PROBE_ROWS
from fastsb.training._replicas import Replicas
from fastsb.training._sources import Epoch, IndexedSource, Pair, PairChecker, Source, fingerprint

_HELD_OUT_BYTES, _LEAST_HELD_OUT = 1 << 28, 64
_LONG_COUNT = 20_000  # batches
_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)


def is_dataset(data: Any) -> bool:
    return isinstance(data, Dataset | DataLoader)


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def _seeded(items: Iterable[Any], seed: int) -> Iterator[Any]:
    """While an item is made, torch's generator is in a state that belongs to this pass alone."""
    state, iterator, end = torch.Generator().manual_seed(seed).get_state(), None, object()
    while True:
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            iterator = iter(items) if iterator is None else iterator
            item, state = next(iterator, end), torch.get_rng_state()
        if item is end:
            return
        yield item


def _set_epoch(number: int, *parts: Any) -> None:
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(number)


def _sample(loader: Any, seed: int, epoch: int) -> list[list[Any]]:
    """An epoch's row numbers. A generator of the sampler's own is seeded too, and put back."""
    samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    _set_epoch(epoch, *samplers)
    own = getattr(samplers[1], "generator", None)
    own = own if isinstance(own, torch.Generator) else torch.Generator()
    state = own.get_state()
    own.manual_seed(seed)
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return [list(rows) for rows in loader.batch_sampler]
    finally:
        own.set_state(state)


class Reader:
    """Passes over an iterable of batches, as checked pairs on the model's device."""

    def __init__(self, data: Any, check: PairChecker, batch_size: int) -> None:
        self._name, self.check = f"{check.prefix}data", check
        if isinstance(data, Iterator) and not is_dataset(data):
            raise TypeError(
                f"{self._name} must be iterable more than once, got a {type(data).__name__}; pass "
                "the DataLoader itself, or make an IterableDataset of the generator's function"
            )
        self.data: Any = DataLoader(data, batch_size) if isinstance(data, Dataset) else data

    def pair(self, batch: Any) -> Pair:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            size = f" of {len(batch)}" if isinstance(batch, tuple | list | Mapping) else ""
            raise TypeError(
                f"the {self._name} must yield pairs (inputs, target), got a {type(batch).__name__}"
                f"{size}; put several inputs in a tuple or a dict, and the target apart from them"
            )
        # torch's collate function makes lists of tuples.
        x, y = (tuple(v) if isinstance(v, list) and row_tensors(v) else v for v in batch)
        return self.check(x, y)

    def raw(self, seed: int, epoch: int = 0) -> Iterator[Any]:
        data, empty = self.data, True
        _set_epoch(epoch, data, getattr(data, "dataset", None), getattr(data, "sampler", None))
        for batch in _seeded(data, seed):
            empty = False
            yield batch
        if empty:
            raise ValueError(
                f"the {self._name} must yield pairs (inputs, target) in every pass, and yielded "
                "none; check that it has rows, and that its __iter__ starts afresh each time"
            )

    def __iter__(self) -> Iterator[Pair]:
        return map(self.pair, self.raw(0))


def _repeats(first: Inputs, second: Inputs) -> bool:
    return fingerprint(*row_tensors(first)) == fingerprint(*row_tensors(second))


def steady_parts(first: Pair, second: Pair) -> tuple[Inputs | None, Inputs | None]:
    """Of two readings of a batch: the inputs and the targets, unless they are random."""
    x, y = (a if _repeats(a, b) else None for a, b in zip(first, second, strict=True))
    return x, y


class _Loaded(Source):
    """Data that is known by its size, and by what repeats of one batch."""

    _steady: tuple[Inputs | None, Inputs | None]

    def identity(self) -> list[Tensor]:
        return [torch.tensor([self.rows, self.steps], device="cpu"), *row_tensors(self._steady)]

    def probe(self) -> Inputs | None:
        return None if self._steady[0] is None else take_rows(self._steady[0], slice(PROBE_ROWS))

    def _rows_in_memory(self, most: int) -> int:
        each = sum(t.nbytes for t in row_tensors(self.example)) / count_rows(self.example[0])
        return min(most, max(int(_HELD_OUT_BYTES / max(each, 1)), _LEAST_HELD_OUT))


class DatasetSource(_Loaded, IndexedSource):
    """A Dataset that has a length, in the order that arrays would have."""

    def __init__(self, reader: Reader, batch_size: int, replicas: Replicas) -> None:
        self._reader = reader
        super().__init__(len(reader.data.dataset), batch_size, replicas)
        self._look(torch.arange(self.rows, device="cpu"))

    def _look(self, population: Tensor) -> None:
        self._population = population
        rows = population[:: max(len(population) // 32, 1)][:32]
        self.example, again = (next(self._read([rows], 0)) for _ in range(2))
        self._steady = steady_parts(self.example, again)

    def _read(self, batches: Iterable[Tensor], seed: int) -> Iterator[Pair]:
        given = self._reader.data
        options = {name: getattr(given, name) for name in _LOADER_OPTIONS}
        numbers = [rows.tolist() for rows in batches]
        loader = DataLoader(given.dataset, batch_sampler=numbers, **options)
        return map(self._reader.pair, _seeded(loader, seed))

    def _fetch(self, batches: Iterable[Tensor], epoch: Epoch) -> Iterator[Pair]:
        _set_epoch(epoch.number, self._reader.data.dataset)
        # From a copy, so that the layers draw what they would with arrays.
        seed = _draw_seed(epoch.generator.clone_state())
        return self._read(batches, seed + self._replicas.rank)

    def hold_out(self, share: float, most: int, *, search_steps: int) -> list[Pair]:
        rows = self._choose_held_out(self._population, share, self._rows_in_memory(most))
        return [*self._read(rows.tensor_split(count_batches(len(rows), self.batch_size)), 0)]

    def can_hold_out(self) -> bool:
        return len(self._population) >= 10


class SamplerSource(DatasetSource):
    """A DataLoader of such a Dataset, in the batches that its sampler makes."""

    def __init__(self, reader: Reader, replicas: Replicas) -> None:
        self._reader = reader
        each = replicas.all_gather(own := _sample(reader.data, 0, 0))
        # Samplers that differ between the processes have shared out the rows themselves.
        self._sharded = any(other != own for other in each)
        batches = [rows for part in (each if self._sharded else [own]) for rows in part]
        numbers = torch.tensor([*itertools.chain(*batches)], device="cpu") % len(
            reader.data.dataset
        )
        size = reader.data.batch_size or max(map(len, batches))
        IndexedSource.__init__(self, max(len(numbers), replicas.size), size, replicas)
        self.steps, self.fewest_rows = math.ceil(len(batches) / replicas.size), 1
        self._look(numbers.unique())

    def _order(self, epoch: Epoch) -> list[tuple[Tensor, int]]:
        """Every process takes as many steps, if need be by starting over."""
        batches = _sample(self._reader.data, _draw_seed(epoch.generator), epoch.number)
        replicas = self._replicas
        first, step = (0, 1) if self._sharded else (replicas.rank, replicas.size)
        own = itertools.islice(itertools.cycle(batches), first, step * self.steps, step)
        rows = len(self._reader.data.dataset)
        return [
            (torch.tensor(numbers, device="cpu") % rows, len(numbers) if replicas.size == 1 else 1)
            for numbers in own
        ]

    def hold_out(self, share: float, most: int, *, search_steps: int) -> list[Pair]:
        pairs = super().hold_out(share, most, search_steps=search_steps)
        assert self._stand_ins is not None  # a later epoch may draw rows that the first did not
        rest = torch.arange(len(self._stand_ins), len(self._reader.data.dataset), device="cpu")
        self._stand_ins = torch.cat([self._stand_ins, rest])
        return pairs


class StreamSource(_Loaded):
    """Batches that can only be read in their order. Held-out ones are known by their positions."""

    def __init__(
        self,
        reader: Reader,
        rows: int | None,
        validation: Iterable[Pair] | None,
        replicas: Replicas,
    ) -> None:
        self._reader, self._validation, self._replicas = reader, validation, replicas
        self.example, again = (next(iter(reader)) for _ in range(2))
        self._steady = steady_parts(self.example, again)
        self._keeps_order = _repeats(self.example[1], reader.pair(next(reader.raw(1, 1)))[1])
        # Streams that differ between the processes are taken for shards of the data.
        firsts = replicas.all_gather(fingerprint(*row_tensors(self._steady)))
        self._sharded = len({*firsts}) > 1
        if replicas.size > 1:
            self._steady = None, None
        self.batch_size = replicas.all_gather(count_rows(self.example[0]))[0]
        if rows is None:
            counts = replicas.all_gather(self._count())[: replicas.size if self._sharded else 1]
            rows, batches = map(sum, zip(*counts, strict=True))
        else:
            batches = math.ceil(rows / self.batch_size)
        self.rows, self.steps, self._held_out = rows, math.ceil(batches / replicas.size), range(0)

    def _count(self) -> tuple[int, int]:
        """The rows and the batches. With several workers, a loader's length can be wrong."""
        loader = self._reader.data
        exact = type(loader) is DataLoader and loader.batch_size and loader.num_workers < 2
        if (
            exact
            and isinstance(loader.dataset, IterableDataset)
            and isinstance(loader.dataset, Sized)
        ):
            return len(loader.dataset), len(loader)
        rows = batches = 0
        for batches, (x, _) in enumerate(self._reader, 1):
            rows += count_rows(x)
            if batches == _LONG_COUNT:
                warn(f"fit has counted {rows:,} rows so far; pass dataset_size to skip the count")
        return rows, batches

    def batches(self, epoch: Epoch) -> Iterator[tuple[Inputs, Inputs, int]]:
        return self._batches(_draw_seed(epoch.generator), epoch)

    def _batches(self, seed: int, epoch: Epoch) -> Iterator[tuple[Inputs, Inputs, int]]:
        """A stream that ends before the epoch does starts over."""
        replicas, seen, done = self._replicas, 0, 0
        first, step = (0, 1) if self._sharded else (replicas.rank, replicas.size)
        for again in itertools.count():
            for position, batch in enumerate(self._reader.raw(seed + again, epoch.number)):
                if done < epoch.searching and position in self._held_out:
                    continue
                if seen % step == first:
                    x, y = self._reader.pair(batch)
                    yield x, y, count_rows(x) if replicas.size == 1 else 1
                    if (done := done + 1) == self.steps:
                        return
                seen += 1

    def can_hold_out(self) -> bool:
        several = len([*itertools.islice(self._reader.raw(0), 2)]) > 1
        return all(self._replicas.all_gather(several))

    def hold_out(self, share: float, most: int, *, search_steps: int) -> list[Pair]:
        """Every fifth batch from the start; or the validation rows, if the order changes."""
        most, step = self._rows_in_memory(min(round(share * self.rows), most)), round(1 / share)
        borrows = not self._keeps_order and self._validation is not None
        if not (self._keeps_order or borrows) and search_steps > self.steps:
            warn(
                "the data come in another order in each pass, so the rows that are held out to "
                "choose the depth may be trained on too; pass validation, to choose it on those"
            )
        pairs, rows = [], 0
        own = map(self._reader.pair, itertools.islice(self._reader.raw(0), 0, None, step))
        for pair in self._validation if borrows and self._validation else own:
            pairs.append(take_rows(pair, slice(most - rows)) if borrows else pair)
            if (rows := rows + count_rows(pair[0])) >= most:
                break
        self._held_out = range(0, 0 if borrows else step * len(pairs), step)
        return pairs


def _has_numbered_batches(loader: Any) -> bool:
    if type(loader).__iter__ is not DataLoader.__iter__ or loader.batch_sampler is None:
        return False
    if isinstance(loader.dataset, IterableDataset):
        return False
    try:
        if not len(loader) or not len(loader.dataset):
            return False
    except TypeError:
        return False
    return isinstance(_sample(loader, 0, 0)[0][0], int | np.integer | Tensor)


def open_source(
    data: Any,
    check: PairChecker,
    *,
    batch_size: int,
    rows: int | None,
    validation: Iterable[Pair] | None,
    replicas: Replicas,
) -> Source:
    arrays = hasattr(data, "__array__") or isinstance(data, Mapping | tuple | str)
    arrays = arrays or (isinstance(data, list) and not row_tensors(data[:1]) and bool(data))
    if not is_dataset(data) and (arrays or not isinstance(data, Iterable)):
        raise TypeError(
            f"fit needs y, unless x is a Dataset or a DataLoader of pairs (inputs, target); got a "
            f"{type(data).__name__} alone"
        )
    reader = Reader(data, check, batch_size)
    if not _has_numbered_batches(reader.data):
        return StreamSource(reader, rows, validation, replicas)
    if isinstance(data, DataLoader):
        return SamplerSource(reader, replicas)
    return DatasetSource(reader, batch_size, replicas)
