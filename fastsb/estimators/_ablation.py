"""Blanks each column of the held-out rows in turn, for the `BlankModel` and the importances."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsb.estimators._blanks import BlankModel
from fastsb.estimators._cross_fitting import CrossFitter

_CELLS, _CELLS_A_SECOND, _FEWEST_ROWS = 20_000, 10_000, 200


class Finding(NamedTuple):
    """The effect of blanking one column: the rise of the loss, and the column's entries in the
    `BlankModel`.
    """

    rise: float
    effect: float
    variance: float = 0.0
    changes: Tensor | None = None


def count_rows(fitter: CrossFitter) -> int:
    cells = min(_CELLS, _CELLS_A_SECOND * fitter.options.seconds_left)
    rows = max(int(cells / max(fitter.first_rows.shape[1], 1)), _FEWEST_ROWS)
    return min(rows, len(fitter.first_rows))


def _count_blanks(fitter: CrossFitter) -> np.ndarray:
    layout, counts = fitter.encoder.layout, np.zeros(fitter.first_rows.shape[1])
    counts[[*layout.with_missing]] = fitter.x[:, len(layout.bins) : layout.dense].sum(0)
    counts[[*layout.categories]] = (fitter.x[:, layout.dense + len(layout.bins) :] == 0).sum(0)
    return counts


def _findings(
    blanks: BlankModel, x: Tensor, measure: Callable[[Tensor], Finding]
) -> Iterator[tuple[int, int, Finding]]:
    for column in range(x.shape[1]):
        yield 0, column, measure(blanks.without(x, column))
        if column in blanks.redundant:
            blanked = x.index_fill(1, torch.tensor(column), torch.nan)
            yield 1, column, measure(blanks.filled_in(blanked))


def ablate(
    fitter: CrossFitter, x: Tensor, measure: Callable[[Tensor], Finding]
) -> tuple[BlankModel, list[float]]:
    """Return the model of blanks, and each column's share of the rises of the loss on the
    rows `x`.
    """
    categories = fitter.encoder.layout.categories
    blanks = BlankModel.for_rows(fitter.first_rows, categories, _count_blanks(fitter))
    rises, changes = np.zeros(x.shape[1]), []
    for filled, column, finding in _findings(blanks, x, measure):
        blanks.effects[filled, column], blanks.variances[filled, column] = finding[1:3]
        if not filled:
            rises[column] = max(finding.rise, 0) / blanks.repeats(column)
            changes += [] if finding.changes is None else [finding.changes]
    if changes:
        blanks.set_covariance(torch.stack(changes), blanks.variances[0].clone())
    return blanks, (rises / (rises.sum() or 1)).tolist()
