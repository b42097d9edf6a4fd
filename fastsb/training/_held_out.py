"""Keeps some of a loader's rows out of the first stages of training, by iterating it alone.

There are three ways, of which `hold_out` takes the first that the loader allows.

1. Every pass holds the same rows, in any order. The held-out ones are recognised by their hashes.
2. The rows change, as under augmentation, padding or sampling with replacement, but a seed fixes
   their order. Those stages repeat one order, and know the held-out rows by their positions.
3. No seed fixes the order either. They train on the rest of the pass that the held-out rows
   came from, and repeat as much of it as fits in memory.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastsb import _compat
from fastsb.nn import (
    copy_inputs,
    count_rows,
    has_rows,
    map_rows,
    row_lists,
    row_tensors,
    take_rows,
)
from fastsb.training._read_ahead import Group
from fastsb.training._repeats import repeats_are_copies
from fastsb.training._row_hashes import Hashes, Pair, hash_pair, hash_rows, join_hashes
from fastsb.training._survey import Survey

MEMORY_BYTES = 1 << 28  # This bounds the held-out rows, and also a pass that is kept in memory.
_TABLE_SIZE = 1 << 16

Mask = NDArray[np.bool_]
# This function maps the arguments of `Reader.read` to the batches of one pass.
Read = Callable[..., Iterator[Pair]]
# A marker takes a pass's next batches, joined, and their sizes. It returns a mask of the held-out
# rows among them.
Marker = Callable[[Pair, Sequence[int]], Mask]


class HeldOut(NamedTuple):
    """The rows of a loader that training leaves out.

    Attributes:
        pairs: The held-out rows.
        open_pass: A function of a seed and an epoch that returns the batches of a pass without
            them. They come with a marker, unless they hold none of those rows.
    """

    pairs: list[Pair]
    open_pass: Callable[[int, int], tuple[Iterator[Pair], Marker | None]]

    def training_sample(self, count: int) -> list[Pair]:
        """Return about `count` of the rows that are not held out, from the start of a pass."""
        pairs, marker = self.open_pass(0, 0)
        sample = []
        for pair in pairs:
            rows = np.arange(count_rows(pair))
            rows = rows[~marker(pair, [len(rows)])] if marker else rows
            sample += [_select_rows(pair, rows)] if len(rows) else []
            if (count := count - len(rows)) <= 0:
                break
        return sample


def count_bytes(pair: Pair) -> int:
    return sum(tensor.nbytes for tensor in row_tensors(pair))


def _select_rows(pair: Pair, rows: NDArray[np.intp] | slice) -> Pair:
    index = rows if isinstance(rows, slice) else torch.from_numpy(rows)
    return take_rows(pair[0], index), take_rows(pair[1], index)


def rows_to_train_on(is_held_out: Mask, sizes: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Return the numbers of the rows that remain of some joined batches, and the batches' sizes.

    Others of a batch stand in for its held-out rows, so that it keeps its shape for a CUDA graph
    or a compiled model. A batch that loses most of its rows shrinks instead, or is left out.
    """
    old, is_kept = np.array(sizes), ~is_held_out
    kept = np.add.reduceat(is_kept, old.cumsum() - old, dtype=np.intp)
    new = np.where(2 * kept >= old, old, kept)
    positions = np.arange(new.sum()) - (new.cumsum() - new).repeat(new)
    among_kept = (kept.cumsum() - kept).repeat(new) + positions % kept.repeat(new)
    return torch.from_numpy(is_kept.nonzero()[0][among_kept]), new[new > 0].tolist()


def _candidates(survey: Survey, rows: int) -> Mask:
    """Mark about `rows` rows, in evenly spaced batches, so that few batches have to be scored."""
    sizes = survey.batch_sizes
    batches = min(math.ceil(rows * len(sizes) / sum(sizes)), len(sizes))
    chosen = np.linspace(0, len(sizes) - 1, batches).round()
    return np.isin(np.arange(len(sizes)), chosen).repeat(sizes)


def _by_content(
    read: Read,
    second_pass: Iterator[Group],
    hashes: Hashes,
    candidates: Mask,
    count: int,
    are_copies: bool,
) -> HeldOut | None:
    """Hold rows out by their hashes.

    A pass leaves out all the copies of a chosen row, or else as many as were chosen.
    """
    # The hashes are in a random order once they are sorted, whatever the order of the pass.
    ordered = np.sort(hashes[candidates])
    if are_copies:
        share, ordered = len(np.unique(hashes)) / len(hashes), np.unique(ordered)
        count = min(max(round(share * count), 2), len(ordered))
    chosen = Counter(ordered[np.linspace(0, len(ordered), count, False, dtype=int)].tolist())
    left_out = dict.fromkeys(chosen, len(hashes)) if are_copies else chosen

    # A table of the chosen hashes' last bits rules out most other rows at once.
    may_be_chosen = np.zeros(_TABLE_SIZE, bool)
    may_be_chosen[np.array([*chosen], np.uint64) % _TABLE_SIZE] = True

    def marked(row_hashes: Hashes, remaining: dict[int, int]) -> Mask:
        mask = may_be_chosen[(row_hashes % _TABLE_SIZE).astype(np.intp)]
        for row, value in zip(mask.nonzero()[0].tolist(), row_hashes[mask].tolist(), strict=True):
            if remaining.get(value):
                remaining[value] -= 1
            else:
                mask[row] = False
        return mask

    def open_pass(seed: int, epoch: int) -> tuple[Iterator[Pair], Marker]:
        remaining = dict(left_out)
        return read(seed, epoch), lambda pair, _: marked(hash_pair(pair), remaining)

    known, pairs, seen, remaining = np.sort(hashes), [], [], dict(chosen)
    for pair, sizes in second_pass:
        row_hashes = hash_pair(pair)
        if (known.take(known.searchsorted(row_hashes), mode="clip") != row_hashes).any():
            return None
        seen.append(row_hashes)
        rows = marked(row_hashes, remaining).nonzero()[0]
        by_batch = np.split(rows, rows.searchsorted(np.cumsum(sizes)[:-1]))
        pairs += [_select_rows(pair, part) for part in by_batch if len(part)]
    if not np.array_equal(np.sort(np.concatenate(seen)), known):
        return None
    return HeldOut(pairs, open_pass)


def _choose_positions(
    hashes: Hashes, candidates: Mask, count: int, are_copies: bool
) -> tuple[Mask, frozenset[int]]:
    """Return the positions to score, and the hashes of the rows whose repeats are left out too."""
    positions = candidates.nonzero()[0]
    if are_copies:
        first_draws = positions[np.sort(np.unique(hashes[positions], return_index=True)[1])]
        count = max(round(count * len(first_draws) / len(positions)), 2)
        positions = first_draws
    generator = torch.Generator().manual_seed(0)
    chosen = positions[torch.randperm(len(positions), generator=generator, device="cpu").numpy()]
    scored = np.isin(np.arange(len(hashes)), chosen[:count])
    return scored, frozenset(hashes[scored].tolist() if are_copies else ())


def _by_position(
    read: Callable[[int, int], Iterator[Pair]],
    survey: Survey,
    scored: Mask,
    repeats: frozenset[int],
) -> HeldOut | None:
    """Hold rows out by their positions in a pass.

    `read` is meant to repeat the order of the survey. If it does not, the result is None.
    """
    boundaries = np.cumsum(survey.batch_sizes)[:-1]
    parts = survey.input_hashes, survey.target_hashes, scored
    pairs = []
    # The survey may have ended before the pass does.
    for inputs, targets, mask, pair in zip(
        *(np.split(part, boundaries) for part in parts), read(1, 1), strict=False
    ):
        if not (
            np.array_equal(hash_rows(pair[1]), targets)
            or np.array_equal(hash_rows(pair[0]), inputs)
        ):
            return None
        pairs += [_select_rows(pair, mask.nonzero()[0])] if mask.any() else []
    hashes = join_hashes(survey.input_hashes, survey.target_hashes)
    masks = np.split(scored | np.isin(hashes, np.array([*repeats], np.uint64)), boundaries)

    def open_pass(seed: int, epoch: int) -> tuple[Iterator[Pair], Marker]:
        upcoming = iter(masks)

        def marker(pair: Pair, sizes: Sequence[int]) -> Mask:
            mask = np.array([value in repeats for value in hash_pair(pair).tolist()])
            for size, stop, positions in zip(sizes, np.cumsum(sizes), upcoming, strict=False):
                if len(positions) == size:
                    mask[stop - size : stop] |= positions
            return mask

        return read(seed, epoch), marker

    return HeldOut(pairs, open_pass)


def first_rows(pairs: Iterator[Pair], count: int) -> tuple[list[Pair], Iterator[Pair]]:
    """Split a pass into a copy of its first `count` rows, and the rest."""
    first = []
    for pair in pairs:
        first.append(copy_inputs(_select_rows(pair, slice(count))))
        if (rows := count_rows(pair)) >= count:
            rest = [_select_rows(pair, slice(count, None))] if rows > count else []
            return first, itertools.chain(rest, pairs)
        count -= rows
    return first, pairs


def _within_one_pass(read: Read, count: int) -> HeldOut:
    pairs, rest = first_rows(read(0, 0), count)
    remembered: list[Pair] = []

    def remembering() -> Iterator[Pair]:
        size = 0
        for pair in rest:
            if size < MEMORY_BYTES:
                remembered.append(copy_inputs(pair))
                size += count_bytes(pair)
            yield pair

    def open_pass(seed: int, epoch: int) -> tuple[Iterator[Pair], None]:
        if not remembered:
            return remembering(), None
        order = np.random.default_rng(seed).permutation(len(remembered))
        return (remembered[index] for index in order), None

    return HeldOut(pairs, open_pass)


def _joined(pairs: list[Pair], most_rows: int) -> list[Pair]:
    """Join parts of batches that have the same shapes and constants, to score them in few calls."""
    joined: list[Pair] = []
    open_groups: dict[str, list[Pair]] = {}

    def close(group: list[Pair]) -> None:
        joined.append(map_rows(lambda *tensors: torch.cat(tensors), *group))

    def describe(leaf: object) -> object:
        return (leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) and has_rows(leaf) else leaf

    for pair in pairs:
        if any(map(row_lists, pair)):
            joined.append(pair)
            continue
        group = open_groups.setdefault(repr(_compat.tree_map(describe, pair)), [])
        if group and sum(map(count_rows, [*group, pair])) > most_rows:
            close(group)
            group.clear()
        group.append(pair)
    for group in open_groups.values():
        close(group)
    return joined


def hold_out(
    read: Read,
    read_groups: Callable[[int, int], Iterator[Group]],
    survey: Survey,
    *,
    share: float,
    count: int,
    is_whole_pass: bool,
    in_order: bool,
    dataset_rows: int,
    validation: Callable[[], Iterator[Pair]] | None,
    example: Pair,
) -> HeldOut:
    """Choose about `count` rows, which are `share` of those in the batches that they come from.

    Args:
        read: A function that makes a pass. `survey` has the first batches of `read(0, 0)`.
        read_groups: A function that reads as far as the survey did, and joins batches to save time.
        is_whole_pass: Whether the survey has all the batches.
        in_order: False if the batches may overtake each other, however often they have not.
        dataset_rows: The number of rows that the sampler draws from, as far as it is known.
        validation: A function that reads the user's validation rows, which serve if no rows can be
            held out by their content or position.
        example: Some of the rows.
    """
    hashes = join_hashes(survey.input_hashes, survey.target_hashes)
    candidates = _candidates(survey, round(count / share))
    # A sampler may also draw a row several times.
    rows = min(dataset_rows, len(hashes))
    are_copies = repeats_are_copies(len(np.unique(hashes)), rows, example)
    held_out = None
    if is_whole_pass:
        held_out = _by_content(read, read_groups(1, 1), hashes, candidates, count, are_copies)
    if held_out is None and in_order:
        choice = _choose_positions(hashes, candidates, count, are_copies)
        # A stream that shuffles as it goes keeps its order only if the whole pass has one seed.
        held_out = _by_position(
            lambda seed, epoch: read(seed, epoch, 0), survey, *choice
        ) or _by_position(lambda seed, epoch: read(0, 0), survey, *choice)
    if held_out is None and validation:
        pairs = first_rows(validation(), count)[0]
        return HeldOut(pairs, lambda seed, epoch: (read(seed, epoch), None))
    if held_out is None:
        return _within_one_pass(read, count)
    # Rows may share a batch only if the loader itself mixes them at random.
    if not survey.is_mixed:
        return held_out
    return held_out._replace(pairs=_joined(held_out.pairs, max(survey.batch_sizes)))
