"""Layer norm of a layer's input, over the units and without a gain or a shift.

    n = (h - mean h) r,  r = 1 / std h,  dh = r (dn - mean dn - n mean(dn n)).

A program has ROWS rows of one sample, and leaves at once if the layer has no live unit there.
`scales` is r, (layers, S, rows).
"""

import triton.language as tl

from fastsb.kernels.triton._launch import loop, variants
from fastsb.kernels.triton._math import split
from fastsb.kernels.triton._stack._products import OPERANDS
from fastsb.kernels.triton._stack._units import inverse_deviation
from fastsb.kernels.triton._types import Aligned, Floats, Ints, Operands, Padded

_COLUMNS = tl.constexpr(32)
_DTYPES = {dtype: {"operands": dtype, "ROWS": 32} for dtype in OPERANDS.values()}


@variants(_DTYPES)
def forward(
    counts: Ints,
    offset: tl.int32,
    scales: Floats,
    samples: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    padded: Padded,
    layer: tl.int32,
    states: Aligned,
    normed: Operands,
    ROWS: tl.constexpr,
) -> None:
    block, sample = split(tl.program_id(0) + offset, tl.cdiv(rows, ROWS))
    place = layer.to(tl.int64) * samples + sample
    if tl.load(counts + place) > 0:
        row, step = block * ROWS + tl.arange(0, ROWS), tl.arange(0, _COLUMNS)[None, :]
        tile = (sample.to(tl.int64) * rows + row[:, None]) * padded + step
        inside, count = (row < rows)[:, None], width.to(tl.float32)
        totals = tl.zeros((ROWS, _COLUMNS), tl.float32)
        squares = totals
        for first in loop(0, width, _COLUMNS):
            totals += tl.load(states + tile + first, inside & (step < width - first), 0.0)
        mean = tl.div_rn(tl.sum(totals, 1), count)[:, None]
        for first in loop(0, width, _COLUMNS):
            valid = inside & (step < width - first)
            centred = tl.where(valid, tl.load(states + tile + first, valid, 0.0) - mean, 0.0)
            squares += centred * centred
        scale = inverse_deviation(tl.sum(squares, 1) / count)
        tl.store(scales + place * rows + row, scale, row < rows)
        for first in loop(0, padded, _COLUMNS):
            valid = inside & (step < width - first)
            n = (tl.load(states + tile + first, valid, 0.0) - mean) * scale[:, None]
            tl.store(
                normed + tile + first, tl.where(valid, n, 0.0), inside & (step < padded - first)
            )


@variants(_DTYPES)
def backward(
    counts: Ints,
    offset: tl.int32,
    scales: Floats,
    grad_normed: Aligned,
    samples: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    padded: Padded,
    layer: tl.int32,
    normed: Operands,
    grad_states: Aligned,
    ROWS: tl.constexpr,
) -> None:
    """Add dh to `grad_states`, and clear dn for the next layer's product to add to."""
    block, sample = split(tl.program_id(0) + offset, tl.cdiv(rows, ROWS))
    place = layer.to(tl.int64) * samples + sample
    if tl.load(counts + place) > 0:
        row, step = block * ROWS + tl.arange(0, ROWS), tl.arange(0, _COLUMNS)[None, :]
        tile = (sample.to(tl.int64) * rows + row[:, None]) * padded + step
        inside, count = (row < rows)[:, None], width.to(tl.float32)
        totals = tl.zeros((ROWS, _COLUMNS), tl.float32)
        tilts = totals
        for first in loop(0, width, _COLUMNS):
            valid = inside & (step < width - first)
            d = tl.load(grad_normed + tile + first, valid, 0.0)
            totals += d
            tilts += d * tl.load(normed + tile + first, valid, 0.0).to(tl.float32)
        mean = tl.div_rn(tl.sum(totals, 1), count)[:, None]
        tilt = tl.div_rn(tl.sum(tilts, 1), count)[:, None]
        scale = tl.load(scales + place * rows + row, row < rows, 0.0)[:, None]
        for first in loop(0, width, _COLUMNS):
            at, valid = tile + first, inside & (step < width - first)
            d = tl.load(grad_normed + at, valid, 0.0) - mean
            d -= tilt * tl.load(normed + at, valid, 0.0).to(tl.float32)
            total = tl.load(grad_states + at, valid, 0.0) + d * scale
            # Another thread may hold the same value, and must have read it first.
            tl.debug_barrier()
            tl.store(grad_states + at, total, valid)
            tl.store(grad_normed + at, 0.0, valid)
