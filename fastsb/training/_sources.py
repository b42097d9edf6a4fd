"""Where `fit` gets its batches. This has the common parts and arrays; `_loaders` has the rest."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._container import fingerprint
from fastsb.nn import Inputs, count_rows, row_lists, row_tensors, sample_outputs, take_rows
from fastsb.training._data import as_inputs, count_batches
from fastsb.training._likelihood import Likelihood
from fastsb.training._model_identity import PROBE_ROWS
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair, RecordedPasses, hash_items
from fastsb.training._seeding import restoring_generators

if TYPE_CHECKING:
    from fastsb.training._reader import Reader

Batch = tuple[Inputs, Inputs, int]  # The number is its weight in the epoch's loss.
FEWEST_ROWS_TO_SEARCH = 10
_SAMPLE_BATCHES = 31


class PairChecker:
    """Checks inputs and targets, and moves them to the model. A trial prediction on the first that
    it sees finds any mismatch before training starts."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, prefix: str = "") -> None:
        self._model, self._likelihood, self.prefix = model, likelihood, prefix
        self.draws: Any = None

    def __call__(self, x: Any, y: Any) -> Pair:
        model, prefix = self._model, self.prefix
        x = as_inputs(f"{prefix}x", x, model)
        rows, first = count_rows(x), row_tensors(x)[0]
        if rows == 0:
            raise ValueError(
                f"{prefix}x must have at least one row, got shape {tuple(first.shape)}"
            )
        if self.draws is None:
            with restoring_generators(model, first.device):
                few, select = take_rows(x, slice(2)), self._likelihood._select
                self.draws = sample_outputs(model, few, 1, seed=0, select=select)
            self._likelihood._check_model(model, x, self.draws)
        y = self._likelihood._targets(f"{prefix}y", y, self.draws)
        if count_rows(y) != rows:
            raise ValueError(
                f"{prefix}y must have a row for each of the {rows} in x, got {count_rows(y)}"
            )
        return x, y


class Epoch(NamedTuple):
    """These values decide the batches of one epoch.

    Attributes:
        generator: It has just been seeded, with the same seed in every process.
        searching: So many first steps must not see the held-out rows.
        take: It gathers some rows of the inputs.
    """

    number: int
    generator: torch.Generator
    searching: int
    take: Callable[[Inputs, Tensor], Inputs]


class Source(ABC):
    """The training data.

    Attributes:
        rows: The rows of an epoch, in all the processes together.
        steps: The steps of an epoch.
        typical_rows: The usual size of one process's batches, apart from a short last one.
        is_mixed: Whether each batch is like a random sample of the rows. `survey` finds that out.
        example: Some checked rows.
        reader: It is None for data in memory.
        passes: A checkpoint knows data that are not in memory by the digests of these.
    """

    rows: int
    steps: int
    batch_size: int
    typical_rows: float
    is_mixed = True
    example: Pair
    reader: "Reader | None" = None
    passes: Mapping[str, RecordedPasses] = {}

    @abstractmethod
    def batches(self, epoch: Epoch) -> Iterator[Batch]:
        """Return this process's batches. The call itself takes all it needs from the generator."""

    @abstractmethod
    def survey(self, epochs: int) -> None:
        """Read as much of the data as `is_mixed` and `hold_out` need, and the run can afford."""

    @abstractmethod
    def surveyed_batches(self) -> Iterator[Pair]:
        """Return batches that stand for the data, and do not depend on the run's seed."""

    @abstractmethod
    def hold_out(self, share: float, most: int) -> list[Pair]:
        """Choose the rows that the search for the depth scores, whatever the seed."""

    def can_hold_out(self) -> bool:
        return self.rows >= FEWEST_ROWS_TO_SEARCH

    def identity(self) -> list[Tensor]:
        """Return what all processes share, and a checkpoint compares before anything is read."""
        return [torch.tensor([self.rows, self.steps], device="cpu")]

    def probe(self) -> Inputs:
        """Return a few inputs, on whose outputs a checkpoint compares two models."""
        return take_rows(self.example[0], slice(PROBE_ROWS))


class IndexedSource(Source):
    """Numbered rows. Others stand in for the held-out ones, so batches keep their shape."""

    def __init__(self, rows: int, batch_size: int, replicas: Replicas) -> None:
        self.rows, self.batch_size, self._replicas = rows, batch_size, replicas
        each = _checks.integer("the number of rows for each process", rows // replicas.size)
        self.steps = count_batches(each, batch_size)
        self.typical_rows = each / self.steps
        self._stand_ins: Tensor | None = None
        self._device = torch.device("cpu")  # The row numbers are kept there.

    def _order(self, generator: torch.Generator) -> list[tuple[Tensor, int]]:
        """The processes share the order, and take turns within each batch."""
        order = torch.randperm(self.rows, generator=generator, device="cpu").to(self._device)
        rank, size = self._replicas.rank, self._replicas.size
        parts = order.tensor_split(self.steps)
        return [(rows if size == 1 else rows[rank::size], rows.numel()) for rows in parts]

    def _row_numbers(self, order: list[tuple[Tensor, int]], searching: int) -> Iterator[Tensor]:
        for step, (rows, _) in enumerate(order):
            yield rows if self._stand_ins is None or step >= searching else self._stand_ins[rows]

    @abstractmethod
    def _fetch(self, order: list[tuple[Tensor, int]], epoch: Epoch) -> Iterator[Pair]: ...

    def batches(self, epoch: Epoch) -> Iterator[Batch]:
        order = self._order(epoch.generator)
        pairs = zip(self._fetch(order, epoch), order, strict=True)
        return ((x, y, weight) for (x, y), (_, weight) in pairs)

    def survey(self, epochs: int) -> None:
        """These rows are shuffled here, so there is nothing to find out."""

    def surveyed_batches(self) -> Iterator[Pair]:
        batches = self.batches(Epoch(0, torch.Generator().manual_seed(0), 0, take_rows))
        return ((x, y) for x, y, _ in itertools.islice(batches, _SAMPLE_BATCHES))

    def _choose_held_out(self, share: float, most: int) -> Tensor:
        """A share of 1 is for rows that are only scored, and go on being trained on."""
        count = min(round(share * self.rows), most)
        order = torch.randperm(self.rows, generator=torch.Generator().manual_seed(0), device="cpu")
        if share < 1:
            self._stand_ins = torch.arange(self.rows, device=self._device)
            self._stand_ins[order[:count]] = order[count : 2 * count].to(self._device)
        return order[:count].to(self._device)


class ArraySource(IndexedSource):
    def __init__(
        self, x: Any, y: Any, check: PairChecker, batch_size: int, replicas: Replicas
    ) -> None:
        self.example = self._x, self._y = check(x, y)
        super().__init__(count_rows(self._x), batch_size, replicas)
        self._device, self._draws = row_tensors(self._x)[0].device, check.draws

    def _fetch(self, order: list[tuple[Tensor, int]], epoch: Epoch) -> Iterator[Pair]:
        for rows in self._row_numbers(order, epoch.searching):
            yield epoch.take(self._x, rows), take_rows(self._y, rows)

    def hold_out(self, share: float, most: int) -> list[Pair]:
        rows = self._choose_held_out(share, most)
        return [(take_rows(self._x, rows), take_rows(self._y, rows))]

    def identity(self) -> list[Tensor]:
        return array_identity(self.example, self._draws)

    def probe(self) -> Inputs:
        step = max(self.rows // PROBE_ROWS, 1)
        return take_rows(self._x, slice(0, step * PROBE_ROWS, step))


def array_identity(pair: Pair, draws: Any) -> list[Tensor]:
    """Targets count in the dtype of the model's outputs, as they have in every checkpoint."""
    dtype = row_tensors(draws)[0].dtype
    targets = (y.to(dtype) if y.is_floating_point() else y for y in row_tensors(pair[1]))
    lists = (torch.from_numpy(hash_items(items)) for part in pair for items in row_lists(part))
    return [*row_tensors(pair[0]), *targets, *lists]


def data_identity(tensors: list[Tensor], source: Source, dataset_size: int) -> str:
    return fingerprint(*tensors) + f" of {dataset_size} rows" * (dataset_size != source.rows)
