"""Batches from a Dataset, a DataLoader or any other iterable, which need not fit in memory."""

import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastsb._container import fingerprint
from fastsb.nn import Inputs, count_rows, may_reach, row_tensors
from fastsb.training import _held_out
from fastsb.training._batch_norm import small_batch_limit
from fastsb.training._data import count_batches
from fastsb.training._read_ahead import Group, GroupReader, in_groups
from fastsb.training._reader import Reader, is_dataset
from fastsb.training._repeats import Groups, groups_of_copies
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair, RecordedPasses, hash_pair
from fastsb.training._seeding import draw_seed
from fastsb.training._sources import (
    FEWEST_ROWS_TO_SEARCH,
    Batches,
    Epoch,
    EpochReader,
    IndexedSource,
    PairChecker,
    Source,
)
from fastsb.training._survey import Survey, survey
from fastsb.training._validation import Validation

_FEWEST_HELD_OUT = 64  # At least this many rows are held out, however large they are.
# A run of this many epochs can afford to survey a whole pass. A shorter one surveys the first
# batches, a twelfth of those that it will train on.
_EPOCHS_FOR_WHOLE_SURVEY, _SHORT_SURVEY_SHARE = 5, 1 / 12
_SHORT_SURVEY_ROWS = 320, 20_480  # These are the fewest and the most rows of a short survey.
_MOST_SURVEYED_ROWS = 1 << 22
_READ_AHEAD_BYTES = 1 << 20


def _rows_in_memory(example: Pair, wanted: int) -> int:
    row_bytes = max(_held_out.count_bytes(example) / count_rows(example), 1)
    return min(wanted, max(int(_held_out.MEMORY_BYTES / row_bytes), _FEWEST_HELD_OUT))


def _most_at_once(reader: Reader, example: Pair) -> int:
    """Return the number of batches that may be read before the steps on them are taken.

    Code that looks at the model, or changes it, must run between every two steps. And workers
    would stand idle during a long block, where they now prepare the next batches.
    """
    if getattr(reader.data, "num_workers", 0) or may_reach(reader.data, reader.check.model):
        return 1
    return max(_READ_AHEAD_BYTES // max(_held_out.count_bytes(example), 1), 1)


def _weakly(method: Callable[..., Iterator[Pair]]) -> Callable[..., Iterator[Pair]]:
    """Wrap a method with a weak reference.

    A source that referred to itself would keep the user's data and workers alive after `fit`.
    """
    assert inspect.ismethod(method)
    return functools.partial(method.__func__, weakref.proxy(method.__self__))


class DatasetSource(IndexedSource):
    """A Dataset with a length and no loader, which `fit` batches as it would arrays."""

    reader: Reader

    def __init__(
        self,
        dataset: Dataset,
        check: PairChecker,
        batch_size: int,
        replicas: Replicas,
        records: bool,
        groups: ArrayLike | None,
    ) -> None:
        self.reader = Reader(dataset, check, batch_size)
        self._dataset, self.example = dataset, next(self.reader.read())
        assert isinstance(dataset, Sized)
        super().__init__(len(dataset), batch_size, replicas, groups)
        self._most_at_once = _most_at_once(self.reader, self.example)
        self._held_out_batches: list[Tensor] = []
        self.passes = {
            "training": RecordedPasses(_weakly(self._read_epoch), records=records),
            "held-out": RecordedPasses(_weakly(self._read_held_out), records=records),
        }

    def _read(self, batches: Iterable[Tensor], seed: int, epoch: int) -> Iterator[Pair]:
        loader = DataLoader(self._dataset, batch_sampler=[rows.tolist() for rows in batches])
        reader = Reader(loader, self.reader.check, self.batch_size)
        reader.demand = self.reader.demand
        return reader.read(seed, epoch)

    def _read_held_out(self) -> Iterator[Pair]:
        return self._read(self._held_out_batches, 0, 0)

    def _read_epoch(self, seed: int, epoch: int, holding_out: int) -> Iterator[Pair]:
        rows = self._row_numbers(torch.Generator().manual_seed(seed), epoch, holding_out)
        return self._read(rows.split(self._sizes), seed + self._replicas.rank, epoch)

    def read_epoch(self, epoch: Epoch) -> EpochReader:
        # The order is drawn again from the seed, which is all that a checkpoint needs to repeat it.
        # This draw leaves the generator as that of arrays does.
        self._row_numbers(epoch.generator, 0, 0)
        seed = epoch.generator.initial_seed()
        pairs = self.passes["training"].read(seed, epoch.number, epoch.holding_out)
        return GroupReader(self._joined(pairs), self.reader.demand, self._most_at_once, 0)

    def _joined(self, pairs: Iterator[Pair]) -> Iterator[Batches]:
        weights = iter(self._weights)
        while groups := in_groups(pairs, self.reader.demand.batches):
            for (x, y), sizes in groups:
                yield Batches(x, y, None, sizes, [*itertools.islice(weights, len(sizes))])

    def survey(self, epochs: int) -> None:
        self._affords_a_pass = epochs >= _EPOCHS_FOR_WHOLE_SURVEY

    def _in_batches(self, rows: Tensor) -> list[Tensor]:
        return [*rows.tensor_split(count_batches(len(rows), self.batch_size))]

    def _groups_of_copies(self) -> Groups | None:
        """Return the groups of repeated rows.

        A run of a few epochs overfits little, so it does not read the data for them.
        """
        if not self._affords_a_pass:
            return None
        pairs = self._read(self._in_batches(torch.arange(self.rows, device="cpu")), 0, 0)
        return groups_of_copies(np.concatenate([*map(hash_pair, pairs)]), self.example)

    def hold_out(self, share: float, most: int) -> list[Pair]:
        rows = self._choose_held_out(share, _rows_in_memory(self.example, most))
        self._held_out_batches = self._in_batches(rows)
        return [*self.passes["held-out"].read()]

    def training_sample(self, count: int) -> list[Pair]:
        rows = self._training_rows[: _rows_in_memory(self.example, count)]
        return [*self._read(self._in_batches(rows), 0, 0)]


class LoaderSource(Source):
    """A DataLoader or any other iterable, in the batches that it yields."""

    reader: Reader
    _survey: Survey

    def __init__(
        self,
        reader: Reader,
        rows: int | None,
        validation: Validation | None,
        replicas: Replicas,
        records: bool,
    ) -> None:
        self.reader, self._validation, self._replicas = reader, validation, replicas
        self.example = next(reader.read())
        self._most_at_once = _most_at_once(reader, self.example) if replicas.size == 1 else 1
        self._sharded = replicas.size > 1 and self._differs_between_processes()
        self.rows, batches, self.batch_size = self._measure(rows)
        self.steps = math.ceil(batches / replicas.size)
        self.typical_rows = min(self.batch_size, self.rows / max(batches - 1, 1))
        # Processes that have the same loader take turns with its batches.
        self._turn, self._turns = (0, 1) if self._sharded else (replicas.rank, replicas.size)
        passes = RecordedPasses(
            _weakly(self._read_one_epoch), records=records, in_order=reader.in_order
        )
        self.passes, self._read = {"training": passes}, passes.read

    def _differs_between_processes(self) -> bool:
        """Return whether the processes have different data.

        Inputs that differ between two readings are random, and so show nothing.
        """
        x, y, x_again = (
            fingerprint(*row_tensors(part)) for part in (*self.example, next(self.reader.read())[0])
        )
        inputs, targets, steady = zip(*self._replicas.all_gather((x, y, x == x_again)), strict=True)
        return len({*targets}) > 1 or (all(steady) and len({*inputs}) > 1)

    def _measure(self, given_rows: int | None) -> tuple[int, int, int]:
        """Return the rows and the batches of all processes together, and the batch size."""
        size = self.reader.declared_size()
        if size is None and given_rows is not None:
            batch_size = self._replicas.all_gather(count_rows(self.example))[0]
            return given_rows, math.ceil(given_rows / batch_size), batch_size
        sizes = self._replicas.all_gather(size or (*self.reader.count(), count_rows(self.example)))
        rows, batches, batch_sizes = zip(*sizes[: None if self._sharded else 1], strict=True)
        return sum(rows), sum(batches), max(batch_sizes) if size else batch_sizes[0]

    def _read_one_epoch(
        self, seed: int, epoch: int, order_seed: int | None = None
    ) -> Iterator[Pair]:
        pairs = self.reader.read(seed, epoch, order_seed)
        yield from itertools.islice(pairs, self.steps * self._turns)
        next(pairs, None)  # A sampler may count its epochs after its last batch.

    def survey(self, epochs: int) -> None:
        batches = whole_pass = self.steps * self._turns
        if epochs < _EPOCHS_FOR_WHOLE_SURVEY or self.rows > _MOST_SURVEYED_ROWS:
            fewest, most = _SHORT_SURVEY_ROWS
            rows = min(max(_SHORT_SURVEY_SHARE * epochs * self.rows, fewest), most)
            batches = max(math.ceil(rows / self.typical_rows), 8)
        # None stands for a whole pass.
        self._survey_limit = batches if batches < whole_pass else None
        self._survey = survey(self._surveyed_groups(0, 0))
        self.is_mixed = all(self._replicas.all_gather(self._survey.is_mixed))

    def _surveyed_groups(self, seed: int, epoch: int) -> Iterator[Group]:
        """Yield as many batches of a pass as the survey covers, joined where they can be."""
        pairs = itertools.islice(self._read(seed, epoch), self._survey_limit)
        left, demand = self._survey_limit or self.steps * self._turns, self.reader.demand
        while True:
            with demand.of(min(self._most_at_once, max(left, 1))):
                groups = in_groups(pairs, demand.batches)
            if not groups:
                return
            yield from groups
            left -= sum(len(sizes) for _, sizes in groups)

    def surveyed_batches(self) -> Iterator[Pair]:
        return itertools.islice(self._read(0, 0), self._survey_limit)

    def can_hold_out(self) -> bool:
        return (
            min(self._replicas.all_gather(sum(self._survey.batch_sizes))) >= FEWEST_ROWS_TO_SEARCH
        )

    def hold_out(self, share: float, most: int) -> list[Pair]:
        surveyed, dataset = sum(self._survey.batch_sizes), self.reader.dataset
        self._held_out = _held_out.hold_out(
            self._read,
            self._surveyed_groups,
            self._survey,
            share=share,
            count=_rows_in_memory(self.example, min(round(share * surveyed), most)),
            is_whole_pass=self._survey_limit is None,
            in_order=self.reader.in_order,
            dataset_rows=len(dataset) if isinstance(dataset, Sized) else self.rows,
            validation=self._validation.read if self._validation else None,
            example=self.example,
        )
        return self._held_out.pairs

    def training_sample(self, count: int) -> list[Pair]:
        return self._held_out.training_sample(_rows_in_memory(self.example, count))

    def read_epoch(self, epoch: Epoch) -> EpochReader:
        groups = self._epoch_of_all_turns(draw_seed(epoch.generator), epoch)
        turn_groups = itertools.islice(groups, self._turn, None, self._turns)
        limit = small_batch_limit(self.typical_rows)
        return GroupReader(turn_groups, self.reader.demand, self._most_at_once, limit)

    def _epoch_of_all_turns(self, seed: int, epoch: Epoch) -> Iterator[Batches]:
        """Return one epoch's batches for all the processes.

        A pass that ends before the epoch does is followed by another.
        """
        done, holding_out, wanted = 0, epoch.holding_out * self._turns, self.steps * self._turns
        demand, is_alone = self.reader.demand, self._replicas.size == 1
        for repeat in itertools.count():
            if done < holding_out:
                pairs, marker = self._held_out.open_pass(seed + repeat, epoch.number)
            else:
                pairs, marker = self._read(seed + repeat, epoch.number), None
            while groups := in_groups(
                pairs,
                min(demand.batches, holding_out - done) if done < holding_out else demand.batches,
            ):
                for pair, sizes in groups:
                    rows = None
                    if marker and done < holding_out and (is_held_out := marker(pair, sizes)).any():
                        rows, sizes = _held_out.rows_to_train_on(is_held_out, sizes)
                    if sizes:
                        yield Batches(*pair, rows, sizes, sizes if is_alone else [1])
                    if (done := done + len(sizes)) == wanted:
                        next(pairs, None)  # This lets a pass with no batches left come to its end.
                        return


def open_source(
    data: Inputs,
    check: PairChecker,
    *,
    batch_size: int,
    rows: int | None,
    validation: Validation | None,
    replicas: Replicas,
    records: bool,
    groups: ArrayLike | None,
) -> Source:
    """Return the source for these data.

    `records` says whether a checkpoint needs a digest of them.
    """
    arrays = hasattr(data, "__array__") or isinstance(data, Mapping | tuple | str)
    arrays = arrays or (isinstance(data, list) and not row_tensors(data[:1]) and bool(data))
    if not is_dataset(data) and (arrays or not isinstance(data, Iterable)):
        raise TypeError(
            f"fit needs y, unless x is a Dataset or a DataLoader of pairs (inputs, target); got a "
            f"{type(data).__name__} alone"
        )
    has_numbered_rows = isinstance(data, Sized) and not isinstance(data, IterableDataset)
    if isinstance(data, Dataset) and has_numbered_rows:
        return DatasetSource(data, check, batch_size, replicas, records, groups)
    if groups is not None:
        raise TypeError(
            f"groups needs rows with numbers, as arrays and a Dataset with a length have; got a "
            f"{type(data).__name__}. Pass its dataset, with batch_size"
        )
    return LoaderSource(Reader(data, check, batch_size), rows, validation, replicas, records)
