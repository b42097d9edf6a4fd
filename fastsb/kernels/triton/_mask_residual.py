"""The mask and residual around a user's block, on (outer, units x inner) in tiles."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels._types import MaskOptions
from fastsb.kernels.triton._launch import Floats, ceil_div, kernel, sized
from fastsb.kernels.triton._math import is_live, split

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(64)


@triton.jit
def _tile(
    masks: tl.tensor, rows: tl.tensor, columns: tl.tensor, inner: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    across, block = split(tl.program_id(0).to(tl.int64), tl.cdiv(columns, _COLUMNS))
    row = (block * _ROWS + tl.arange(0, _ROWS))[:, None]
    column = across * _COLUMNS + tl.arange(0, _COLUMNS)
    mask = tl.load(masks + column // inner, column < columns, 0.0)[None, :]
    valid = (row < rows) & (column[None, :] < columns)
    return row * columns + column[None, :], valid, mask, block, column


@kernel()
def _forward(
    y: Floats,
    masks: Floats,
    rows: tl.int64,
    columns: tl.int64,
    inner: tl.int64,
    cutoff: tl.float32,
    h: Floats,
    out: Floats,
) -> None:
    at, valid, mask, _, _ = _tile(masks, rows, columns, inner)
    live = is_live(mask, cutoff)
    term = tl.where(live, tl.load(y + at, valid & live, 0.0) * mask, 0.0)
    tl.store(out + at, tl.load(h + at, valid, 0.0) + term, valid)


@kernel()
def _backward(
    y: Floats,
    masks: Floats,
    rows: tl.int64,
    columns: tl.int64,
    inner: tl.int64,
    cutoff: tl.float32,
    grad: Floats,
    grad_y: Floats,
    parts: Floats,
) -> None:
    at, valid, mask, block, column = _tile(masks, rows, columns, inner)
    live = valid & is_live(mask, cutoff)
    g = tl.load(grad + at, live, 0.0)
    tl.store(grad_y + at, g * mask, valid)
    total = tl.sum(g * tl.load(y + at, live, 0.0), 0)
    tl.store(parts + block * columns + column, total, column < columns)


def _arguments(y: Tensor, mask: Tensor, options: MaskOptions) -> tuple[int, tuple[int, ...], tuple]:
    """The programs, the shape of the mask's partial gradients, and the leading arguments."""
    axis, cutoff = options
    rows, units, inner = math.prod(y.shape[:axis]), y.shape[axis], math.prod(y.shape[axis + 1 :])
    blocks = ceil_div(rows, _ROWS.value)
    arguments = y.contiguous(), sized(mask, units), rows, units * inner, inner, cutoff
    return blocks * ceil_div(units * inner, _COLUMNS.value), (blocks, units, inner), arguments


def mask_residual(y: Tensor, mask: Tensor, h: Tensor, options: MaskOptions) -> Tensor:
    (programs, _, arguments), out = _arguments(y, mask, options), y.new_empty(y.shape)
    _forward(programs, *arguments, sized(h, y.numel()), out)
    return out


def mask_residual_backward(
    grad: Tensor, y: Tensor, mask: Tensor, h: Tensor, options: MaskOptions
) -> tuple[Tensor, Tensor, Tensor]:
    programs, shape, arguments = _arguments(y, mask, options)
    grad_y, parts = y.new_empty(y.shape), y.new_empty(shape)
    _backward(programs, *arguments, sized(grad, y.numel()), grad_y, parts)
    return grad_y, parts.sum((0, 2)), grad
