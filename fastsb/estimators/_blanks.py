"""What a prediction loses with a value that training always had: a blank, or a new level.

The networks read a blank number as its column's centre, and a new level as no level. That would
be a row unlike any other where columns nearly repeat each other, so such a `redundant` column is
filled in from the rest. `_ablation` measures on held-out rows what is lost either way.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

_FEW_BLANKS, _RANK, _ITERATIONS = 10, 16, 20
_MOST_REGRESSED, _LEAST_EXPLAINED, _RIDGE, _FARTHEST, _TINY = 256, 0.8, 1e-4, 30.0, 1e-30


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return zero for 0 / 0. ONNX's optimiser would drop a tiny number added to the denominator."""
    return torch.where(denominator > 0, numerator / denominator, 0)


class BlankModel(nn.Module):
    """Models the error that blank inputs add to a prediction. Only the `watched` columns count.

    Each blank adds to its row's effect and variance. `effects` and `variances` have one row for a
    column whose information is lost, and one for a redundant column that was filled in. The errors
    of the first kind have the covariance `factors @ factors.T`, and `variances` holds the
    remainder. The sum is then corrected by the entry of `by_count` for the row's number of blanks.
    """

    watched: Tensor
    is_category: Tensor
    is_redundant: Tensor
    centre: Tensor
    scale: Tensor
    correlation: Tensor
    precision: Tensor
    effects: Tensor
    variances: Tensor
    factors: Tensor
    by_count: Tensor

    def __init__(self, columns: int, redundant: Sequence[int]) -> None:
        super().__init__()
        self.redundant = [*redundant]
        vectors = "watched", "is_category", "is_redundant", "centre", "scale"
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(vectors, (columns,))
        shapes |= dict.fromkeys(("effects", "variances"), (2, columns))
        shapes |= dict.fromkeys(("correlation", "precision"), (columns * bool(redundant),) * 2)
        for name, shape in (shapes | {"factors": (columns, _RANK)}).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("by_count", torch.ones(columns + 1, dtype=torch.float64))

    @classmethod
    def for_rows(cls, x: Tensor, categories: Sequence[int], blanks: np.ndarray) -> Self:
        """Return a model without effects.

        `x` holds some training rows, and `blanks` counts each column's blanks in all of them.
        """
        is_category = torch.zeros(columns := x.shape[1], dtype=torch.float64)
        is_category[[*categories]] = 1
        centre, watched = x.nanmean(0).nan_to_num(), torch.from_numpy(blanks < _FEW_BLANKS).double()
        scale = (x - centre).square().nanmean(0).sqrt()
        scale = torch.where((scale > 0) & (is_category == 0), scale, torch.inf)
        blank_model = cls(columns, [])
        if 1 < columns <= min(_MOST_REGRESSED, len(x) / 10):
            z = ((x - centre) / scale).nan_to_num()
            correlation = (z.T @ z / len(z)).fill_diagonal_(1 + _RIDGE)
            precision = correlation.inverse().contiguous()
            redundant = watched * (1 - 1 / precision.diagonal() > _LEAST_EXPLAINED)
            if redundant.any():
                blank_model = cls(columns, redundant.nonzero()[:, 0].tolist())
                blank_model.is_redundant, blank_model.correlation, blank_model.precision = (
                    redundant,
                    correlation,
                    precision,
                )
        blank_model.watched, blank_model.is_category, blank_model.centre, blank_model.scale = (
            watched,
            is_category,
            centre,
            scale,
        )
        return blank_model

    def _standardised(self, x: Tensor) -> Tensor:
        z = torch.where(x.isnan(), 0.0, (x - self.centre) / self.scale)
        return z.clamp(-_FARTHEST, _FARTHEST)

    def without(self, x: Tensor, column: int) -> Tensor:
        """Return a copy of x that holds no information from that column.

        It does not set a missing-value flag that training learned.
        """
        if column in self.redundant:
            along = self._standardised(x)[:, column, None] * self.correlation[column]
            return torch.where(self.is_redundant > 0, x - self.scale * along, x)
        number = torch.nan if self.watched[column] else float(self.centre[column])
        return x.index_fill(1, torch.tensor(column), 0.0 if self.is_category[column] else number)

    def with_random_blanks(self, x: Tensor, count: int) -> Tensor:
        """Return a copy of x in which each row has lost `count` of its watched values."""
        draws = torch.rand(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(count))
        chosen = (draws + self.watched).topk(count).indices
        return x.scatter(
            1, chosen, torch.where(self.is_category > 0, 0, torch.nan).double()[chosen]
        )

    def repeats(self, column: int) -> float:
        """Return how many columns carry the same information as this one."""
        if column not in self.redundant:
            return 1.0
        return float(self.correlation[column].square() @ self.is_redundant)

    def filled_in(self, x: Tensor) -> Tensor:
        """Give the blanks of redundant columns their Gaussian conditional mean. Conjugate gradients
        solve P_bb z_b = -P_bo z_o, for the blanks b and the others o, as ONNX has no solver.
        """
        blank = x.isnan().double()
        step = residual = -(self._standardised(x) @ self.precision) * blank
        guess, size = torch.zeros_like(x), residual.square().sum(1, keepdim=True)
        for _ in range(min(_ITERATIONS, len(self.precision))):
            product = (step @ self.precision) * blank
            rate = _ratio(size, (step * product).sum(1, keepdim=True))
            guess, residual = guess + rate * step, residual - rate * product
            before, size = size, residual.square().sum(1, keepdim=True)
            step = residual + _ratio(size, before) * step
        return torch.where(blank * self.is_redundant > 0, self.centre + self.scale * guess, x)

    def set_covariance(self, changes: Tensor, variances: Tensor) -> None:
        """Set the errors' covariance from the changes of the prediction (columns, rows) when each
        column is blanked.
        """
        changes = (changes - changes.mean(1, keepdim=True)) * self.watched[:, None]
        changes *= (variances.sqrt() / changes.norm(dim=1).clamp(min=_TINY))[:, None]
        axes, sizes, _ = torch.linalg.svd(changes, full_matrices=False)
        self.factors[:, : len(sizes)] = (axes * sizes)[:, :_RANK]
        self.variances[0] = (variances - self.factors.square().sum(1)).clamp(min=0)

    def _lost(self, blank: Tensor, missing: Tensor) -> Tensor:
        """Return the share of each column's effect that is lost.

        For a redundant one, that is the share of its regression that rests on other blanks, divided
        among the blanks that repeat it.
        """
        identity = torch.eye(len(self.precision), dtype=torch.float64)
        diagonal = (self.precision * identity).sum(0)
        parts = -self.precision * (1 - identity) * self.correlation / (diagonal - 1).clamp(min=1)
        shared = ((missing * self.is_redundant) @ self.correlation.square()).clamp(min=1)
        return blank * torch.where(self.is_redundant > 0, (missing @ parts).clamp(0, 1) / shared, 1)

    def are_in(self, x: Tensor) -> bool:
        """Return whether any of the rows has a blank that counts."""
        values, is_category = x.numpy(), self.is_category.numpy() > 0
        is_blank = np.isnan(values).any(0) | (is_category & ~values.all(0))
        return bool(self.watched.numpy()[is_blank].any())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows for the encoder, and the effect and the variance that each row's blanks
        add.
        """
        lost = blank = (x.isnan() | ((x == 0) & (self.is_category > 0))).double() * self.watched
        if self.redundant:
            x, lost = self.filled_in(x), self._lost(blank, x.isnan().double())
        effect = (lost * self.effects[0] + blank * self.effects[1]).sum(1)
        variance = (lost.square() * self.variances[0] + blank * self.variances[1]).sum(1)
        variance = variance + (lost @ self.factors).square().sum(1)
        return x, effect, variance * self.by_count[blank.sum(1).long()]
