"""Chooses held-out rows so that no copy of one, and no row of its group, is trained on."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastsb.nn import row_tensors
from fastsb.training._row_hashes import Hashes, Pair

Groups = NDArray[np.intp]  # Each row has the number of its group.

_FEWEST_DISTINCT_ROWS = 10
_ROWS_TO_INSPECT, _COLUMNS_TO_INSPECT = 4096, 16


def as_groups(groups: ArrayLike, rows: int) -> Groups:
    """Return numbers for the user's labels, which may be of any type."""
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (rows,):
        raise ValueError(
            f"groups must have a label for each of the {rows} rows, got shape {labels.shape}"
        )
    names, numbers = np.unique(
        labels.astype(str) if labels.dtype == object else labels, False, True
    )
    if len(names) < 2:
        raise ValueError(
            "groups must have two or more different labels, so that one can be held out; got "
            f"only {names[0]!r}. Leave it out"
        )
    return numbers


def _has_continuous_column(example: Pair) -> bool:
    """Return whether some column has nearly as many values as there are distinct rows."""
    tensors = [t[:_ROWS_TO_INSPECT] for t in row_tensors(example) if t.is_floating_point()]
    flat = [t.reshape(len(t), -1)[:, :_COLUMNS_TO_INSPECT].cpu().double() for t in tensors]
    if not flat:
        return False
    distinct = np.unique(torch.cat(flat, 1).numpy(), axis=0)
    values = (np.diff(np.sort(distinct, 0), axis=0) != 0).sum(0) + 1
    return values.max(initial=0) >= max(len(distinct) / 2, _FEWEST_DISTINCT_ROWS)


def repeats_are_copies(distinct: int, rows: int, example: Pair) -> bool:
    """Return whether equal rows stem from one observation, as after oversampling.

    Where a few kinds of discrete rows make up all the data, new rows will repeat them too. Training
    must then not lose a whole kind.
    """
    if distinct < _FEWEST_DISTINCT_ROWS:
        return False
    return distinct >= rows / 10 or _has_continuous_column(example)


def groups_of_copies(hashes: Hashes, example: Pair) -> Groups | None:
    """Return a group for each distinct row, or None if all the rows count as independent."""
    distinct, groups = np.unique(hashes, return_inverse=True)
    has_copies = len(distinct) < len(hashes)
    return (
        groups if has_copies and repeats_are_copies(len(distinct), len(hashes), example) else None
    )


def assign_folds(rows: int, count: int, groups: Groups | None) -> Tensor:
    """Return each row's fold. There are fewer than `count` if there are fewer groups."""
    groups = np.arange(rows) if groups is None else groups
    sizes, filled = np.bincount(groups), np.zeros(count, int)
    folds, shuffled = np.zeros(len(sizes), int), np.random.default_rng(0).permutation(len(sizes))
    for group in sorted(shuffled, key=lambda group: -sizes[group]):
        folds[group] = fold = filled.argmin()
        filled[fold] += sizes[group]
    return torch.from_numpy(folds[groups])


def split_rows(
    rows: int, count: int, groups: Groups | None, *, are_copies: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the numbers of about `count` rows to hold out, of those to score, and of the others.

    The choice follows from the arguments alone, so the seed of a fit does not move it.
    """
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")
    if groups is None:
        return order[:count], order[:count], order[count:]
    # Whole groups are taken in a random order, passing over any that would be far too many rows.
    sizes, shuffled = np.bincount(groups), groups[order.numpy()]
    candidates = np.random.default_rng(0).permutation(len(sizes))
    candidates = candidates[sizes[candidates] <= max(min(2 * count, rows / 2), sizes.min())]
    totals = sizes[candidates].cumsum()
    taken = min(int(np.abs(totals - count).argmin()) + 1, len(sizes) - 1)
    is_held_out = np.isin(shuffled, candidates[:taken])
    held_out = order[torch.from_numpy(is_held_out)]
    if are_copies:
        scored = held_out[np.sort(np.unique(shuffled[is_held_out], return_index=True)[1])]
    else:
        scored = held_out[: 2 * count]
    return held_out, scored, order[torch.from_numpy(~is_held_out)]
