"""Tells whether two computations give the same outputs, apart from rounding."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastsb.nn import Inputs, call, row_outputs, row_tensors


@torch.no_grad()
def outputs_of(model: Callable[..., object], x: Inputs) -> list[Tensor]:
    """Return every tensor with rows that the model returns."""
    return row_tensors(row_outputs(call(model, x)))


def row_gap(got: Tensor, expected: Tensor, *, every_row: bool = False) -> float:
    """Return the largest difference within the median row, or within `every_row`.

    Rounding may change the winner of a close competition in any one row.
    """
    if got.shape != expected.shape:
        return math.inf
    if not got.numel():
        return 0.0
    gaps = (got.double() - expected.double()).abs().nan_to_num(math.inf, math.inf)
    gaps = gaps.masked_fill((got == expected) | expected.isnan(), 0).reshape(len(gaps), -1).amax(1)
    return float(gaps.max() if every_row else gaps.median())


def disagreement(
    got: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: float = 1e-3,
    *,
    every_row: bool = False,
) -> float:
    """Return the first `row_gap` above `tolerance` times its output's largest value, or else 0."""
    if len(got) != len(expected):
        return math.inf
    for ours, theirs in zip(got, expected, strict=True):
        size = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0.0
        if (gap := row_gap(ours, theirs, every_row=every_row)) > tolerance * size:
            return gap
    return 0.0
