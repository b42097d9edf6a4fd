"""What a prediction loses with a value that training always had: a blank, or a new level.

The networks read a blank number as its column's centre, and a new level as no level. Blanking each
column of the held-out rows in turn shows how far that can be trusted, and what the column is worth.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

_FEW_BLANKS, _RANK = 10, 16
_MOST_REGRESSED, _LEAST_EXPLAINED, _RIDGE, _FARTHEST = 256, 0.5, 1e-3, 4.0


class BlankModel(nn.Module):
    """For rows of `columns` numbers and codes. Only the `watched` columns' blanks count.

    A row's only blank is filled in by a linear regression, if it is in one of the `filled` columns.
    Each blank then adds to the row's effect and variance: `effects` and `variances` have a row for
    blanks that stay, and one for those that were filled. The errors of blanks that stay are
    correlated, by `factors` factors.T, and `variances` has the rest.
    """

    watched: Tensor
    is_category: Tensor
    fills: Tensor
    centre: Tensor
    scale: Tensor
    regression: Tensor
    effects: Tensor
    variances: Tensor
    factors: Tensor

    def __init__(self, columns: int, filled: Sequence[int]) -> None:
        super().__init__()
        self.filled = [*filled]
        vectors = "watched", "is_category", "fills", "centre", "scale"
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(vectors, (columns,))
        shapes |= dict.fromkeys(("effects", "variances"), (2, columns))
        shapes |= {"regression": (columns, columns * bool(filled)), "factors": (columns, _RANK)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    @classmethod
    def for_rows(cls, x: Tensor, categories: Sequence[int], blanks: np.ndarray) -> Self:
        """`x` has some of the training rows, and `blanks` the number in each column of them all."""
        is_category = torch.zeros(columns := x.shape[1], dtype=torch.float64)
        is_category[[*categories]] = 1
        centre = x.nanmedian(0)[0].nan_to_num()
        scale = (x - centre).abs().nanmean(0).nan_to_num()
        scale = torch.where((scale > 0) & (is_category == 0), scale, torch.inf)
        watched, regression = torch.from_numpy(blanks < _FEW_BLANKS), None
        fills = torch.zeros_like(watched)
        if 1 < columns <= min(_MOST_REGRESSED, len(x) / 10):
            z = ((x - centre) / scale).nan_to_num().clamp(-(_FARTHEST**2), _FARTHEST**2)
            products = z.T @ z / len(z)
            precision = (products + _RIDGE * torch.eye(columns, dtype=torch.float64)).inverse()
            regression = (-precision / precision.diagonal()).fill_diagonal_(0)
            fills = watched & (
                precision.diagonal() * products.diagonal() > 1 / (1 - _LEAST_EXPLAINED)
            )
        own = cls(columns, fills.nonzero()[:, 0].tolist())
        own.watched, own.is_category, own.fills = watched.double(), is_category, fills.double()
        own.centre, own.scale = centre, scale
        own.regression = regression if regression is not None and own.filled else own.regression
        return own

    def blanked(self, x: Tensor, column: int) -> Tensor:
        """A copy without that column's values. A flag that training learned is not raised."""
        number = torch.nan if self.watched[column] else float(self.centre[column])
        return x.index_fill(1, torch.tensor(column), 0.0 if self.is_category[column] else number)

    def filled_in(self, x: Tensor, where: Tensor) -> Tensor:
        z = torch.where(x.isnan(), 0.0, (x - self.centre) / self.scale)
        guess = z.clamp(-(_FARTHEST**2), _FARTHEST**2) @ self.regression
        return torch.where(where, self.centre + self.scale * guess, x)

    def set_covariance(self, changes: Tensor, variances: Tensor) -> None:
        """From the changes of the prediction (columns, rows) that the blanks which stay cause."""
        changes = (changes - changes.mean(1, keepdim=True)) * self.watched[:, None]
        changes *= (variances.sqrt() / changes.norm(dim=1).clamp(min=1e-30))[:, None]
        axes, sizes, _ = torch.linalg.svd(changes, full_matrices=False)
        self.factors[:, : len(sizes)] = (axes * sizes)[:, :_RANK]
        self.variances[0] = (variances - self.factors.square().sum(1)).clamp(min=0)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows for the encoder, and each one's effect and variance."""
        blank = (x.isnan() | ((x == 0) & (self.is_category > 0))).double() * self.watched
        alone = blank * self.fills * (blank.sum(1, keepdim=True) == 1).double()
        both = torch.cat([blank - alone, alone], 1)
        effect, variance = ((both * v.flatten()).sum(1) for v in (self.effects, self.variances))
        variance = variance + ((blank - alone) @ self.factors).square().sum(1)
        return self.filled_in(x, alone > 0) if self.filled else x, effect, variance
