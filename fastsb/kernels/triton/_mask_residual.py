"""The mask and residual around a user's block, on (outer, units x inner) in tiles."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._launch import by_name, ceil_div, kernel
from fastsb.kernels.triton._math import is_live, split
from fastsb.kernels.triton._types import Floats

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
    mask: Floats,
    rows: tl.int64,
    columns: tl.int64,
    inner: tl.int64,
    cutoff: tl.float32,
    h: Floats,
    out: Floats,
) -> None:
    at, valid, mask, _, _ = _tile(mask, rows, columns, inner)
    live = is_live(mask, cutoff)
    term = tl.where(live, tl.load(y + at, valid & live, 0.0) * mask, 0.0)
    tl.store(out + at, tl.load(h + at, valid, 0.0) + term, valid)


@kernel()
def _backward(
    y: Floats,
    mask: Floats,
    rows: tl.int64,
    columns: tl.int64,
    inner: tl.int64,
    cutoff: tl.float32,
    grad: Floats,
    grad_y: Floats,
    parts: Floats,
) -> None:
    at, valid, mask, block, column = _tile(mask, rows, columns, inner)
    live = valid & is_live(mask, cutoff)
    g = tl.load(grad + at, live, 0.0)
    tl.store(grad_y + at, g * mask, valid)
    total = tl.sum(g * tl.load(y + at, live, 0.0), 0)
    tl.store(parts + block * columns + column, total, column < columns)


def _grid(args: arguments.MaskResidual) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """The programs, the shape of the mask's partial gradients, and what both kernels take."""
    shape, axis = args.y.shape, args.axis
    rows, units, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    blocks, shared = (
        ceil_div(rows, _ROWS.value),
        by_name(args, y=shape.numel(), h=shape.numel(), mask=units),
    )
    shared |= {"rows": rows, "columns": units * inner, "inner": inner}
    return blocks * ceil_div(units * inner, _COLUMNS.value), (blocks, units, inner), shared


def mask_residual(args: arguments.MaskResidual) -> Tensor:
    (programs, _, shared), out = _grid(args), args.y.new_empty(args.y.shape)
    _forward(programs, shared=shared, out=out)
    return out


def mask_residual_backward(args: arguments.MaskResidual, grad: Tensor) -> tuple[Tensor, ...]:
    programs, shape, shared = _grid(args._replace(h=grad))  # which is read in the place of h
    grad_y, parts = grad.new_empty(args.y.shape), grad.new_empty(shape)
    _backward(programs, shared=shared, grad=shared["h"], grad_y=grad_y, parts=parts)
    return grad_y, parts.sum((0, 2)), grad
