"""Keeps some of a loader's rows out of the depth search's training, by iterating it alone.

There are three ways, of which `hold_out` takes the first that the loader allows.

1. Every pass holds the same rows, in any order. The held-out ones are recognised by their hashes.
2. The rows change, as under augmentation, padding or sampling with replacement, but a seed fixes
   their order. The search repeats one order, and knows the held-out rows by their positions.
3. No seed fixes the order either. The search trains on the rest of the pass that the held-out rows
   came from, and repeats as much of it as fits in memory.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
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
from fastsb.training._row_hashes import Hashes, Pair, hash_pair, hash_rows, join_hashes
from fastsb.training._survey import Survey

MEMORY_BYTES = 1 << 28  # This bounds the held-out rows, and also a pass that is kept in memory.
_FEWEST_DISTINCT_ROWS = 10

Mask = NDArray[np.bool_]
# From the arguments of `Reader.read` to the batches of one pass.
Read = Callable[..., Iterator[Pair]]
# From a seed and an epoch to the batches of one pass, each with a mask of its held-out rows.
MarkedPass = Callable[[int, int], Iterator[tuple[Pair, Mask]]]


class HeldOut(NamedTuple):
    pairs: list[Pair]
    marked_pass: MarkedPass


def count_bytes(pair: Pair) -> int:
    return sum(tensor.nbytes for tensor in row_tensors(pair))


def _select_rows(pair: Pair, rows: NDArray[np.intp] | slice) -> Pair:
    index = rows if isinstance(rows, slice) else torch.from_numpy(rows)
    return take_rows(pair[0], index), take_rows(pair[1], index)


def without_rows(pair: Pair, is_held_out: Mask) -> Pair:
    """Others of the batch stand in for its held-out rows, so that it keeps its shape for a CUDA
    graph or a compiled model. A batch that loses most of its rows shrinks instead."""
    kept = (~is_held_out).nonzero()[0]
    if 2 * len(kept) >= len(is_held_out):
        kept = np.concatenate([kept, kept[: len(is_held_out) - len(kept)]])
    return _select_rows(pair, kept)


def _candidates(survey: Survey, rows: int) -> Mask:
    """Mark about so many rows, in evenly spaced batches, so that few batches have to be scored."""
    sizes = survey.batch_sizes
    batches = min(math.ceil(rows * len(sizes) / sum(sizes)), len(sizes))
    chosen = np.linspace(0, len(sizes) - 1, batches).round()
    return np.isin(np.arange(len(sizes)), chosen).repeat(sizes)


def _by_content(read: Read, hashes: Hashes, candidates: Mask, count: int) -> HeldOut | None:
    """Each pass leaves out as many copies of a repeated row as were chosen, as arrays do."""
    # The hashes are in a random order once they are sorted, whatever the order of the pass.
    ordered = np.sort(hashes[candidates])
    chosen = Counter(ordered[np.linspace(0, len(ordered), count, False, dtype=int)].tolist())

    def marked(pairs: Iterable[Pair]) -> Iterator[tuple[Pair, Hashes, Mask]]:
        remaining = chosen.copy()
        for pair in pairs:
            row_hashes = hash_pair(pair)
            mask = np.zeros(len(row_hashes), bool)
            for row, value in enumerate(row_hashes.tolist()):
                if remaining.get(value):
                    mask[row] = True
                    remaining[value] -= 1
            yield pair, row_hashes, mask

    known, pairs, seen = np.sort(hashes), [], []
    for pair, row_hashes, mask in marked(read(1, 1)):
        if (known.take(known.searchsorted(row_hashes), mode="clip") != row_hashes).any():
            return None
        seen.append(row_hashes)
        pairs += [_select_rows(pair, mask.nonzero()[0])] if mask.any() else []
    if not np.array_equal(np.sort(np.concatenate(seen)), known):
        return None
    return HeldOut(
        pairs, lambda seed, epoch: ((pair, mask) for pair, _, mask in marked(read(seed, epoch)))
    )


def _choose_positions(
    hashes: Hashes, candidates: Mask, count: int, dataset_rows: int
) -> tuple[Mask, frozenset[int]]:
    """Return the positions to score, and the hashes of the rows whose repeats are left out too.

    A sampler may draw a row several times. But where there are far fewer distinct rows than the
    dataset has, the data themselves repeat, and training must not lose a whole kind of row.
    """
    distinct = len(np.unique(hashes))
    are_repeats = distinct >= max(min(dataset_rows, len(hashes)) / 10, _FEWEST_DISTINCT_ROWS)
    positions = candidates.nonzero()[0]
    if are_repeats:
        first_draws = positions[np.sort(np.unique(hashes[positions], return_index=True)[1])]
        count = max(round(count * len(first_draws) / len(positions)), 2)
        positions = first_draws
    generator = torch.Generator().manual_seed(0)
    chosen = positions[torch.randperm(len(positions), generator=generator, device="cpu").numpy()]
    scored = np.isin(np.arange(len(hashes)), chosen[:count])
    return scored, frozenset(hashes[scored].tolist() if are_repeats else ())


def _by_position(
    read: Callable[[int, int], Iterator[Pair]],
    survey: Survey,
    scored: Mask,
    repeats: frozenset[int],
) -> HeldOut | None:
    """`read` is meant to repeat the order of the survey. If it does not, the result is None."""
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

    def marked_pass(seed: int, epoch: int) -> Iterator[tuple[Pair, Mask]]:
        for position, pair in enumerate(read(seed, epoch)):
            mask = np.array([value in repeats for value in hash_pair(pair).tolist()])
            if position < len(masks) and len(masks[position]) == len(mask):
                mask |= masks[position]
            yield pair, mask

    return HeldOut(pairs, marked_pass)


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


def nothing_marked(pairs: Iterable[Pair]) -> Iterator[tuple[Pair, Mask]]:
    return ((pair, np.zeros(count_rows(pair), bool)) for pair in pairs)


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

    def marked_pass(seed: int, epoch: int) -> Iterator[tuple[Pair, Mask]]:
        if not remembered:
            return nothing_marked(remembering())
        order = np.random.default_rng(seed).permutation(len(remembered))
        return nothing_marked(remembered[index] for index in order)

    return HeldOut(pairs, marked_pass)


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
    survey: Survey,
    *,
    share: float,
    count: int,
    is_whole_pass: bool,
    in_order: bool,
    dataset_rows: int,
    validation: Callable[[], Iterator[Pair]] | None,
) -> HeldOut:
    """Choose about `count` rows, which are `share` of those in the batches that they come from.

    Args:
        read: It makes a pass. `survey` has the first batches of `read(0, 0)`.
        is_whole_pass: Whether the survey has all the batches.
        in_order: False if the batches may overtake each other, however often they have not.
        dataset_rows: The number of rows that the sampler draws from, as far as it is known.
        validation: It reads the user's validation rows, which serve in place of the third way.
    """
    hashes = join_hashes(survey.input_hashes, survey.target_hashes)
    candidates = _candidates(survey, round(count / share))
    held_out = _by_content(read, hashes, candidates, count) if is_whole_pass else None
    if held_out is None and in_order:
        choice = _choose_positions(hashes, candidates, count, dataset_rows)
        # A stream that shuffles as it goes keeps its order only if the whole pass has one seed.
        held_out = _by_position(
            lambda seed, epoch: read(seed, epoch, 0), survey, *choice
        ) or _by_position(lambda seed, epoch: read(0, 0), survey, *choice)
    if held_out is None and validation:
        pairs = first_rows(validation(), count)[0]
        return HeldOut(pairs, lambda seed, epoch: nothing_marked(read(seed, epoch)))
    if held_out is None:
        return _within_one_pass(read, count)
    # Rows may share a batch only if the loader itself mixes them at random.
    if not survey.is_mixed:
        return held_out
    return held_out._replace(pairs=_joined(held_out.pairs, max(survey.batch_sizes)))
