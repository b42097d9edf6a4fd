"""Outputs for each token or pixel, which the likelihoods treat as so many further rows."""

import torch
from torch import Tensor

from fastsb import _checks

IGNORED = -100  # This label marks a position that does not count, as in torch's losses.


def class_axis(rank: int, class_dim: int | None) -> int:
    """Return the axis of the classes in outputs of this rank, counted from the end.

    By default they are the last of (B, tokens, classes), and the first of (B, classes, H, W).
    """
    return (class_dim if class_dim is not None else 1 if rank > 3 else -1) % rank - rank


def shaped_like_outputs(
    name: str, y: Tensor, row_shape: tuple[int, ...], *, exactly: bool = False
) -> Tensor:
    """Return targets for outputs whose rows have this shape. They may lack an axis of length one.

    Unless `exactly`, the numbers of tokens or pixels may differ, as they do from batch to batch.
    """
    if y.dim() == len(row_shape) and (y.dim() == 1 or 1 in (row_shape[0], row_shape[-1])):
        y = y[..., None] if row_shape[-1] == 1 else y[:, None]
    if exactly or len(row_shape) == 1 or y.dim() != 1 + len(row_shape):
        _checks.shape(name, y, "(rows, the model's outputs)", (len(y), *row_shape))
    return y


def as_rows(draws: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Turn draws (S, B, ..., outputs) into (S, N, outputs), and their targets likewise."""
    return draws.flatten(1, -2), y.flatten(0, draws.dim() - 3)


def row_means(values: Tensor, counts: Tensor | None = None) -> Tensor:
    """Return each row's mean (B,) over its positions, or over those where `counts` holds."""
    if counts is None:
        return values.flatten(1).mean(1)
    return torch.where(counts, values, 0).flatten(1).sum(1) / counts.flatten(1).sum(1).clamp(min=1)
