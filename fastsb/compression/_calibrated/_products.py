"""Products of batches of matrices, on the fastest kernels that there are for one large matrix."""

import torch
from torch import Tensor

from fastsb.functional import linear

_BLOCK = 512


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right.mT for (groups, m, k) and (groups, n, k)."""
    if len(left) > 1:
        return left @ right.mT
    return linear(left[0].contiguous(), right[0].contiguous())[None]


def add_squares(total: Tensor, rows: Tensor) -> None:
    """Add the lower triangle of rows.mT @ rows to `total`, and whatever is near the diagonal."""
    columns = rows.mT.contiguous()
    for start in range(0, columns.shape[1], _BLOCK):
        stop = start + _BLOCK
        total[:, start:stop, :stop] += times_transposed(columns[:, start:stop], columns[:, :stop])


def symmetric(lower: Tensor) -> Tensor:
    return lower.tril() + torch.tril(lower, -1).mT
