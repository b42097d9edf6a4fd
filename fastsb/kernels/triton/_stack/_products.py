"""The three products of a layer, over its live units: convolutions as implicit matrix products.

States are row-major, (S, rows, padded), where a row is a pixel. Pre-activations and their gradients
have the same shape, with a column for each slot of the plan. Weights are packed as
(L, padded, taps, padded); for float32 without TF32, the forward pass takes them with the unit last,
as (L, taps, padded, padded), so that the threads meet no bank conflicts. A filter has `taps / size`
lines of `size` taps.
"""

import torch
import triton
import triton.language as tl

from fastsb.kernels.triton._launch import kernel, loop, variants
from fastsb.kernels.triton._math import add_product, split
from fastsb.kernels.triton._stack._units import BATCH_STATS, BIAS, activate
from fastsb.kernels.triton._types import Aligned, Floats, Ints, Operands, Padded

OPERANDS = {
    "ieee": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def _tiles(**shapes: tuple[int, int, int, int, int]) -> dict[str, dict[str, object]]:
    """Return the settings of each variant, which multiplies a TALL x DEEP tile by a DEEP x WIDE one
    with the given numbers of warps and stages.
    """
    keys = "TALL", "WIDE", "DEEP", "warps", "stages"
    return {
        name: dict(zip(keys, shapes.get(name, shapes["half"]), strict=True))
        | {"operands": dtype, "PRECISION": "ieee" if name == "ieee" else "tf32"}
        for name, dtype in OPERANDS.items()
    }


@triton.jit
def _within(y: tl.tensor, x: tl.tensor, lines: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    return (y >= 0) & (y < lines) & (x >= 0) & (x < pixels)


@variants(_tiles(ieee=(32, 64, 32, 4, 4), tf32=(128, 32, 32, 4, 3), half=(128, 64, 64, 4, 3)))
def product(
    counts: Ints,
    offset: tl.int32,
    lists: Ints,
    samples: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    size: tl.int32,
    taps: tl.int32,
    padded: Padded,
    weights: Operands,
    biases: Floats,
    partial: Aligned,
    width: tl.int32,
    flags: tl.int32,
    slope: tl.float32,
    layer: tl.int32,
    states: Operands,
    pres: Aligned,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute the pre-activations, and the activations' mean and squared deviations in each
    tile.
    """
    blocks = tl.cdiv(rows, TALL)
    across, rest = split(tl.program_id(0) + offset, tl.cdiv(padded, WIDE))
    block, sample = split(rest, blocks)
    place = layer.to(tl.int64) * samples + sample
    count = tl.load(counts + place)
    if across * WIDE < count:
        slot, line, step = (
            across * WIDE + tl.arange(0, WIDE),
            tl.arange(0, TALL),
            tl.arange(0, DEEP),
        )
        live, row = slot < count, block * TALL + line
        unit = tl.load(lists + place * 2 * padded + slot, live, 0).to(tl.int64)
        y, x = tl.where(row < rows, row // pixels % lines, -size), row % pixels
        start = (sample.to(tl.int64) * rows + block * TALL) * padded
        state_tile = states + start + line[:, None] * padded + step[None, :]
        weight_tile = weights + layer.to(tl.int64) * padded * taps * padded
        if PRECISION == "ieee":
            weight_tile += unit[:, None] + step[None, :] * padded
        else:
            weight_tile += unit[:, None] * taps * padded + step[None, :]
        total, depth = tl.zeros((TALL, WIDE), tl.float32), tl.cdiv(padded, DEEP)
        for i in loop(0, taps * depth):
            tap, first = i // depth, i % depth * DEEP
            dy, dx = tap // size - taps // size // 2, tap % size - size // 2
            more, inside = step < padded - first, _within(y + dy, x + dx, lines, pixels)
            shift = (dy * pixels + dx).to(tl.int64) * padded + first
            left = tl.load(state_tile + shift, inside[:, None] & more[None, :], 0.0)
            shift = (tap * padded + first).to(tl.int64)
            if PRECISION == "ieee":
                shift *= padded
            right = tl.load(weight_tile + shift, live[:, None] & more[None, :], 0.0)
            total = add_product(total, left, tl.trans(right), PRECISION)
        bias = tl.load(biases + layer.to(tl.int64) * width + unit, live & (flags & BIAS != 0), 0.0)
        total += bias[None, :]
        valid = (row < rows)[:, None] & (slot < (count + 15) // 16 * 16)[None, :]
        tl.store(pres + start + line[:, None] * padded + slot[None, :], total, valid)
        if flags & BATCH_STATS != 0:
            total = tl.where(valid, activate(total, slope, flags), 0.0)
            mean = tl.div_rn(tl.sum(total, 0), tl.minimum(rows - block * TALL, TALL).to(tl.float32))
            total = tl.where(valid, total - mean[None, :], 0.0)
            partial += (sample.to(tl.int64) * blocks + block) * 2 * padded
            tl.store(partial + slot, mean, live)
            tl.store(partial + padded + slot, tl.sum(total * total, 0), live)


# Hopper's warp-group instructions need four warps, and in TF32 they need both gradients' right
# operand transposed. That operand passes through the registers anyway, to be rounded.
@variants(_tiles(ieee=(32, 32, 32, 4, 5), tf32=(128, 64, 16, 4, 7), half=(128, 64, 32, 4, 5)))
def input_gradient(
    counts: Ints,
    offset: tl.int32,
    lists: Ints,
    samples: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    size: tl.int32,
    taps: tl.int32,
    padded: Padded,
    weights: Operands,
    layer: tl.int32,
    grad_pres: Operands,
    grad_states: Aligned,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Add what flows through the layer to the gradient of the states."""
    across, rest = split(tl.program_id(0) + offset, tl.cdiv(padded, WIDE))
    block, sample = split(rest, tl.cdiv(rows, TALL))
    place = layer.to(tl.int64) * samples + sample
    count = tl.load(counts + place)
    if count > 0:
        column = (across * WIDE + tl.arange(0, WIDE))[None, :]
        line, step = tl.arange(0, TALL), tl.arange(0, DEEP)
        row, written = block * TALL + line, (count + 15) // 16 * 16
        y, x = tl.where(row < rows, row // pixels % lines, -size), row % pixels
        start = (sample.to(tl.int64) * rows + block * TALL) * padded
        grad_pre_tile = grad_pres + start + line[:, None] * padded + step[None, :]
        weight_tile = weights + layer.to(tl.int64) * padded * taps * padded + column
        lists += place * 2 * padded
        total = tl.zeros((TALL, WIDE), tl.float32)
        for i in loop(0, taps * tl.cdiv(count, DEEP)):
            tap, first = i % taps, i // taps * DEEP
            dy, dx = taps // size // 2 - tap // size, size // 2 - tap % size
            inside, live = _within(y + dy, x + dx, lines, pixels), step < count - first
            shift = (dy * pixels + dx).to(tl.int64) * padded + first
            left = tl.load(
                grad_pre_tile + shift, inside[:, None] & (step < written - first)[None, :], 0.0
            )
            unit = tl.load(lists + first + step, live, 0).to(tl.int64)[:, None]
            unit_weights = weight_tile + (unit * taps + tap) * padded
            right = tl.load(unit_weights, live[:, None] & (column < padded), 0.0)
            total = add_product(total, left, right, PRECISION)
        grad_state_tile = grad_states + start + line[:, None] * padded + column
        valid = (row < rows)[:, None] & (column < padded)
        tl.store(grad_state_tile, tl.load(grad_state_tile, valid, 0.0) + total, valid)


@variants(_tiles(ieee=(32, 32, 32, 4, 5), tf32=(64, 64, 32, 4, 3), half=(64, 64, 64, 4, 3)))
def weight_gradient(
    counts: Ints,
    offset: tl.int32,
    lists: Ints,
    samples: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    size: tl.int32,
    taps: tl.int32,
    padded: Padded,
    parts: Aligned,
    layer: tl.int32,
    grad_pres: Operands,
    states: Operands,
    span: Padded,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute dW of one sample over `span` rows, as parts (S, spans, slot, tap, padded).

    The tall axis runs over the pairs of a tap and a slot, so a sparse layer has few tiles.
    """
    spans = tl.cdiv(rows, span)
    across, rest = split(tl.program_id(0) + offset, tl.cdiv(padded, WIDE))
    block, part = split(rest, tl.cdiv(taps * padded, TALL))
    sample, begin = part // spans, part % spans * span
    written = (tl.load(counts + layer.to(tl.int64) * samples + sample) + 15) // 16 * 16
    if block * TALL < taps * written:
        slot, tap = split(block * TALL + tl.arange(0, TALL), written)
        column, step = (across * WIDE + tl.arange(0, WIDE))[None, :], tl.arange(0, DEEP)
        dy = tl.where(tap < taps, taps // size // 2 - tap // size, -lines)[:, None]
        dx = (size // 2 - tap % size)[:, None]
        start = (sample.to(tl.int64) * rows + begin) * padded
        grad_pre_tile = grad_pres + (
            start + (dy * pixels + dx + step[None, :]).to(tl.int64) * padded + slot[:, None]
        )
        state_tile = states + start + step[:, None] * padded + column
        y, x = (begin + step) // pixels % lines, (begin + step) % pixels
        total = tl.zeros((TALL, WIDE), tl.float32)
        length = tl.minimum(span, rows - begin)
        for first in loop(0, length, DEEP):
            more = step < length - first
            inside = _within(y[None, :] + dy, x[None, :] + dx, lines, pixels)
            left = tl.load(grad_pre_tile, inside & more[None, :], 0.0)
            right = tl.load(state_tile, more[:, None] & (column < padded), 0.0)
            total = add_product(total, left, right, PRECISION)
            grad_pre_tile += DEEP * padded
            state_tile += DEEP * padded
            x += DEEP % pixels  # This advances to the next rows without a division.
            y += DEEP // pixels % lines + (x >= pixels).to(tl.int32)
            y, x = tl.where(y >= lines, y - lines, y), tl.where(x >= pixels, x - pixels, x)
        part_offsets = ((part.to(tl.int64) * padded + slot) * taps + tap)[:, None] * padded
        tl.store(parts + part_offsets + column, total, (tap < taps)[:, None] & (column < padded))


@kernel(PARTS=16, BLOCK=128)
def add_parts(
    lists: Ints,
    offset: tl.int32,
    parts: Aligned,
    grad_weights: Floats,
    samples: tl.int32,
    width: tl.int32,
    taps: tl.int32,
    padded: Padded,
    layer: tl.int32,
    sources: tl.int32,
    spans: tl.int32,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a unit's dW in torch's layout, as the sum of its parts in the samples where it was
    live.
    """
    block, unit = split(tl.program_id(0) + offset, tl.cdiv(taps * padded, BLOCK))
    at = block * BLOCK + tl.arange(0, BLOCK)
    slots = lists + (layer.to(tl.int64) * samples * 2 + 1) * padded + unit
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in loop(0, sources * spans, PARTS):
        part = (first + tl.arange(0, PARTS))[:, None]
        slot = tl.load(
            slots + (part // spans).to(tl.int64) * 2 * padded, part < sources * spans, -1
        )
        part_values = parts + (part.to(tl.int64) * padded + slot) * taps * padded + at[None, :]
        total += tl.load(part_values, (slot >= 0) & (at[None, :] < taps * padded), 0.0)
    column, tap = split(at, padded)
    part_values = grad_weights + ((layer.to(tl.int64) * width + unit) * width + column) * taps + tap
    tl.store(part_values, tl.sum(total, 0), (column < width) & (tap < taps))
