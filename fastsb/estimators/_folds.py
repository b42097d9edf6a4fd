"""Cross-fitting: which members learn from a row, which are scored on it, and their loss."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.model_selection import GroupKFold
from torch import Tensor, nn

from fastsb.estimators._network import MEMBERS
from fastsb.kernels.reference import residual_scale_nll
from fastsb.training import FusedLikelihood, Likelihood

# Each row is held out from one pair of members. Two held-out predictions show how much of the error
# averaging removes, which one alone cannot.
PAIRS = torch.tensor(list(itertools.combinations(range(MEMBERS), 2)), device="cpu")
# With v(m) = a + b/m for m members, v(M) = v(2) + (1 - 2/M)(v(2) - v(1)).
TO_ALL_MEMBERS = 1 - 2 / MEMBERS
# Each run of three pairs holds every member out once, so even a few groups give each member some
# held-out rows.
_IN_TURNS = np.array([0, 9, 14, 1, 7, 13, 2, 8, 10, 3, 6, 11, 4, 5, 12])
_HEAVY_SHARE, _DOMINANT_SHARE, _MOST_DOMINANT, _FEWEST_PIECES = 0.01, 0.04, 5, 1500
FEW_ROWS = 20  # Fewer rows than this are too few to calibrate on.
_LEAST_LOG_SCALE = -10.0  # A constant target would drive a learned scale to zero.


class Rows(NamedTuple):
    """A table's checked rows.

    `x` holds numbers and category codes, `groups` holds integers, and the weights are positive.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    order: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Rows":
        groups, order = (None if part is None else part[rows] for part in (self.groups, self.order))
        return Rows(self.x[rows], self.y[rows], self.weights[rows], groups, order)


def effective_rows(weights: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Return the number of equally weighted rows that these are worth.

    A group counts as one row.
    """
    weights = weights if groups is None else np.bincount(groups, weights)
    return float(weights.sum() ** 2 / np.square(weights).sum())


@dataclass(frozen=True)
class Folds:
    """The target, the weight and the fold of each distinct row.

    The weights average 1. A fold is the index in `PAIRS` of the two members that do not train on
    the row, and only they are scored on it.
    """

    y: np.ndarray
    weights: np.ndarray
    held_out_pair: np.ndarray
    groups: np.ndarray | None = None

    def first(self, rows: int) -> "Folds":
        weights = self.weights[:rows] / self.weights[:rows].mean()
        groups = None if self.groups is None else self.groups[:rows]
        return Folds(self.y[:rows], weights, self.held_out_pair[:rows], groups)

    @property
    def effective_rows(self) -> float:
        return effective_rows(self.weights, self.groups)

    @property
    def pairs(self) -> Tensor:
        """Return the two members that each row is held out from, with shape (rows, 2)."""
        return PAIRS[torch.from_numpy(self.held_out_pair)]


def _blocks(data: Rows) -> np.ndarray | None:
    """Return a label for the rows that must be held out together: their group, or else their
    stretch of time.
    """
    if data.groups is not None or data.order is None:
        return data.groups
    ranks = np.searchsorted(np.sort(data.order), data.order)
    return ranks * len(PAIRS) // len(ranks) if ranks.any() else None


def _count_pieces(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how many rows each distinct one becomes, so that no fold hangs on a single row.

    A heavy row is divided among the folds if it will recur in new data: if its inputs also occur
    with another target, or if it is one of the few rows that make up much of the table.
    """
    shares, pieces = weights / weights.sum(), np.ones(len(weights), np.int64)
    is_heavy = (shares >= _HEAVY_SHARE) & (weights >= 2 * len(PAIRS)) & (weights % 1 == 0)
    is_dominant = (shares >= _DOMINANT_SHARE) & (weights >= 2 * len(PAIRS) * np.median(weights))
    for row in np.flatnonzero(is_heavy | is_dominant):
        has_ties = ((x == x[row]) | (np.isnan(x) & np.isnan(x[row]))).all(1).sum() > 1
        if has_ties or (is_dominant[row] and is_dominant.sum() <= _MOST_DOMINANT):
            wanted = shares[row] * max(len(weights), _FEWEST_PIECES)
            copies = weights[row] if is_heavy[row] else weights[row] / np.median(weights)
            pieces[row] = len(PAIRS) * max(min(wanted, copies) // len(PAIRS), 1)
    return pieces


def make_folds(data: Rows, generator: np.random.Generator) -> tuple[np.ndarray, Folds]:
    """Return the indices of the distinct rows, shuffled, and their folds.

    Copies of a row become one row with their summed weight, so that upsampled rows cannot leak into
    the held-out scores. The result does not depend on the order of the rows.
    """
    y, weights, blocks = data.y, data.weights, _blocks(data)
    keys = (y, *data.x.T) if blocks is None else (y, *data.x.T, blocks)
    order = np.lexsort(keys)
    same = np.ones(len(y) - 1, bool)
    for column in keys:
        values = column[order]
        same &= (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    starts = np.flatnonzero(np.r_[True, ~same])
    rows, weights = order[starts], np.add.reduceat(weights[order], starts)
    pieces = _count_pieces(data.x[rows], weights)
    shuffle = generator.permutation(pieces.sum())
    rows, weights = rows.repeat(pieces)[shuffle], (weights / pieces).repeat(pieces)[shuffle]

    held_out_pair = np.empty(len(rows), np.int64)
    # The rows are dealt to the folds in the order of the target.
    if blocks is None or not np.ptp(blocks):
        dealt = np.resize(generator.permutation(len(PAIRS)), len(rows))
        is_piece = (pieces > 1).repeat(pieces)[shuffle]
        held_out_pair[np.lexsort((is_piece * (1 + shuffle), y[rows]))] = dealt
    else:
        splitter = GroupKFold(min(len(PAIRS), len(np.unique(blocks))))
        for pair, (_, held) in zip(
            _IN_TURNS, splitter.split(rows, groups=blocks[rows]), strict=False
        ):
            held_out_pair[held] = pair
    groups = None if data.groups is None else data.groups[rows]
    return rows, Folds(y[rows], weights / weights.mean(), held_out_pair, groups)


class MemberLikelihood(Likelihood):
    """The loss of an estimator's members, which only the fused step computes.

    `name` is "gaussian", "categorical", or "residual_scale" for an output that is the log scale of
    a residual.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        learned = name == "gaussian"
        self.log_scale = nn.Parameter(torch.zeros((), dtype=torch.float32)) if learned else None

    def _targets(self, name: str, y: Tensor, draws: Tensor) -> Tensor:
        return y.long() if self.name == "categorical" else y.float()[:, None]

    def _as_fused(self) -> FusedLikelihood:
        return FusedLikelihood(self.name, self.log_scale, _LEAST_LOG_SCALE)

    def _row_errors(self, draws: Tensor, y: Tensor) -> Tensor:
        if self.name == "residual_scale":
            return residual_scale_nll(draws.mean(0), y)
        if self.name == "categorical":
            draws, y = draws.softmax(2), nn.functional.one_hot(y, draws.shape[2])
        return (draws.mean(0) - y).square().sum(1)
