"""Target statistics for the levels that are too rare to learn an embedding for.

A level's effect is the mean residual of its rows, shrunk by their number. A training row gets the
effect from the other folds, so that the networks learn how far to trust it. A column, or a pair of
columns, has such features only if they predict the residuals of unseen rows.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

FOLDS = 5
_CODES = 1 << 15  # No column has more levels than this.
_PRIOR_ROWS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # Held-out rows choose one of these shrinkages.
_MOST_TABLES, _MOST_PAIRS, _BACKFITS = 40, 64, 4
# The pairs of columns must gain at least this much for each feature, and this much in all.
_LEAST_F, _LEAST_CHI_SQUARE = 5.0, 10.0
_JUDGED_ROWS = 30_000


class LevelStatistics(nn.Module):
    """Maps rows of codes to each table's effects and log count, which are zero for other levels.

    Args:
        shapes: For each table: its two columns, which may be the same, and its numbers of entries
            and of values. All tables have as many values.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, shapes: Sequence[tuple[int, int, int, int]]) -> None:
        super().__init__()
        self.shapes, entries = [*shapes], sum(shape[2] for shape in shapes)
        # The keys rise, and are continued to a power of two for the bisection.
        self._bits = entries.bit_length()
        self.register_buffer("keys", torch.full((1 << self._bits,), 2**62, dtype=torch.int64))
        self.register_buffer(
            "values", torch.zeros(1 << self._bits, shapes[0][3], dtype=torch.float32)
        )

    def forward(self, x: Tensor) -> Tensor:
        first, second = (x[:, [shape[k] for shape in self.shapes]].long() for k in (0, 1))
        keys = (torch.arange(len(self.shapes)) * _CODES + first) * _CODES + second
        if torch.compiler.is_exporting():  # ONNX has no search.
            at = torch.zeros_like(keys)
            for step in (1 << bit for bit in reversed(range(self._bits))):
                at = at + step * (self.keys[at + (step - 1)] < keys).long()
        else:
            at = torch.searchsorted(self.keys, keys)
        return (self.values[at] * (self.keys[at] == keys)[..., None]).flatten(1).double()


class FittedStatistics(NamedTuple):
    """Fitted level statistics. `out_of_fold` holds the features of the training rows."""

    tables: LevelStatistics
    out_of_fold: np.ndarray


class _Grouping:
    """The rows that share the levels of two columns, by fold. Entry 0 has the rows without one."""

    def __init__(
        self, columns: tuple[int, int], keys: np.ndarray, folds: np.ndarray, weights: np.ndarray
    ) -> None:
        self.columns, self.weights = columns, weights * (keys > 0)
        self.is_pair = columns[0] != columns[1]
        self.keys, entries = np.unique(np.r_[0, keys], return_inverse=True)
        self.entries, self.folds, self.prior_rows = entries[1:], folds, 1.0

    def _in_other_folds(self, values: np.ndarray) -> np.ndarray:
        cells = self.entries * FOLDS + self.folds
        sums = np.bincount(cells, values, len(self.keys) * FOLDS).reshape(-1, FOLDS)
        return (sums.sum(1, keepdims=True) - sums).ravel()[cells]

    def held_out_features(self, residuals: np.ndarray) -> np.ndarray:
        """Choose the shrinkage. Return each row's effects and log count from the other folds."""
        counts = self._in_other_folds(self.weights)[:, None]
        sums = np.column_stack([self._in_other_folds(self.weights * r) for r in residuals.T])
        self.prior_rows = min(
            _PRIOR_ROWS,
            key=lambda rows: self.weights @ np.square(residuals - sums / (counts + rows)).sum(1),
        )
        return np.hstack([sums / (counts + self.prior_rows), np.log1p(np.maximum(counts, 0))])

    def table(self, residuals: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Return each entry's effects and count, from the `counted` rows."""
        weights, size = self.weights * counted, len(self.keys)
        counts = np.bincount(self.entries, weights, size)
        sums = (np.bincount(self.entries, weights * r, size) for r in residuals.T)
        return np.column_stack(
            [*(level_sums / (counts + self.prior_rows) for level_sums in sums), counts]
        )


def _unexplained(features: list[np.ndarray], residuals: np.ndarray, weights: np.ndarray) -> float:
    roots = np.sqrt(weights)[:, None]
    design = np.column_stack([np.ones(len(weights)), *features]) * roots
    return float(
        np.square(
            design @ np.linalg.lstsq(design, residuals * roots, rcond=None)[0] - residuals * roots
        ).sum()
    )


def _chosen(
    candidates: list[_Grouping], residuals: np.ndarray, weights: np.ndarray
) -> list[_Grouping]:
    """Return the candidates that predict held-out residuals, the columns before the pairs.

    A pair also predicts what its columns do, so the pairs must together add to those.
    """
    features, gains = {}, {}
    for grouping in candidates:
        features[grouping] = grouping.held_out_features(residuals)
        pair_weights = weights * (
            np.square(residuals) - np.square(residuals - features[grouping][:, :-1])
        ).sum(1)
        # The rows of an entry predict each other, so their gains are not independent.
        if pair_weights.sum() > np.linalg.norm(np.bincount(grouping.entries, pair_weights)):
            gains[grouping] = pair_weights.sum()
    useful = sorted(gains, key=lambda grouping: (grouping.is_pair, -gains[grouping]))[:_MOST_TABLES]
    singles = [grouping for grouping in useful if not grouping.is_pair]
    before, after = (
        _unexplained([features[g] for g in chosen_columns], residuals, weights)
        for chosen_columns in (singles, useful)
    )
    added = (len(useful) - len(singles)) * (residuals.shape[1] + 1)
    return (
        useful
        if before - after > (_LEAST_F * added + _LEAST_CHI_SQUARE) * after / len(weights)
        else singles
    )


def _tables(
    groupings: list[_Grouping], residuals: np.ndarray, counted: np.ndarray
) -> list[np.ndarray]:
    """Return the tables from the `counted` rows. A column's is fitted to what the others leave."""
    tables = [grouping.table(residuals, counted) for grouping in groupings]
    singles = [k for k, grouping in enumerate(groupings) if not grouping.is_pair]
    residuals = residuals - sum(tables[k][groupings[k].entries, :-1] for k in singles)
    for k in singles * (_BACKFITS if len(singles) > 1 else 0):
        residuals = residuals + tables[k][groupings[k].entries, :-1]
        tables[k] = groupings[k].table(residuals, counted)
        residuals = residuals - tables[k][groupings[k].entries, :-1]
    for table in tables:
        table[:, -1] = np.log1p(table[:, -1] / counted.mean())
    return tables


def fit_level_statistics(
    x: np.ndarray,
    is_rare: dict[int, np.ndarray],
    residuals: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> FittedStatistics | None:
    """Return the statistics that help, if there are any.

    Args:
        is_rare: For each column of categories, whether each row's level lacks an embedding.
        residuals: (rows, outputs), from networks that have not seen the row.
        folds: Each row's fold, which is below FOLDS.
    """

    def grouping(columns: tuple[int, int], rows: slice) -> _Grouping:
        first, second = (x[rows, column].astype(np.int64) for column in columns)
        # The networks could tell a row's own target from the statistic of levels that they embed.
        counts = (first > 0) & (second > 0) & (is_rare[columns[0]] | is_rare[columns[1]])[rows]
        return _Grouping(columns, (first * _CODES + second) * counts, folds[rows], weights[rows])

    large = [column for column, rows in is_rare.items() if rows.any()]
    pairs = (pair for pair in itertools.combinations(is_rare, 2) if {*pair} & {*large})
    judged, residuals = slice(_JUDGED_ROWS), residuals - np.average(residuals, 0, weights)
    options = [*zip(large, large, strict=True), *itertools.islice(pairs, _MOST_PAIRS)]
    chosen = _chosen([grouping(c, judged) for c in options], residuals[judged], weights[judged])
    if not chosen:
        return None
    groupings = [grouping(own.columns, slice(None)) for own in chosen]
    for whole, part in zip(groupings, chosen, strict=True):
        whole.prior_rows = part.prior_rows
    out_of_fold = np.zeros((len(x), len(chosen), residuals.shape[1] + 1), np.float32)
    for is_held in (folds == fold for fold in np.unique(folds) if np.ptp(folds)):
        for k, table in enumerate(_tables(groupings, residuals, ~is_held)):
            out_of_fold[is_held, k] = table[groupings[k].entries[is_held]]
    tables = LevelStatistics(
        [
            (*grouping.columns, len(grouping.keys) - 1, out_of_fold.shape[2])
            for grouping in groupings
        ]
    )
    keys = np.concatenate(
        [k * _CODES**2 + grouping.keys[1:] for k, grouping in enumerate(groupings)]
    )
    values = _tables(groupings, residuals, np.ones(len(x), bool))
    tables.keys[: len(keys)] = torch.from_numpy(keys)
    tables.values[: len(keys)] = torch.from_numpy(
        np.concatenate([statistic[1:] for statistic in values])
    )
    return FittedStatistics(tables, out_of_fold.reshape(len(x), -1).astype(np.float64))
