"""The calibration inputs, as batches to fit on and batches that are held out."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastsb.compression._calibrated._distance import masked_outputs
from fastsb.compression._calibrated._padding import lengths, trimmed
from fastsb.compression._calibrated._store import Store
from fastsb.compression._other_outputs import float_outputs
from fastsb.nn import Inputs, call, count_rows, map_rows, row_tensors, take_rows
from fastsb.training import as_inputs, checked_outputs, is_dataset

FEWEST_ROWS, MOST_ROWS = 4, 16_384
_HELD_OUT_EVERY, _MOST_HELD_OUT = 10, 256


def _inputs_of(batch: object, model: nn.Module) -> Inputs:
    """Leave out the targets that a loader yields beside the inputs."""
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key not in ("label", "labels")}
    elif isinstance(batch, tuple | list):
        batch = tuple(batch)
        try:
            x = as_inputs("calibration", batch, model)
            if isinstance(x, tuple):
                checked_outputs("calibration", model, take_rows(x, slice(2)))
                return x
        except (TypeError, ValueError):
            if len(batch) != 2:
                raise
        batch = tuple(batch[0]) if isinstance(batch[0], list) else batch[0]
    return as_inputs("calibration", batch, model)


def _chunks(data: Inputs, model: nn.Module, batch_size: int) -> Iterator[Inputs]:
    """Yield a loader's batches, or else a random sample of the rows as one chunk."""
    if not is_dataset(data):
        x = as_inputs("calibration", data, model)
        order = torch.randperm(
            count_rows(x), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        yield take_rows(x, order[:MOST_ROWS])
        return
    if isinstance(data, Dataset):
        generator = None if isinstance(data, IterableDataset) else torch.Generator().manual_seed(0)
        data = DataLoader(data, batch_size, shuffle=generator is not None, generator=generator)
    rows = 0
    for batch in data:
        yield (x := _inputs_of(batch, model))
        if (rows := rows + count_rows(x)) >= MOST_ROWS:
            return


class Batches(Sequence[Inputs]):
    """Batches of inputs, whose tensors are in a store."""

    def __init__(self, store: Store) -> None:
        self._store, self._outlines = store, list[Inputs]()
        self.sizes: list[int] = []

    def append(self, x: Inputs) -> None:
        self._store[id(self), len(self)] = [tensor.clone() for tensor in row_tensors(x)]
        self._outlines.append(map_rows(lambda tensor: tensor.new_empty(0), x))
        self.sizes.append(count_rows(x))

    def __len__(self) -> int:
        return len(self._outlines)

    def __getitem__(self, index: int) -> Inputs:  # type: ignore[override]
        outline = self._outlines[index]
        tensors = iter(self._store[id(self), index])
        return map_rows(lambda _: next(tensors), outline)


class CalibrationRows:
    """Reads the data once. Call `split` to get its batches.

    Attributes:
        first: The user's first batch, of up to `batch_size` rows unless it is a loader's.
    """

    def __init__(self, data: Inputs, model: nn.Module, batch_size: int, store: Store) -> None:
        self._model, self._chunks = model, _chunks(data, model, batch_size)
        self._first_chunk = next(self._chunks, None)
        if self._first_chunk is None or not count_rows(self._first_chunk):
            raise self._too_few(0)
        rows = slice(None if is_dataset(data) else batch_size)
        self.first = take_rows(self._first_chunk, rows)
        checked_outputs("calibration", model, take_rows(self.first, slice(2)))
        self.fitted, self.held_out = Batches(store), Batches(store)

    @staticmethod
    def _too_few(rows: int) -> ValueError:
        return ValueError(
            f"calibration must have at least {FEWEST_ROWS} rows, got {rows}; pass a few hundred "
            "typical inputs"
        )

    @torch.no_grad()
    def _may_trim(self) -> bool:
        """Return whether the model computes the same without the padding at the end."""
        model, x = self._model, self._first_chunk
        if (row_lengths := lengths(model, x)) is None:
            return False
        x = take_rows(x, row_lengths.argsort()[:2])
        short = trimmed(model, x)
        try:
            got, expected = (masked_outputs(model, rows, call(model, rows)) for rows in (short, x))
        except Exception:  # The model refuses another length in any way that it likes.
            return False
        pairs = [
            (a.masked_select(a_counts), b.masked_select(b_counts))
            for (a, a_counts), (b, b_counts) in zip(got, expected, strict=True)
        ]
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-3) for a, b in pairs)

    def split(self, rows_per_batch: int) -> None:
        """Fill `fitted` and `held_out`. Rows of like length share a batch, to spare the padding."""
        trims, seen = self._may_trim(), 0
        for chunk in itertools.chain([self._first_chunk], self._chunks):
            numbers = torch.arange(seen, seen := seen + count_rows(chunk), device="cpu")
            is_held = (numbers % _HELD_OUT_EVERY == 1) & (
                numbers < _HELD_OUT_EVERY * _MOST_HELD_OUT
            )
            row_lengths = lengths(self._model, chunk) if trims else None
            order = (
                numbers - numbers[0]
                if row_lengths is None
                else row_lengths.argsort(stable=True).cpu()
            )
            for batches, rows in (
                (self.fitted, order[~is_held[order]]),
                (self.held_out, order[is_held[order]]),
            ):
                for part in rows.tensor_split(-(-len(rows) // rows_per_batch)) if len(rows) else ():
                    x = take_rows(chunk, part)
                    batches.append(trimmed(self._model, x) if trims else x)
        self._first_chunk = None
        if seen < FEWEST_ROWS:
            raise self._too_few(seen)


def check_finite_outputs(model: nn.Module, output: object) -> None:
    tensors: list[Tensor] = float_outputs(output)
    if any(t.numel() and not t.max() < torch.inf for t in tensors):
        raise ValueError(
            f"the {type(model).__name__}'s outputs must be finite on the calibration rows, and are "
            "not; check its weights, and drop the rows that it cannot take"
        )
