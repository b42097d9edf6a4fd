"""Activation, batch norm, mask and residual in one pass over a layer's rows, and their gradients.

A program has COLUMNS units of one sample and a chunk of `span` rows. Sums over the rows go from one
launch to the next as a value for each chunk, which every program adds up in the same order.

Tiles are (COLUMNS, ROWS) and `padded` carries no hint, so that gathers by slot and plain loads get
one layout: a thread keeps to one column, and a warp reads along a row.
"""

import triton
import triton.language as tl

from fastsb.kernels.triton._launch import loop, variants
from fastsb.kernels.triton._math import is_live, split
from fastsb.kernels.triton._stack._plan import depth_of
from fastsb.kernels.triton._stack._products import OPERANDS
from fastsb.kernels.triton._stack._units import (
    BATCH_STATS,
    LAYER_NORM,
    MOST_CHUNKS,
    PER_ROW,
    SHARED,
    activate,
    derivative,
    fixed_moments,
    gain_and_shift,
    inverse_deviation,
)
from fastsb.kernels.triton._types import Aligned, Floats, Ints, Operands

COLUMNS = tl.constexpr(32)
_TILE = {"ROWS": 32, "warps": 8}
_DTYPES = {dtype: {"operands": dtype, **_TILE} for dtype in OPERANDS.values()}
_PASSES = {key: dtype_settings | {"REDUCE": False} for key, dtype_settings in _DTYPES.items()}


@triton.jit
def _locate(
    program: tl.tensor, rows: tl.tensor, span: tl.tensor, padded: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a program's first column, chunk and sample."""
    across, rest = split(program, tl.cdiv(padded, COLUMNS))
    chunk, sample = split(rest, tl.cdiv(rows, span))
    return across * COLUMNS, chunk, sample.to(tl.int64)


@triton.jit
def _mask_tile(
    masks: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    valid: tl.tensor,
    area: tl.tensor,
    width: tl.tensor,
    flags: tl.tensor,
) -> tl.tensor:
    """Return a tile of masks: the units' own `mask`, or those of each image from the pointers
    `masks`.
    """
    tile = tl.broadcast_to(mask[:, None], valid.shape)
    if flags & PER_ROW != 0:
        tile = tl.load(masks[:, None] + (row // area).to(tl.int64) * width, valid, 0.0)
    return tile


@triton.jit
def _merge(
    partial: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    tall: tl.tensor,
    padded: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Merge the means and variances of tiles of `tall` rows, relative to the first tile's mean."""
    origin = tl.load(partial, live, 0.0)
    offsets = tl.zeros((COLUMNS, ROWS), tl.float32)
    squares = offsets
    for first in loop(0, tl.cdiv(rows, tall), ROWS):
        block = (first + tl.arange(0, ROWS)).to(tl.int64)[None, :]
        count = tl.minimum(rows - block * tall, tall).to(tl.float32)
        tile_moments, valid = partial[:, None] + block * 2 * padded, (count > 0) & live[:, None]
        offset = tl.where(valid, tl.load(tile_moments, valid, 0.0) - origin[:, None], 0.0)
        offsets += count * offset
        squares += tl.load(tile_moments + padded, valid, 0.0) + count * offset * offset
    offset = tl.sum(offsets, 1) / rows
    return origin + offset, tl.maximum(tl.sum(squares, 1) / rows - offset * offset, 0.0)


@variants(_DTYPES)
def update(
    counts: Ints,
    offset: tl.int32,
    lists: Ints,
    unit_masks: Floats,
    masks: Floats,
    gains: Floats,
    shifts: Floats,
    moments: Aligned,
    samples: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    area: tl.int32,
    width: tl.int32,
    padded: tl.int32,
    span: tl.int32,
    flags: tl.int32,
    cutoff: tl.float32,
    slope: tl.float32,
    means: Floats,
    variances: Floats,
    partial: Aligned,
    tall: tl.int32,
    out: Aligned,
    layer: tl.int32,
    pres: Aligned,
    states: Aligned,
    following: Operands,
    ROWS: tl.constexpr,
) -> None:
    """Apply the activation, the norm, the mask and the residual.

    The new states go to `following`, which is the next product's operand, or after a sample's last
    layer to `out`. If the operands are in half precision or layer-normed, `out` holds the states
    throughout.
    """
    begin, chunk, sample = _locate(tl.program_id(0) + offset, rows, span, padded)
    depth = depth_of(counts + sample, samples, layers)
    if layer < depth:
        unit, place = begin + tl.arange(0, COLUMNS), layer.to(tl.int64) * samples + sample
        source = tl.where((layer == 0) & (flags & SHARED != 0), 0, sample)
        at, mask_row = layer.to(tl.int64) * width + unit, sample * layers + layer
        mask = tl.load(unit_masks + mask_row * width + unit, unit < width, 0.0)
        live = (unit < width) & is_live(mask, cutoff)
        slot = tl.load(lists + (place * 2 + 1) * padded + unit, live, 0)
        gain, shift = gain_and_shift(gains, shifts, at, live, flags)
        mean, variance, scale = fixed_moments(means, variances, at, live, flags)
        if flags & BATCH_STATS != 0:
            parts = partial + source * tl.cdiv(rows, tall) * 2 * padded + slot
            mean, variance = _merge(parts, live, rows, tall, padded, ROWS)
            scale = inverse_deviation(variance)
        moments += place * 3 * padded
        tl.store(moments + unit, mean, live & (chunk == 0))
        tl.store(moments + padded + unit, variance, live & (chunk == 0))
        tl.store(moments + 2 * padded + unit, scale, live & (chunk == 0))
        own_masks = masks + mask_row * (rows // area) * width + unit
        line = tl.arange(0, ROWS)[None, :]
        tile = line * padded + unit[:, None]
        for first in loop(chunk * span, tl.minimum(chunk * span + span, rows), ROWS):
            valid = (first + line < rows) & (unit[:, None] < padded)
            read, written = (source * rows + first) * padded, (sample * rows + first) * padded
            state = tl.load(states + read + tile, valid, 0.0)
            on = valid & live[:, None]
            pre = tl.load(pres + read + (line * padded + slot[:, None]), on, 0.0)
            y = (activate(pre, slope, flags) - mean[:, None]) * (scale * gain)[:, None] + shift[
                :, None
            ]
            z = _mask_tile(own_masks, mask, first + line, on, area, width, flags)
            state += tl.where(on & is_live(z, cutoff), y * z, 0.0)
            last = layer + 1 == depth
            tl.store(following + written + tile, state, valid & ~last)
            if following.dtype.element_ty == tl.float32:
                valid &= last | (flags & LAYER_NORM != 0)
            tl.store(out + written + tile, state, valid)


@variants({"reduce": _TILE | {"REDUCE": True}, **_PASSES})
def backward(
    counts: Ints,
    offset: tl.int32,
    lists: Ints,
    unit_masks: Floats,
    masks: Floats,
    gains: Floats,
    shifts: Floats,
    moments: Aligned,
    samples: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    area: tl.int32,
    width: tl.int32,
    padded: tl.int32,
    span: tl.int32,
    flags: tl.int32,
    cutoff: tl.float32,
    slope: tl.float32,
    grad_states: Aligned,
    partial: Aligned,
    sums: Aligned,
    grad_masks: Floats,
    grad_pres: Operands,
    layer: tl.int32,
    pres: Aligned,
    ROWS: tl.constexpr,
    REDUCE: tl.constexpr,
) -> None:
    """Compute the gradients, in two passes.

    The pass with REDUCE sums g and g x̂ over each chunk, where x̂ is the standardised activation.
    Masks of single images weigh these sums, and get a gradient for each pixel. The second pass
    writes the gradient of the pre-activations, with zeros up to the next multiple of 16 slots.
    """
    begin, chunk, sample = _locate(tl.program_id(0) + offset, rows, span, padded)
    place, mask_row = layer.to(tl.int64) * samples + sample, sample * layers + layer
    count, chunks = tl.load(counts + place), tl.cdiv(rows, span)
    if begin < count:
        slot, line = begin + tl.arange(0, COLUMNS), tl.arange(0, ROWS)[None, :]
        unit = tl.load(lists + place * 2 * padded + slot, slot < count, 0)
        mask = tl.load(unit_masks + mask_row * width + unit)
        live = (slot < count) & is_live(mask, cutoff)
        mean = tl.load(moments + place * 3 * padded + unit, live, 0.0)
        scale = tl.load(moments + (place * 3 + 2) * padded + unit, live, 0.0)
        gain, shift = gain_and_shift(gains, shifts, layer.to(tl.int64) * width + unit, live, flags)
        if not REDUCE:
            part = tl.arange(0, MOST_CHUNKS)[None, :]
            parts = partial + (sample * chunks + part) * 2 * padded + slot[:, None]
            total = tl.sum(tl.load(parts, (part < chunks) & live[:, None], 0.0), 1)
            moment = tl.sum(tl.load(parts + padded, (part < chunks) & live[:, None], 0.0), 1)
            mask = tl.where(flags & PER_ROW != 0, 1.0, mask)
            share = tl.where(flags & BATCH_STATS != 0, tl.div_rn(1.0, rows.to(tl.float32)), 0.0)
        source = tl.where((layer == 0) & (flags & SHARED != 0), 0, sample)
        written, tile = (slot < (count + 15) // 16 * 16)[:, None], line * padded + slot[:, None]
        totals = tl.zeros((COLUMNS, ROWS), tl.float32)
        weighted = totals
        for first in loop(chunk * span, tl.minimum(chunk * span + span, rows), ROWS):
            row, start = first + line, (sample * rows + first) * padded
            on = (row < rows) & live[:, None]
            g = tl.load(grad_states + start + (line * padded + unit[:, None]), on, 0.0)
            pre = tl.load(
                pres + (source * rows + first) * padded + tile, (row < rows) & written, 0.0
            )
            normal = (activate(pre, slope, flags) - mean[:, None]) * scale[:, None]
            if flags & PER_ROW != 0:
                image = mask_row * (rows // area) + row // area
                z = tl.load(masks + image * width + unit[:, None], on, 0.0)
                if REDUCE:
                    at, y = (mask_row * rows + row) * width + unit[:, None], normal * gain[:, None]
                    tl.store(grad_masks + at, g * (y + shift[:, None]), on & is_live(z, cutoff))
                g = tl.where(is_live(z, cutoff), g * z, 0.0)
            if REDUCE:
                weighted += g * normal
            else:
                g -= (total * share)[:, None] + normal * (moment * share)[:, None]
                g *= (mask * gain * scale)[:, None] * derivative(pre, slope, flags)
                g = tl.where(on, g, 0.0)
                tl.store(grad_pres + start + tile, g, (row < rows) & written)
            totals += g
        if REDUCE:
            partial += (sample * chunks + chunk) * 2 * padded
            tl.store(partial + slot, tl.sum(totals, 1), live)
            tl.store(partial + padded + slot, tl.sum(weighted, 1), live)
        else:
            own_sums = sums + (place * chunks + chunk) * 4 * padded + unit
            tl.store(own_sums, gain * moment + shift * total, live)
            tl.store(own_sums + padded, tl.sum(totals, 1), live)
            tl.store(own_sums + 2 * padded, mask * moment, live)
            tl.store(own_sums + 3 * padded, mask * total, live)
