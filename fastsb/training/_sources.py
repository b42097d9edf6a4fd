"""Where `fit` gets its batches. This has the common parts and arrays; `_loaders` has the rest."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastsb import _checks
from fastsb._container import fingerprint
from fastsb.nn import (
    Inputs,
    OutputRows,
    count_rows,
    row_lists,
    row_tensors,
    sample_outputs,
    shared_tensors,
    take_rows,
)
from fastsb.training._data import as_inputs, as_tensor, count_batches
from fastsb.training._likelihood import Likelihood
from fastsb.training._model_identity import PROBE_ROWS
from fastsb.training._positions import IGNORED
from fastsb.training._repeats import Groups, as_groups, assign_folds, groups_of_copies, split_rows
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair, RecordedPasses, hash_items, hash_pair
from fastsb.training._seeding import restoring_generators
from fastsb.training._units import Units

if TYPE_CHECKING:
    from fastsb.training._reader import Reader

DEFAULT_BATCH_SIZE, FEWEST_ROWS_TO_SEARCH = 128, 10
_SAMPLE_BATCHES, _MOST_TURNS = 31, 4
_CPU = torch.device("cpu")


@contextmanager
def _explaining_dependent_rows(x: Inputs) -> Iterator[None]:
    """Name the remedy if a model fails on a few rows of inputs that look like a graph's."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        rows = count_rows(x)
        is_square = any(part.shape == (rows, rows) for part in row_tensors(x)[1:])
        if isinstance(x, OutputRows) or not (is_square or shared_tensors(x)):
            raise
        raise ValueError(
            f"the model must run on any rows of x, and failed on two ({error}). If the rows depend "
            "on each other, as the nodes of a graph do, pass fastsb.Shared(x)"
        ) from error


def _labelled_rows(name: str, x: OutputRows, y: Inputs) -> Pair:
    """Leave out the rows whose class is ignored. The likelihood checks any other targets."""
    classes = None if isinstance(y, tuple | Mapping) else as_tensor(name, y)
    if classes is None or classes.is_floating_point() or classes.shape != x.numbers.shape:
        return x, y
    rows = (classes != IGNORED).nonzero()[:, 0]
    if not len(rows):
        raise ValueError(f"{name} must hold some class other than {IGNORED}, got none")
    return take_rows(x, rows), classes[rows]


class PairChecker:
    """Checks inputs and targets, and moves them to the model. A trial prediction on the first that
    it sees finds any mismatch before training starts. With `units` it also standardises them."""

    def __init__(
        self, model: nn.Module, likelihood: Likelihood, prefix: str = "", units: Units | None = None
    ) -> None:
        self.model, self._likelihood, self.prefix, self._units = model, likelihood, prefix, units
        self.draws: Inputs = None

    def __call__(self, x: Inputs, y: Inputs, *, may_share: bool = False) -> Pair:
        model, prefix = self.model, self.prefix
        x = as_inputs(f"{prefix}x", x, model, may_share=may_share)
        rows, first = count_rows(x), row_tensors(x)[0]
        if rows == 0:
            raise ValueError(
                f"{prefix}x must have at least one row, got shape {tuple(first.shape)}"
            )
        if isinstance(x, OutputRows):
            x, y = _labelled_rows(f"{prefix}y", x, y)
            rows = count_rows(x)
        if self.draws is None:
            with restoring_generators(model, first.device):
                few, select = take_rows(x, slice(2)), self._likelihood._select
                with _explaining_dependent_rows(x):
                    self.draws = sample_outputs(model, few, 1, seed=0, select=select)
            self._likelihood._adapt(self.draws, y)
            self._likelihood._check_model(model, x, self.draws)
        y = self._likelihood._targets(f"{prefix}y", y, self.draws)
        if count_rows(y) != rows:
            raise ValueError(
                f"{prefix}y must have a row for each of the {rows} in x, got {count_rows(y)}"
            )
        return (x, y) if self._units is None else self._units.standard_pair(x, y)


class Epoch(NamedTuple):
    """The values that decide the batches of one epoch.

    Attributes:
        generator: A generator that has just been seeded, with the same seed in every process.
        holding_out: The number of steps at the start that must not see the held-out rows.
    """

    number: int
    generator: torch.Generator
    holding_out: int


class Batches(NamedTuple):
    """Consecutive batches of one process, in the form that a `Block` holds them.

    Attributes:
        weights: Each batch has this weight in its epoch's loss.
    """

    x: Inputs
    y: Inputs
    rows: Tensor | None
    sizes: Sequence[int]
    weights: Sequence[int]


class EpochReader(ABC):
    @abstractmethod
    def read(self, most: int) -> Batches:
        """Return the epoch's next batches, from one to `most` of them."""

    def finish(self) -> None:  # noqa: B027
        """End the epoch, once all the batches are used.

        A loader's code may go on after its last batch.
        """


class Source(ABC):
    """The training data.

    Attributes:
        rows: The rows of an epoch, in all the processes together.
        steps: The steps of an epoch.
        typical_rows: The usual size of one process's batches, apart from a short last one.
        is_mixed: Whether each batch is like a random sample of the rows. `survey` finds that out.
        spans_epochs: Whether a block of steps may reach into further epochs.
        example: Some checked rows.
        reader: The reader of the batches, or None for data in memory.
        passes: A checkpoint knows data that are not in memory by the digests of these.
    """

    rows: int
    steps: int
    batch_size: int
    typical_rows: float
    is_mixed = True
    spans_epochs = False
    example: Pair
    reader: "Reader | None" = None
    _draws: Inputs
    passes: Mapping[str, RecordedPasses] = {}

    @property
    def outputs_per_row(self) -> int:
        """Return the number of values that the likelihood scores in each of the first rows."""
        draws = self.reader.check.draws if self.reader else self._draws
        return sum(math.prod(part.shape[2:]) for part in row_tensors(draws))

    @abstractmethod
    def read_epoch(self, epoch: Epoch) -> EpochReader:
        """Start on this process's batches. This call takes all they need from the generator."""

    @abstractmethod
    def survey(self, epochs: int) -> None:
        """Read as much of the data as `is_mixed` and `hold_out` need, and the run can afford."""

    @abstractmethod
    def surveyed_batches(self) -> Iterator[Pair]:
        """Return batches that stand for the data, and do not depend on the run's seed."""

    @abstractmethod
    def hold_out(self, share: float, most: int) -> list[Pair]:
        """Choose the rows that training will not see for a while, whatever the seed."""

    @abstractmethod
    def training_sample(self, count: int) -> list[Pair]:
        """Return about `count` of the rows that are not held out, and the same ones each time."""

    def row_maps(self, members: int, seed: int) -> list[Tensor]:
        """Return a map of the row numbers for each member of an ensemble, if the rows have any.

        It gives the member batches of its own, and keeps the held-out rows among themselves.
        """
        return []

    def can_hold_out(self) -> bool:
        return self.rows >= FEWEST_ROWS_TO_SEARCH

    def identity(self) -> list[Tensor]:
        """Return what all processes share, and a checkpoint compares before anything is read."""
        return [torch.tensor([self.rows, self.steps], device="cpu")]

    def probe(self) -> Inputs:
        """Return a few inputs, on whose outputs a checkpoint compares two models."""
        return take_rows(self.example[0], slice(PROBE_ROWS))


class IndexedSource(Source):
    """Numbered rows. Others take the places of the held-out ones, so batches keep their shape."""

    def __init__(
        self, rows: int, batch_size: int, replicas: Replicas, groups: ArrayLike | None
    ) -> None:
        self.rows, self.batch_size, self._replicas = rows, batch_size, replicas
        rows_per_process = _checks.integer(
            "the number of rows for each process", rows // replicas.size
        )
        self.steps = count_batches(rows_per_process, batch_size)
        self.typical_rows = rows_per_process / self.steps
        self._groups = None if groups is None else as_groups(groups, rows)
        self._held_out_rows = torch.empty(0, dtype=torch.int64, device=_CPU)
        self._training_rows = torch.arange(rows, device=_CPU)
        self._substitutes: list[Tensor] = []  # The epochs take turns with these maps of the rows.
        self._device = _CPU  # The row numbers are kept there.
        # These are the sizes of the batches in all processes together, and then in this one.
        size, longer = divmod(rows, self.steps)
        self._weights = [size + 1] * longer + [size] * (self.steps - longer)
        self._sizes = [len(range(replicas.rank, total, replicas.size)) for total in self._weights]
        self._starts = [0, *itertools.accumulate(self._sizes)]

    def _row_numbers(self, generator: torch.Generator, epoch: int, holding_out: int) -> Tensor:
        """Return this process's rows of an epoch, one batch after another.

        The processes share the order, and take turns within each batch.
        """
        rows = torch.randperm(self.rows, generator=generator, device=_CPU)
        rank, size = self._replicas.rank, self._replicas.size
        if self._device != _CPU:
            rows = rows.to(self._device)
        if size > 1:
            rows = torch.cat([batch[rank::size] for batch in rows.split(self._weights)])
        if not holding_out or not self._substitutes:
            return rows
        replaced = self._substitutes[epoch % len(self._substitutes)].index_select(0, rows)
        if holding_out < self.steps:
            replaced[self._starts[holding_out] :] = rows[self._starts[holding_out] :]
        return replaced

    def _identity_of_groups(self) -> list[Tensor]:
        return [] if self._groups is None else [torch.from_numpy(self._groups)]

    def identity(self) -> list[Tensor]:
        return super().identity() + self._identity_of_groups()

    def survey(self, epochs: int) -> None:
        """Do nothing, since these rows are shuffled here."""

    def surveyed_batches(self) -> Iterator[Pair]:
        reader = self.read_epoch(Epoch(0, torch.Generator().manual_seed(0), 0))
        for _ in range(min(self.steps, _SAMPLE_BATCHES)):
            x, y, rows, *_ = reader.read(1)
            yield (x, y) if rows is None else (take_rows(x, rows), take_rows(y, rows))

    @abstractmethod
    def _groups_of_copies(self) -> Groups | None:
        """Return the groups of the rows that repeat, if there are any."""

    def _choose_held_out(self, share: float, most: int) -> Tensor:
        """Return the rows to score. With a share of 1 they go on being trained on."""
        count = min(round(share * self.rows), most)
        if share == 1:
            return split_rows(self.rows, count, None)[0].to(self._device)
        are_copies = self._groups is None
        groups = self._groups_of_copies() if are_copies else self._groups
        held_out, scored, others = split_rows(self.rows, count, groups, are_copies=are_copies)
        self._held_out_rows, self._training_rows = held_out, others
        # Each turn has other substitutes, so that no row counts double for long.
        turns = min(max(len(others) // len(held_out), 1), _MOST_TURNS)
        positions = torch.arange(turns * len(held_out), device=_CPU) % len(others)
        every_row = torch.arange(self.rows, device=_CPU)
        self._substitutes = [
            every_row.index_copy(0, held_out, substitutes).to(self._device)
            for substitutes in others[positions].chunk(turns)
        ]
        return scored.to(self._device)


class _RowReader(EpochReader):
    """Gives the numbers of the rows, and leaves the gathering to the step."""

    def __init__(self, source: "ArraySource", rows: Tensor) -> None:
        self._source, self._rows, self._steps_read = source, rows, 0

    def read(self, most: int) -> Batches:
        source, rows, start = self._source, self._rows, self._steps_read
        self._steps_read = stop = start + most
        if most < source.steps:
            rows = rows[source._starts[start] : source._starts[stop]]
        x, y = source.example
        return Batches(x, y, rows, source._sizes[start:stop], source._weights[start:stop])


class ArraySource(IndexedSource):
    spans_epochs = True

    def __init__(
        self,
        x: Inputs,
        y: Inputs,
        check: PairChecker,
        batch_size: int,
        replicas: Replicas,
        groups: ArrayLike | None = None,
    ) -> None:
        self.example = self._x, self._y = check(x, y, may_share=True)
        if isinstance(self._x, OutputRows):
            # A step runs the model on everything, so a smaller batch would save no time.
            batch_size = count_rows(self._x) if batch_size == DEFAULT_BATCH_SIZE else batch_size
            groups = None if groups is None else as_groups(groups, len(y))[self._x.numbers.cpu()]
        super().__init__(count_rows(self._x), batch_size, replicas, groups)
        self._device, self._draws = row_tensors(self._x)[0].device, check.draws

    def read_epoch(self, epoch: Epoch) -> EpochReader:
        return _RowReader(self, self._row_numbers(epoch.generator, epoch.number, epoch.holding_out))

    def _groups_of_copies(self) -> Groups | None:
        return groups_of_copies(hash_pair(self.example), self.example)

    def hold_out(self, share: float, most: int) -> list[Pair]:
        rows = self._choose_held_out(share, most)
        return [(take_rows(self._x, rows), take_rows(self._y, rows))]

    def training_sample(self, count: int) -> list[Pair]:
        rows = self._training_rows[:count].to(self._device)
        return [(take_rows(self._x, rows), take_rows(self._y, rows))]

    def folds(self, count: int) -> Iterator[tuple[Pair, Tensor]]:
        """Yield each fold's rows, and a map of the row numbers that puts others in their place."""
        groups = self._groups_of_copies() if self._groups is None else self._groups
        folds, every_row = assign_folds(self.rows, count, groups), self._training_rows
        for fold in folds.unique():
            held_out, others = every_row[folds == fold], every_row[folds != fold]
            positions = torch.linspace(0, len(others) - 1, len(held_out), device=_CPU).long()
            row_map = every_row.index_copy(0, held_out, others[positions]).to(self._device)
            rows = held_out.to(self._device)
            yield (take_rows(self._x, rows), take_rows(self._y, rows)), row_map

    def row_maps(self, members: int, seed: int) -> list[Tensor]:
        generator, maps = torch.Generator().manual_seed(seed), []
        for _ in range(members):
            row_map = torch.empty(self.rows, dtype=torch.int64, device=_CPU)
            for rows in (self._training_rows, self._held_out_rows):
                row_map[rows] = rows[torch.randperm(len(rows), generator=generator, device=_CPU)]
            maps.append(row_map.to(self._device))
        return maps

    def identity(self) -> list[Tensor]:
        return array_identity(self.example, self._draws) + self._identity_of_groups()

    def probe(self) -> Inputs:
        step = max(self.rows // PROBE_ROWS, 1)
        return take_rows(self._x, slice(0, step * PROBE_ROWS, step))


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.strided:
        return [tensor]
    coordinates = tensor.to_sparse_coo().coalesce()
    return [coordinates.indices(), coordinates.values()]


def array_identity(pair: Pair, draws: Inputs) -> list[Tensor]:
    """Return the tensors by which a checkpoint knows the data.

    Targets are in the dtype of the model's outputs, as in every earlier checkpoint.
    """
    dtype = row_tensors(draws)[0].dtype
    targets = (y.to(dtype) if y.is_floating_point() else y for y in row_tensors(pair[1]))
    lists = (torch.from_numpy(hash_items(items)) for part in pair for items in row_lists(part))
    shared = (part for tensor in shared_tensors(pair[0]) for part in _dense_parts(tensor))
    return [*row_tensors(pair[0]), *targets, *lists, *shared]


def data_identity(tensors: list[Tensor], source: Source, dataset_size: int) -> str:
    return fingerprint(*tensors) + f" of {dataset_size} rows" * (dataset_size != source.rows)
