"""The three products of a layer, over its live units: convolutions as implicit matrix products.

States are row-major, (S, rows, padded), where a row is a pixel. Pre-activations and their gradients
have the same shape, with a column for each slot of the plan. The live filters are packed for each
sample, in the order that the product reads fastest: along its sum for tensor cores, and across it
for plain float32, where the threads then meet no bank conflicts.
"""

import torch
import triton
import triton.language as tl

from fastsb.kernels.triton._launch import (
    Aligned,
    Floats,
    Ints,
    Operands,
    Padded,
    loop,
    variants,
)
from fastsb.kernels.triton._math import split
from fastsb.kernels.triton._stack._units import BATCH_STATS, BIAS, SHARED, leaky

OPERANDS = {
    "ieee": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def _tiles(**shapes: tuple[int, int, int, int, int]) -> dict[str, dict[str, object]]:
    """The product of a TALL x DEEP and a DEEP x WIDE tile, by so many warps in so many stages."""
    keys = "TALL", "WIDE", "DEEP", "warps", "stages"
    return {
        name: dict(zip(keys, shapes.get(name, shapes["half"]), strict=True))
        | {"operands": dtype, "PRECISION": "ieee" if name == "ieee" else "tf32"}
        for name, dtype in OPERANDS.items()
    }


@triton.jit
def _within(y: tl.tensor, x: tl.tensor, lines: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    return (y >= 0) & (y < lines) & (x >= 0) & (x < pixels)


@triton.jit
def _filled(count: tl.tensor) -> tl.tensor:
    """Arrays by slot hold zeros up to here, so that loads can be wide."""
    return (count + 15) // 16 * 16


@variants({dtype: {"operands": dtype} for dtype in OPERANDS.values()})
def pack(
    counts: Ints,
    lists: Ints,
    weights: Floats,
    packed: Operands,
    samples: tl.int32,
    width: tl.int32,
    taps: tl.int32,
    padded: Padded,
    flags: tl.int32,
    mirrored: tl.int32,
    slots_last: tl.int32,
    first_layer: tl.int32,
) -> None:
    """The live filters of some layers, as a (padded, padded) matrix for each sample and tap."""
    across, rest = split(tl.program_id(0), tl.cdiv(padded, 32))
    down, matrix = split(rest, tl.cdiv(padded, 32))
    tap, place = split(matrix.to(tl.int64), taps)
    place += first_layer.to(tl.int64) * samples
    count = tl.load(counts + place)
    if (down * 32 >= count) | ((place > 0) & (place < samples) & (flags & SHARED != 0)):
        return
    column, slot = (
        (across * 32 + tl.arange(0, 32))[:, None],
        (down * 32 + tl.arange(0, 32))[None, :],
    )
    unit = tl.load(lists + place * 2 * padded + slot, slot < count, 0)
    at = ((place // samples * width + unit) * width + column) * taps
    at += tl.where(mirrored != 0, taps - 1 - tap, tap)
    values = tl.load(weights + at, (slot < count) & (column < width), 0.0)
    packed += matrix.to(tl.int64) * padded * padded
    if slots_last != 0:
        tl.store(
            packed + column.to(tl.int64) * padded + slot,
            values,
            (slot < padded) & (column < padded),
        )
    else:
        tl.store(
            packed + slot.to(tl.int64) * padded + column,
            values,
            (slot < padded) & (column < padded),
        )


@triton.jit
def _convolve(
    values: tl.tensor,
    matrices: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    geometry: tl.tuple,
    DEEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Σ over the taps of the shifted `values`, which point at this tile's first row, times the
    tap's matrix. `inputs` and `outputs` are the columns in use, each a multiple of 16."""
    rows, lines, pixels, size, padded = geometry
    step, reach = tl.arange(0, DEEP), size // 2
    y, x = tl.where(row < rows, row // pixels % lines, -size), row % pixels
    near = tl.arange(0, row.shape[0])[:, None] * padded + step[None, :]
    if PRECISION == "ieee":
        cell = step[:, None] * padded + column[None, :]
    else:
        cell = step[:, None] + column.to(tl.int64)[None, :] * padded
    total = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    first, dy, dx = tl.zeros((), tl.int32), -reach, -reach
    for _ in loop(0, size * size * tl.cdiv(inputs, DEEP)):
        more, inside = step < inputs - first, _within(y + dy, x + dx, lines, pixels)
        shifted = values + ((dy * pixels + dx).to(tl.int64) * padded + first)
        left = tl.load(shifted + near, inside[:, None] & more[None, :], 0.0)
        part = matrices + (first.to(tl.int64) * padded if PRECISION == "ieee" else first)
        right = tl.load(part + cell, more[:, None] & (column < outputs)[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        done = first + DEEP >= inputs  # the next tap, without a division
        wraps = done & (dx == reach)
        matrices += tl.where(done, padded, 0).to(tl.int64) * padded
        first, dy = tl.where(done, 0, first + DEEP), tl.where(wraps, dy + 1, dy)
        dx = tl.where(wraps, -reach, tl.where(done, dx + 1, dx))
    return total


_CONVOLUTIONS = _tiles(ieee=(32, 32, 32, 4, 4), tf32=(128, 64, 32, 4, 3), half=(128, 64, 64, 4, 3))


@variants(_CONVOLUTIONS)
def product(
    counts: Ints,
    samples: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    size: tl.int32,
    padded: Padded,
    lists: Ints,
    biases: Floats,
    partial: Aligned,
    width: tl.int32,
    flags: tl.int32,
    slope: tl.float32,
    layer: tl.int32,
    packed: Operands,
    states: Operands,
    pres: Aligned,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The pre-activations, and the activations' mean and squared deviations in each tile."""
    blocks = tl.cdiv(rows, TALL)
    across, rest = split(tl.program_id(0), tl.cdiv(padded, WIDE))
    block, sample = split(rest, blocks)
    place = layer.to(tl.int64) * samples + sample
    count = tl.load(counts + place)
    if across * WIDE >= count:
        return
    slot, line = across * WIDE + tl.arange(0, WIDE), tl.arange(0, TALL)
    live, row = slot < count, block * TALL + line
    unit = tl.load(lists + place * 2 * padded + slot, live, 0)
    start = (sample.to(tl.int64) * rows + block * TALL) * padded
    total = _convolve(
        *(states + start, packed + sample.to(tl.int64) * size * size * padded * padded, row, slot),
        *(padded, _filled(count), (rows, lines, pixels, size, padded)),
        DEEP=DEEP,
        PRECISION=PRECISION,
    )
    bias = tl.load(biases + layer.to(tl.int64) * width + unit, live & (flags & BIAS != 0), 0.0)
    total += bias[None, :]
    valid = (row < rows)[:, None] & (slot < _filled(count))[None, :]
    tl.store(pres + start + (line[:, None] * padded + slot[None, :]), total, valid)
    if flags & BATCH_STATS != 0:
        total = tl.where(valid, leaky(total, slope), 0.0)
        mean = tl.div_rn(tl.sum(total, 0), tl.minimum(rows - block * TALL, TALL).to(tl.float32))
        total = tl.where(valid, total - mean[None, :], 0.0)
        partial += (sample.to(tl.int64) * blocks + block) * 2 * padded
        tl.store(partial + slot, mean, live)
        tl.store(partial + padded + slot, tl.sum(total * total, 0), live)


@variants(_CONVOLUTIONS)
def input_gradient(
    counts: Ints,
    samples: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    size: tl.int32,
    padded: Padded,
    layer: tl.int32,
    packed: Operands,
    grad_pres: Operands,
    grad_states: Aligned,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    DEEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Adds what flows through the layer to the gradient of the states."""
    across, rest = split(tl.program_id(0), tl.cdiv(padded, WIDE))
    block, sample = split(rest, tl.cdiv(rows, TALL))
    count = tl.load(counts + layer.to(tl.int64) * samples + sample)
    if count == 0:
        return
    column, line = across * WIDE + tl.arange(0, WIDE), tl.arange(0, TALL)
    row, start = block * TALL + line, (sample.to(tl.int64) * rows + block * TALL) * padded
    total = _convolve(
        *(grad_pres + start, packed + sample.to(tl.int64) * size * size * padded * padded, row),
        *(column, _filled(count), padded, (rows, lines, pixels, size, padded)),
        DEEP=DEEP,
        PRECISION=PRECISION,
    )
    own = grad_states + start + (line[:, None] * padded + column[None, :])
    valid = (row < rows)[:, None] & (column < padded)[None, :]
    tl.store(own, tl.load(own, valid, 0.0) + total, valid)


# Two warps keep TF32 off Hopper's warp-group instructions, which would transpose both operands.
@variants(_tiles(ieee=(32, 32, 32, 4, 5), tf32=(64, 64, 16, 2, 4), half=(64, 64, 32, 4, 4)))
def weight_gradient(
    counts: Ints,
    samples: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    size: tl.int32,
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
    """dW of one sample over `span` rows, as parts (S, spans, slot, tap, padded).

    The tall axis runs over the pairs of a tap and a slot, so a sparse layer has few tiles.
    """
    spans = tl.cdiv(rows, span)
    across, rest = split(tl.program_id(0), tl.cdiv(padded, WIDE))
    block, part = split(rest, tl.cdiv(size * size * padded, TALL))
    sample, begin = part // spans, part % spans * span
    written = _filled(tl.load(counts + layer.to(tl.int64) * samples + sample))
    if block * TALL >= size * size * written:
        return
    slot, tap = split(block * TALL + tl.arange(0, TALL), written)
    column, step = (across * WIDE + tl.arange(0, WIDE))[None, :], tl.arange(0, DEEP)
    dy = tl.where(tap < size * size, size // 2 - tap // size, -lines)[:, None]
    dx = (size // 2 - tap % size)[:, None]
    start = (sample.to(tl.int64) * rows + begin) * padded
    grad_pres += start + (dy * pixels + dx + step[None, :]).to(tl.int64) * padded + slot[:, None]
    states += start + step[:, None] * padded + column
    y, x = (begin + step) // pixels % lines, (begin + step) % pixels
    total = tl.zeros((TALL, WIDE), tl.float32)
    length = tl.minimum(span, rows - begin)
    for first in loop(0, length, DEEP):
        more = step < length - first
        inside = _within(y[None, :] + dy, x[None, :] + dx, lines, pixels)
        left = tl.load(grad_pres, inside & more[None, :], 0.0)
        right = tl.load(states, more[:, None] & (column < padded), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        grad_pres += DEEP * padded
        states += DEEP * padded
        x += DEEP % pixels  # the next rows' places, without a division
        y += DEEP // pixels % lines + (x >= pixels).to(tl.int32)
        y, x = tl.where(y >= lines, y - lines, y), tl.where(x >= pixels, x - pixels, x)
    own = ((part.to(tl.int64) * padded + slot) * size * size + tap)[:, None] * padded
    tl.store(parts + own + column, total, (tap < size * size)[:, None] & (column < padded))


@variants({"few": {"PARTS": 4, "BLOCK": 512}, "many": {"PARTS": 64, "BLOCK": 64}})
def add_parts(
    lists: Ints,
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
    """A unit's dW, in torch's layout: the sum of its parts in the samples where it was live."""
    block, unit = split(tl.program_id(0), tl.cdiv(taps * padded, BLOCK))
    at = block * BLOCK + tl.arange(0, BLOCK)
    slots = lists + (layer.to(tl.int64) * samples * 2 + 1) * padded + unit
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in loop(0, sources * spans, PARTS):
        part = (first + tl.arange(0, PARTS))[:, None]
        slot = tl.load(
            slots + (part // spans).to(tl.int64) * 2 * padded, part < sources * spans, -1
        )
        own = parts + (part.to(tl.int64) * padded + slot) * taps * padded + at[None, :]
        total += tl.load(own, (slot >= 0) & (at[None, :] < taps * padded), 0.0)
    column, tap = split(at, padded)
    own = grad_weights + ((layer.to(tl.int64) * width + unit) * width + column) * taps + tap
    tl.store(own, tl.sum(total, 0), (column < width) & (tap < taps))
