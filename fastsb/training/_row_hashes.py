"""Hashes of rows. A loader does not say which rows a batch holds, so `fit` knows them by these."""

import functools
import inspect
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from fastsb._container import as_bytes
from fastsb.nn import Inputs, count_rows, row_lists, row_tensors

Pair = tuple[Inputs, Inputs]  # These are the inputs and the targets of some rows.
Hashes = NDArray[np.uint64]


def _scramble(values: Hashes) -> Hashes:
    """Apply one step of SplitMix64 (Steele, Lea and Flood, 2014) to each value."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


@functools.lru_cache(maxsize=8)
def _multipliers(count: int) -> Hashes:
    return _scramble(np.arange(count, dtype=np.uint64))


def hash_items(items: Sequence[object]) -> Hashes:
    """Hash the items of a list.

    An object that JSON cannot hold counts by its type, as its repr may hold an address.
    """
    encode = json.JSONEncoder(skipkeys=True, default=lambda value: type(value).__name__).encode
    return np.array([zlib.crc32(encode(item).encode()) for item in items], np.uint64)


def hash_rows(x: Inputs) -> Hashes:
    """Return a hash for each row, which depends neither on its batch nor on trailing zeros."""
    rows = count_rows(x)
    parts = [hash_items(items) for items in row_lists(x)]
    for tensor in row_tensors(x):
        data = as_bytes(tensor)
        words = (data.view(np.uint32) if tensor.element_size() >= 4 else data).reshape(rows, -1)
        parts.append(np.einsum("ij,j", words, _multipliers(words.shape[1])))
    return functools.reduce(join_hashes, parts)


def join_hashes(first: Hashes, second: Hashes) -> Hashes:
    return _scramble(first) + second


def hash_pair(pair: Pair) -> Hashes:
    return join_hashes(hash_rows(pair[0]), hash_rows(pair[1]))


class _Digest(NamedTuple):
    """A summary of the first batches of a pass.

    The sums are separate because the inputs, the targets or the order may be random by design.
    """

    batches: int = 0
    rows: int = 0
    # The sums cover the inputs, the targets, the two together, and the targets with their
    # positions.
    sums: tuple[int, ...] = (0, 0, 0, 0)

    def add(self, pair: Pair) -> "_Digest":
        inputs, targets = map(hash_rows, pair)
        positions = np.arange(self.rows, self.rows + len(inputs), dtype=np.uint64)
        parts = inputs, targets, join_hashes(inputs, targets), join_hashes(positions, targets)
        sums = _scramble(np.stack(parts)).sum(1) + np.array(self.sums, np.uint64)
        return _Digest(self.batches + 1, self.rows + len(inputs), tuple(sums.tolist()))


class PassesState(TypedDict):
    """A digest as a checkpoint holds it, with the arguments of the pass that it came from."""

    batches: int
    rows: int
    sums: list[int]
    arguments: list[int | None]


class RecordedPasses:
    """Makes passes over some data, and keeps a digest of the longest for a checkpoint.

    The digest comes from batches that are read anyway, so only resuming costs a further reading.

    Args:
        open_pass: A function that starts a pass, given numbers such as seeds that decide its
            batches.
        records: Without a checkpoint this is False, and nothing is hashed.
        in_order: If the batches may overtake each other, only a whole pass can be compared.
    """

    def __init__(
        self, open_pass: Callable[..., Iterator[Pair]], *, records: bool, in_order: bool = True
    ) -> None:
        self._open_pass, self._recording, self._in_order = open_pass, records, in_order
        self._digest, self._arguments = _Digest(), list[int | None]()

    def read(self, *arguments: int | None) -> Iterator[Pair]:
        pairs = self._open_pass(*arguments)
        return self._recorded(pairs, [*arguments]) if self._recording else pairs

    def _recorded(self, pairs: Iterator[Pair], arguments: list[int | None]) -> Iterator[Pair]:
        digest = _Digest()
        for pair in pairs:
            digest = digest.add(pair)
            if self._in_order and digest.batches > self._digest.batches:
                self._digest, self._arguments = digest, arguments
            yield pair
        self._digest, self._arguments, self._recording = digest, arguments, False

    def state_dict(self) -> PassesState:
        batches, rows, sums = self._digest
        return {"batches": batches, "rows": rows, "sums": [*sums], "arguments": self._arguments}

    def _read_again(self, arguments: list[int | None], batches: int) -> _Digest:
        pairs = itertools.islice(self._open_pass(*arguments), batches)
        return functools.reduce(_Digest.add, pairs, _Digest())

    def _matches(self, saved: _Digest, arguments: list[int | None]) -> bool:
        if not saved.batches or saved == self._digest:
            return True
        if (first := self._read_again(arguments, saved.batches)) == saved:
            return True
        # A sum that differs between two readings of the present data is random, and shows nothing.
        second = self._read_again(arguments, saved.batches)
        sums = [*zip(saved.sums, first.sums, second.sums, strict=True)]
        sums = sums if self._in_order else sums[:-1]
        return all(old == new or new != again for old, new, again in sums)

    def resume(self, state: PassesState) -> bool:
        """Go on from a checkpoint's digest, or return False if that came from other data."""
        try:
            if state["batches"]:
                inspect.signature(self._open_pass).bind(*state["arguments"])
        except TypeError:  # The digest is of another kind of source.
            return False
        saved = _Digest(state["batches"], state["rows"], tuple(state["sums"]))
        if (matches := self._matches(saved, state["arguments"])) and (
            saved.batches > self._digest.batches
        ):
            self._digest, self._arguments = saved, state["arguments"]
        return matches
