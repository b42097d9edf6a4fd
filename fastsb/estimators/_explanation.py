"""Shapley values of a predictor's columns, against made-up rows that resemble the training rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

from fastsb.estimators._encoding import CYCLES
from fastsb.estimators._predictor import Predictor, Route
from fastsb.tabular import Column

_REFERENCE_ROWS, _SAMPLED_ROWS = 256, 2048
_CALLS_PER_ROW, _FEWEST_WALKS, _MOST_WALKS = 224, 2, 64  # A walk is an order and its reverse.
_CALLS_AT_ONCE, _CENTRING_CALLS = 1 << 14, 1 << 16


def reference_rows(x: np.ndarray) -> Tensor:
    """Return made-up rows that have the quantiles and the rank correlations of x.

    This is Iman and Conover's method. No real row is copied, so a model file gives nobody's record
    away.
    """
    x, generator = x[:_SAMPLED_ROWS], np.random.default_rng(0)
    ranks = x.argsort(0, kind="stable").argsort(0)
    scores = special.ndtri((ranks + 0.5) / len(x))
    # Orthogonal mixtures keep the columns' correlations better than independent ones do.
    shape = _REFERENCE_ROWS, min(*x.shape, _REFERENCE_ROWS)
    drawn = np.linalg.qr(generator.normal(size=shape))[0] @ np.linalg.qr(scores, "r")[: shape[1]]
    quantiles = ((drawn.argsort(0).argsort(0) + 0.5) / _REFERENCE_ROWS * len(x)).astype(int)
    return torch.from_numpy(np.take_along_axis(np.sort(x, 0), quantiles, 0))


def part_names(predictor: Predictor, columns: Sequence[Column]) -> list[tuple[int, str]]:
    """Return the column and the name of each part that gets a contribution."""
    cycles = predictor.encoder.layout.cycles
    split = {column for column, _ in cycles}
    names = [(i, f"{c.name} (trend)" if i in split else c.name) for i, c in enumerate(columns)]
    return names + [(i, f"{columns[i].name} ({CYCLES[period]})") for i, period in cycles]


def _balanced(rows: np.ndarray, count: int) -> np.ndarray:
    """Return `count` of the rows, chosen in turn to keep each column's ranks in balance."""
    ranks = rows.argsort(0).argsort(0) / len(rows) - 0.5
    features = np.hstack([ranks, 4 * np.square(ranks)])
    features -= features.mean(0)
    chosen, total, costs = [], np.zeros(features.shape[1]), np.square(features).sum(1)
    for _ in range(count):
        chosen.append(best := int((costs + 2 * features @ total).argmin()))
        total, costs[best] = total + features[best], np.inf
    return rows[chosen]


class Explainer:
    """Walks from reference rows to the row, part by part, in random orders and their reverses.

    Each step's change of the prediction is that part's, so they add up exactly. The few reference
    rows of the walks would leave each part a constant error. That is removed by centring the
    contributions on all the reference rows, over which Shapley values average zero.

    Args:
        value: A function that maps the predictor's outputs to what is explained, as (rows,
            outputs).
    """

    def __init__(self, predictor: Predictor, value: Callable[[np.ndarray], np.ndarray]) -> None:
        assert predictor.reference is not None
        self._predictor, self._value = predictor, value
        self._dates = [column for column, _ in predictor.encoder.layout.cycles]
        reference = self._with_cycles(predictor.reference.numpy())
        parts = reference.shape[1]
        walks = min(max(_CALLS_PER_ROW // max(2 * parts, 1), _FEWEST_WALKS), _MOST_WALKS)
        orders = np.random.default_rng(0).random((walks, parts)).argsort(1)
        # This holds each part's turn in each walk.
        self._places = np.concatenate([orders, parts - 1 - orders])
        self._starts = np.tile(_balanced(reference, walks), (2, 1))
        self._first = self._values(self._starts)
        most = max(_CENTRING_CALLS // max(2 * walks * parts, 1), 8)
        reference = reference if most >= len(reference) else _balanced(reference, most)
        self._offsets = self._uncentred(reference).mean(0)
        self.baseline = self._first.mean(0) + self._offsets.sum(0)

    def _with_cycles(self, x: np.ndarray) -> np.ndarray:
        """Give each cycle of a date its own copy of the column, so that the cycle can change by
        itself.
        """
        return np.hstack([x, x[:, self._dates]])

    def _predict(self, rows: Tensor) -> tuple[Tensor]:
        columns, encoder = rows.shape[1] - len(self._dates), self._predictor.encoder
        plain_columns, days = rows[:, :columns], rows[:, columns:]

        def encode(x: Tensor) -> Tensor:  # The model of blanks may have filled a date in.
            return encoder(
                x,
                days=torch.where(
                    days.isnan(),
                    x[:, self._dates]
                    * torch.where(plain_columns[:, self._dates].isnan(), 1, math.nan),
                    days,
                ),
            )

        return self._predictor.point(plain_columns, Route(encode))

    def _values(self, rows: np.ndarray) -> np.ndarray:
        return self._value(self._predictor.run(rows, self._predict)[0])

    def _uncentred(self, x: np.ndarray) -> np.ndarray:
        (walks, parts), outputs = self._places.shape, self._first.shape[1]
        is_own = self._places[:, None] < np.arange(1, parts)[:, None]
        result, step = (
            np.empty((len(x), parts, outputs)),
            max(_CALLS_AT_ONCE // max(walks * parts, 1), 1),
        )
        for start in range(0, len(x) * bool(parts), step):
            rows = x[start : start + step]
            mixed = np.where(is_own, rows[:, None, None], self._starts[:, None])
            values = np.empty((len(rows), walks, parts + 1, outputs))
            values[:, :, 0], values[:, :, -1] = self._first, self._values(rows)[:, None]
            values[:, :, 1:-1] = self._values(mixed.reshape(-1, parts)).reshape(
                len(rows), walks, parts - 1, outputs
            )
            changes = np.diff(values, axis=2)[:, np.arange(walks)[:, None], self._places]
            result[start : start + step] = changes.mean(1)
        return result

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the contributions (rows, parts, outputs), in the order of `part_names`."""
        return self._uncentred(self._with_cycles(x)) - self._offsets
