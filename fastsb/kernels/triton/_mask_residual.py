"""The mask and residual around a user's block, on (outer, units x inner) in tiles."""

import math

import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import by_name, ceil_div
from fastsb.kernels.triton._launch import PASSES, variants
from fastsb.kernels.triton._math import is_live, split
from fastsb.kernels.triton._types import Floats

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(64)


@variants(PASSES)
def _apply(
    y: Floats,
    mask: Floats,
    h: Floats,  # In the backward pass, this is the output's gradient.
    rows: tl.int64,
    columns: tl.int64,
    inner: tl.int64,
    cutoff: tl.float32,
    out: Floats,  # In the backward pass, this is the gradient of y.
    grad_mask: Floats,
    BACKWARD: tl.constexpr,
) -> None:
    across, block = split(tl.program_id(0).to(tl.int64), tl.cdiv(columns, _COLUMNS))
    row = (block * _ROWS + tl.arange(0, _ROWS))[:, None]
    column = across * _COLUMNS + tl.arange(0, _COLUMNS)
    z = tl.load(mask + column // inner, column < columns, 0.0)[None, :]
    at, valid = row * columns + column[None, :], (row < rows) & (column[None, :] < columns)
    live = valid & is_live(z, cutoff)
    value = tl.load(y + at, live, 0.0)
    if BACKWARD:
        g = tl.load(h + at, live, 0.0)
        tl.store(out + at, g * z, valid)
        tl.store(grad_mask + block * columns + column, tl.sum(g * value, 0), column < columns)
    else:
        tl.store(out + at, tl.load(h + at, valid, 0.0) + tl.where(live, value * z, 0.0), valid)


def _launch(name: str, args: arguments.MaskResidual) -> tuple[Tensor, Tensor]:
    shape, axis, size = args.y.shape, args.axis, args.y.numel()
    rows, units, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    blocks, shared = ceil_div(rows, _ROWS.value), by_name(args, y=size, h=size, mask=units)
    shared |= {"rows": rows, "columns": units * inner, "inner": inner}
    out, parts = args.y.new_empty(shape), args.y.new_empty(blocks, units, inner)
    programs = blocks * ceil_div(units * inner, _COLUMNS.value)
    _apply[name](programs, shared=shared, out=out, grad_mask=parts)
    return out, parts


def mask_residual(args: arguments.MaskResidual) -> Tensor:
    return _launch("forward", args)[0]


def mask_residual_backward(args: arguments.MaskResidual, grad: Tensor) -> tuple[Tensor, ...]:
    grad_y, parts = _launch("backward", args._replace(h=grad))
    return grad_y, parts.sum((0, 2)), grad
