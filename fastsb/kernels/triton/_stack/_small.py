"""The dense stack for small shapes: every layer of every sample in one launch.

A layer of this size is over in microseconds, so the cost is in waiting. A task is UNITS units of
one stage of one sample, over all the rows, which keeps batch norm inside the task. Each sample has
a team of programs that draw tickets for its tasks until they pass its depth.

Arrays between the stages are unit-major, (padded, ROWS), with zeros in the padding. They are always
float32. Half precision takes the TF32 variants, which reach the tensor cores with no fewer bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels.triton._arrays import ceil_div, sized
from fastsb.kernels.triton._launch import Kernel, loop, variants
from fastsb.kernels.triton._math import add_product, is_live
from fastsb.kernels.triton._stack._call import Call
from fastsb.kernels.triton._stack._tickets import COUNTERS, announce, draw_ticket, wait
from fastsb.kernels.triton._stack._units import (
    BATCH_STATS,
    BIAS,
    OWN_ROWS,
    SHARED,
    activate,
    add_sums_inline,
    derivative,
    fixed_moments,
    gain_and_shift,
    inverse_deviation,
)
from fastsb.kernels.triton._types import Aligned, Floats, Ints, Padded

_STAGES = {
    f"{precision} {rows}": {"PRECISION": precision, "ROWS": rows, "UNITS": 16}
    | {"warps": rows // 32, "stages": 4}
    for precision in ("ieee", "tf32")
    for rows in (128, 256)
}
# Without tensor cores, a task of 8 units takes 60% of the instructions of one of 16. That pays
# while the additional tasks find idle multiprocessors, of which an A100 has 108. Tensor cores
# multiply 16 units at once, so a narrower task would save them nothing.
_STAGES["ieee 128 narrow"] = _STAGES["ieee 128"] | {"UNITS": 8}
_MAX_NARROW_TASKS = 108  # The limit is for one stage, over all the samples.


@triton.jit
def _product(
    weights: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return Σ_j weights[j stride] values[j] over j < count: a row for each of `weights`."""
    step = tl.arange(0, 16)
    total = tl.zeros((weights.shape[0], ROWS), tl.float32)
    weights = weights[:, None] + step[None, :] * stride
    values += step[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    for j in loop(0, count, 16):
        left = tl.load(weights + j * stride, wanted[:, None] & (step[None, :] < count - j), 0.0)
        right = tl.load(values + j * ROWS, cache_modifier=".cg")
        total = add_product(total, left, right, PRECISION)
    return total


@triton.jit
def _depth(masks: tl.tensor, layers: tl.tensor, width: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    last = tl.zeros((2048,), tl.int32)
    for first in loop(0, layers * width, 2048):
        at = first + tl.arange(0, 2048)
        inside = at < layers * width
        last = tl.where(inside & is_live(tl.load(masks + at, inside, 0.0), cutoff), at + 1, last)
    return (tl.max(last) + width - 1) // width


@triton.jit
def _batch_of(
    own_rows: tl.tensor, member: tl.tensor, rows: tl.tensor, flags: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return which rows (1, ROWS) are in the member's batch, and how many, or else one."""
    row = tl.arange(0, ROWS)
    marks = tl.load(own_rows + member * rows + row, (row < rows) & (flags & OWN_ROWS != 0), 1.0)
    is_own = (row < rows) & (marks != 0)
    return is_own[None, :], tl.maximum(tl.sum(is_own.to(tl.float32)), 1.0)


@variants(_STAGES)
def _forward(
    h: Floats,
    masks: Floats,
    weights: Floats,
    biases: Floats,
    gains: Floats,
    shifts: Floats,
    means: Floats,
    variances: Floats,
    out: Floats,
    states: Aligned,
    moments: Aligned,
    pres: Aligned,
    sources: Aligned,
    depths: Ints,
    counters: Ints,
    own_rows: Floats,
    samples: tl.int32,
    draws: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    padded: Padded,
    flags: tl.int32,
    taped: tl.int32,
    cutoff: tl.float32,
    slope: tl.float32,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Run the stack.

    Stage 0 transposes the input, and stage k + 1 applies layer k. Two buffers of states alternate.
    """
    sample = (tl.program_id(0) % samples).to(tl.int64)
    counters += sample * COUNTERS
    masks += sample * layers * width
    states += sample * 2 * padded * ROWS
    first_unit = sample // draws * layers * width
    is_own, batch = _batch_of(own_rows, sample // draws, rows, flags, ROWS)
    out += sample * rows * width
    h += tl.where(flags & SHARED != 0, 0, sample * rows * width)
    tiles, row = padded // UNITS, tl.arange(0, ROWS)[None, :]
    ticket = draw_ticket(counters)
    depth = _depth(masks, layers, width, cutoff)
    if ticket == 0:
        tl.store(depths + sample, depth)
    while ticket < (depth + 1) * tiles:
        stage, unit = ticket // tiles, ticket % tiles * UNITS + tl.arange(0, UNITS)
        inside, tile = unit < width, unit[:, None] * ROWS + row
        valid = inside[:, None] & (row < rows)
        target, place = states + stage % 2 * padded * ROWS, stage * samples + sample
        if stage == 0:
            state = tl.load(h + row * width + unit[:, None], valid, 0.0)
            tl.store(target + tile, state)
            announce(counters)
        else:
            mask = tl.load(masks + (stage - 1) * width + unit, inside, 0.0)
            at = first_unit + (stage - 1) * width + unit
            live = inside & is_live(mask, cutoff)
            bias = tl.load(biases + at, live & (flags & BIAS != 0), 0.0)
            gain, shift = gain_and_shift(gains, shifts, at, live, flags)
            mean, variance, scale = fixed_moments(means, variances, at, live, flags)
            count = width * tl.max(live.to(tl.int32))
            source = states + (stage - 1) % 2 * padded * ROWS
            wait(counters, stage * tiles)
            state = tl.load(source + tile, cache_modifier=".cg")
            unit_weights = weights + at.to(tl.int64) * width
            pre = _product(unit_weights, 1, live, source, count, PRECISION, ROWS) + bias[:, None]
            valid_own = inside[:, None] & is_own
            y = tl.where(valid_own, activate(pre, slope, flags), 0.0)
            if flags & BATCH_STATS != 0:
                mean = tl.div_rn(tl.sum(y, 1), batch)
                centred = tl.where(valid_own, y - mean[:, None], 0.0)
                variance = tl.sum(centred * centred, 1) / batch
                scale = inverse_deviation(variance)
            y = (y - mean[:, None]) * (scale * gain)[:, None] + shift[:, None]
            state += tl.where(valid_own & live[:, None], y * mask[:, None], 0.0)
            tl.store(target + tile, state)
            announce(counters)
            unit_weights = moments + (place - samples) * 3 * padded + unit
            tl.store(unit_weights, mean)
            if flags & OWN_ROWS != 0:  # `track` removes the bias of a variance of all the rows.
                variance *= batch / tl.maximum(batch - 1, 1.0) * (rows - 1) / rows
            tl.store(unit_weights + padded, variance)
            tl.store(unit_weights + 2 * padded, scale)
            if taped != 0:
                tl.store(pres + (place - samples) * padded * ROWS + tile, pre)
        if stage == depth:
            tl.store(out + row * width + unit[:, None], state, valid)
        elif taped != 0:
            tl.store(sources + place * padded * ROWS + row * padded + unit[:, None], state)
        ticket = draw_ticket(counters)


@variants(_STAGES)
def _backward(
    grad: Floats,
    masks: Floats,
    weights: Floats,
    gains: Floats,
    shifts: Floats,
    moments: Aligned,
    pres: Aligned,
    depths: Ints,
    grad_states: Aligned,
    grad_pres: Aligned,
    sums: Aligned,
    counters: Ints,
    own_rows: Floats,
    samples: tl.int32,
    draws: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    padded: Padded,
    flags: tl.int32,
    cutoff: tl.float32,
    slope: tl.float32,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Differentiate the stack.

    A stage completes the gradient of one state, and takes it through the layer below as far as the
    pre-activations. Both steps concern the same units.
    """
    sample = (tl.program_id(0) % samples).to(tl.int64)
    counters += sample * COUNTERS
    masks += sample * layers * width
    grad += sample * rows * width
    grad_states += sample * padded * ROWS
    first_unit = sample // draws * layers * width
    is_own, batch = _batch_of(own_rows, sample // draws, rows, flags, ROWS)
    tiles, row = padded // UNITS, tl.arange(0, ROWS)[None, :]
    depth = tl.load(depths + sample)
    ticket = draw_ticket(counters)
    while ticket < (depth + 1) * tiles:
        stage, unit = ticket // tiles, ticket % tiles * UNITS + tl.arange(0, UNITS)
        inside, tile = unit < width, unit[:, None] * ROWS + row
        valid = inside[:, None] & (row < rows)
        layer = depth - stage - 1
        at, place = first_unit + layer * width + unit, layer * samples + sample
        mask = tl.load(masks + layer * width + unit, inside & (layer >= 0), 0.0)
        live = inside & (layer >= 0) & is_live(mask, cutoff)
        gain, shift = gain_and_shift(gains, shifts, at, live, flags)
        mean = tl.load(moments + place * 3 * padded + unit, live, 0.0)
        scale = tl.load(moments + (place * 3 + 2) * padded + unit, live, 0.0)
        pre = tl.load(pres + place * padded * ROWS + tile, live[:, None], 0.0)
        if stage == 0:
            g = tl.load(grad + row * width + unit[:, None], valid, 0.0)
        else:
            columns = weights + (first_unit + (layer + 1) * width) * width + unit
            above = grad_pres + (place + samples) * padded * ROWS
            wait(counters, stage * tiles)
            g = tl.load(grad_states + tile, cache_modifier=".cg")
            g += _product(columns, width, inside, above, width, PRECISION, ROWS)
        tl.store(grad_states + tile, g)
        if layer >= 0:
            normal = (activate(pre, slope, flags) - mean[:, None]) * scale[:, None]
            g = tl.where(is_own, g, 0.0)
            total, moment = tl.sum(g, 1), tl.sum(g * normal, 1)
            share = tl.where(flags & BATCH_STATS != 0, tl.div_rn(1.0, batch), 0.0)
            g -= (total * share)[:, None] + normal * (moment * share)[:, None]
            g *= (mask * gain * scale)[:, None] * derivative(pre, slope, flags)
            g = tl.where(is_own & live[:, None], g, 0.0)
            tl.store(grad_pres + place * padded * ROWS + tile, g)
            announce(counters)
            unit_sums = sums + place * 4 * padded + unit
            tl.store(unit_sums, gain * moment + shift * total)
            tl.store(unit_sums + padded, tl.sum(g, 1))
            tl.store(unit_sums + 2 * padded, mask * moment)
            tl.store(unit_sums + 3 * padded, mask * total)
        ticket = draw_ticket(counters)


@variants({name: {"PRECISION": name, "warps": 2, "stages": 7} for name in ("ieee", "tf32")})
def _collect(
    masks: Floats,
    sources: Aligned,
    depths: Ints,
    grad_states: Aligned,
    grad_pres: Aligned,
    sums: Aligned,
    grad_h: Floats,
    grad_weights: Floats,
    grad_masks: Floats,
    grad_biases: Floats,
    grad_gains: Floats,
    grad_shifts: Floats,
    samples: tl.int32,
    draws: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    room: Padded,
    width: tl.int32,
    padded: Padded,
    flags: tl.int32,
    cutoff: tl.float32,
    PRECISION: tl.constexpr,
) -> None:
    """Sum over the samples. A program has a tile of the units' gradients, of dW, or of dh."""
    tiles, across, step = padded // 16, tl.cdiv(width, 32), tl.arange(0, 32)
    slabs = samples // draws * layers  # Each member has its layers.
    program = tl.program_id(0).to(tl.int64) - slabs * tiles
    if program < 0:
        add_sums_inline(
            unit_masks=masks,
            sums=sums,
            grad_masks=grad_masks,
            grad_biases=grad_biases,
            grad_gains=grad_gains,
            grad_shifts=grad_shifts,
            samples=samples,
            draws=draws,
            layers=layers,
            width=width,
            padded=padded,
            chunks=1,
            cutoff=cutoff,
            CHUNKS=1,
        )
    elif program < slabs * tiles * across:
        slab = program // (tiles * across)
        layer, begin = slab % layers, slab // layers * draws
        unit = (program // across % tiles * 16 + tl.arange(0, 16))[:, None]
        column = (program % across * 32 + step)[None, :]
        deepest = tl.zeros((32,), tl.int32)
        for first in loop(0, draws, 32):
            sample_depths = tl.load(depths + begin + first + step, first + step < draws, 0)
            deepest = tl.maximum(deepest, sample_depths)
        blocks = tl.cdiv(rows, 32)
        total = tl.zeros((16, 32), tl.float32)
        for i in loop(0, tl.where(tl.max(deepest) > layer, draws * blocks, 0)):
            reached, row = tl.load(depths + begin + i // blocks) > layer, i % blocks * 32 + step
            start = (layer * samples + begin + i // blocks) * padded * room
            left = tl.load(grad_pres + start + unit * room + row[None, :], reached, 0.0)
            right = tl.load(
                sources + start + row[:, None] * padded + column, reached & (column < padded), 0.0
            )
            total = add_product(total, left, right, PRECISION)
        at = (slab * width + unit) * width + column
        tl.store(grad_weights + at, total, (unit < width) & (column < width))
    else:
        program -= slabs * tiles * across
        unit = (program % tiles * 16 + tl.arange(0, 16))[:, None]
        lines = (program // tiles % (room // 32) * 32 + step)[None, :]
        sample = program // (tiles * (room // 32))
        grad_states += sample * padded * room
        total = tl.zeros((16, 32), tl.float32)
        for _ in loop(0, tl.where(flags & SHARED != 0, samples, 1)):
            total += tl.load(grad_states + unit * room + lines)
            grad_states += padded * room
        at = (sample * rows + lines) * width + unit
        tl.store(grad_h + at, total, (unit < width) & (lines < rows))


def _room(call: Call) -> int:
    return 128 if call.rows <= 128 else 256


def _tape_sizes(call: Call, taped: bool) -> list[int]:
    """Return the sizes of the moments, the pre-activations, the layers' inputs (row-major) and the
    depths.
    """
    units = call.layers * call.samples * call.padded
    return [3 * units, *[units * _room(call) * taped] * 2, call.samples]


def _precision(call: Call) -> str:
    return "tf32" if call.tf32 or call.options.half else "ieee"


def _tasks_per_stage(kernel: Kernel, call: Call) -> int:
    return call.samples * call.padded // kernel.constants["UNITS"]


def _launch_teams(
    kernels: dict[str, Kernel], call: Call, shared: dict[str, object], **arguments: object
) -> None:
    """Launch the variant that suits the call, with a team of programs for each sample."""
    variant = f"{_precision(call)} {_room(call)}"
    kernel = kernels.get(f"{variant} narrow")
    if kernel is None or _tasks_per_stage(kernel, call) > _MAX_NARROW_TASKS:
        kernel = kernels[variant]
    # With two programs for each tile, one loads its parameters while the other computes.
    programs = _tasks_per_stage(kernel, call) * (2 if call.samples <= 16 else 1)
    counters = call.new(call.samples, COUNTERS.value, dtype=torch.int32).zero_()
    kernel(programs, shared=shared, counters=counters, **arguments)


def forward(call: Call, taped: bool) -> tuple[Tensor, Tensor]:
    sizes, room = _tape_sizes(call, taped), _room(call)
    out, tape = call.new(*call.out_shape), call.new(sum(sizes))
    moments, pres, sources, depths = tape.split_with_sizes(sizes)
    _launch_teams(
        _forward,
        call,
        shared=call.arguments,
        h=sized(call.h, out.numel() // (call.samples if call.shared else 1)),
        out=out,
        states=call.new(call.samples, 2, call.padded, room),
        moments=moments,
        pres=pres,
        sources=sources,
        depths=depths.view(torch.int32),
        taped=taped,
    )
    call.track(call.masks, moments)
    return out, tape


def backward(call: Call, grad: Tensor, tape: Tensor) -> list[Tensor]:
    sizes, room, tiles = _tape_sizes(call, True), _room(call), call.padded // 16
    moments, pres, sources, depths = sized(tape, sum(sizes)).split_with_sizes(sizes)
    shared = call.arguments | {
        "depths": depths.view(torch.int32),
        "grad_states": call.new(sizes[1] // call.layers),
        "grad_pres": call.new(sizes[1]),
        "sums": call.new(sizes[0] // 3 * 4),
    }
    grad = sized(grad, call.samples * call.rows * call.width)
    _launch_teams(_backward, call, shared=shared, grad=grad, moments=moments, pres=pres)
    grad_h, grad_weight = call.new(*call.out_shape[call.shared :]), call.new(*call.weight.shape)
    unit_grads = call.unit_gradients()
    for_h = (1 if call.shared else call.samples) * room // 32
    _collect[_precision(call)](
        tiles * (call.members * call.layers * (ceil_div(call.width, 32) + 1) + for_h),
        shared=shared | unit_grads,
        sources=sources,
        grad_h=grad_h,
        grad_weights=grad_weight,
        room=room,
    )
    grad_masks, *others = unit_grads.values()
    return [grad_h, grad_masks, grad_weight, *others]
