"""Where `fit` gets its batches. This has the common parts and arrays; `_loaders` has the rest."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import Inputs, count_rows, row_lists, row_tensors, sample_outputs, take_rows
from fastsb.training._data import as_inputs, count_batches
from fastsb.training._likelihood import Likelihood
from fastsb.training._model_identity import PROBE_ROWS
from fastsb.training._replicas import Replicas
from fastsb.training._seeding import restoring_generators

Pair = tuple[Inputs, Inputs]
Take = Callable[[Tensor, Tensor], Tensor]  # some rows of a tensor


def fingerprint(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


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
    number: int
    generator: torch.Generator  # in the same state in every process
    searching: int  # the number of first steps that must not see the held-out rows
    take: Take


class Source(ABC):
    """Attributes:
    rows: Those of an epoch, in all the processes together.
    steps: Those of an epoch.
    fewest_rows: That a batch can have.
    example: Some checked rows.
    """

    rows: int
    steps: int
    batch_size: int
    fewest_rows = 1
    example: Pair

    @abstractmethod
    def batches(self, epoch: Epoch) -> Iterator[tuple[Inputs, Inputs, int]]:
        """This process's, each with its weight in the epoch's loss. The call itself takes all that
        is needed from the generator."""

    @abstractmethod
    def hold_out(self, share: float, most: int, *, search_steps: int) -> list[Pair]:
        """Chooses the rows that the search for the depth scores, whatever the seed."""

    @abstractmethod
    def identity(self) -> list[Tensor]:
        """What a checkpoint tells this data from others by."""

    def can_hold_out(self) -> bool:
        return True

    @abstractmethod
    def probe(self) -> Inputs | None:
        """A few inputs that are the same in every run, if there are any."""


class IndexedSource(Source):
    """Numbered rows. Others stand in for the held-out ones, so batches keep their shape."""

    def __init__(self, rows: int, batch_size: int, replicas: Replicas) -> None:
        self.rows, self.batch_size, self._replicas = rows, batch_size, replicas
        each = _checks.integer("the number of rows for each process", rows // replicas.size)
        self.steps, self.fewest_rows = count_batches(each, batch_size), min(batch_size, each)
        self._stand_ins: Tensor | None = None
        self._device = torch.device("cpu")  # of the row numbers

    def _order(self, epoch: Epoch) -> list[tuple[Tensor, int]]:
        """The processes share the order, and take turns within each batch."""
        order = torch.randperm(self.rows, generator=epoch.generator, device="cpu").to(self._device)
        rank, size = self._replicas.rank, self._replicas.size
        parts = order.tensor_split(self.steps)
        return [(rows if size == 1 else rows[rank::size], rows.numel()) for rows in parts]

    @abstractmethod
    def _fetch(self, batches: Iterable[Tensor], epoch: Epoch) -> Iterator[Pair]: ...

    def batches(self, epoch: Epoch) -> Iterator[tuple[Inputs, Inputs, int]]:
        order, stand_ins = self._order(epoch), self._stand_ins
        numbers = (
            rows if stand_ins is None or i >= epoch.searching else stand_ins[rows]
            for i, (rows, _) in enumerate(order)
        )
        pairs = zip(self._fetch(numbers, epoch), order, strict=True)
        return ((x, y, weight) for (x, y), (_, weight) in pairs)

    def _choose_held_out(self, population: Tensor, share: float, most: int) -> Tensor:
        """A share of 1 is for rows that are only scored, and go on being trained on."""
        count = min(round(share * len(population)), most)
        generator = torch.Generator().manual_seed(0)
        order = population[torch.randperm(len(population), generator=generator, device="cpu")]
        if share < 1:
            self._stand_ins = torch.arange(int(population.max()) + 1, device=self._device)
            self._stand_ins[order[:count]] = order[count : 2 * count].to(self._device)
        return order[:count].to(self._device)


class ArraySource(IndexedSource):
    def __init__(
        self, x: Any, y: Any, check: PairChecker, batch_size: int, replicas: Replicas
    ) -> None:
        self.example = self._x, self._y = check(x, y)
        super().__init__(count_rows(self._x), batch_size, replicas)
        self._device, self._draws = row_tensors(self._x)[0].device, check.draws

    def _fetch(self, batches: Iterable[Tensor], epoch: Epoch) -> Iterator[Pair]:
        for rows in batches:
            yield epoch.take(self._x, rows), take_rows(self._y, rows)

    def hold_out(self, share: float, most: int, *, search_steps: int) -> list[Pair]:
        rows = self._choose_held_out(torch.arange(self.rows, device="cpu"), share, most)
        return [(take_rows(self._x, rows), take_rows(self._y, rows))]

    def identity(self) -> list[Tensor]:
        return array_identity(self.example, self._draws)

    def probe(self) -> Inputs:
        step = max(self.rows // PROBE_ROWS, 1)
        return take_rows(self._x, slice(0, step * PROBE_ROWS, step))


def array_identity(pair: Pair, draws: Any) -> list[Tensor]:
    """Targets count in the dtype of the model's outputs, as they have in every checkpoint."""
    lists = [[*values] for part in pair for values in row_lists(part)]
    # Any other object counts by its type, as its repr may hold an address.
    text = json.dumps(lists, default=lambda value: type(value).__name__, skipkeys=True)
    of_lists = [torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)] if lists else []
    dtype = row_tensors(draws)[0].dtype
    targets = (y.to(dtype) if y.is_floating_point() else y for y in row_tensors(pair[1]))
    return [*row_tensors(pair[0]), *targets, *of_lists]
