"""Launchers of the masked residual stack."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsb.kernels._types import RunningStats, StackInputs, StackOptions
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty, scratch, take_spare


def _plan(h: Tensor, masks: Tensor, cutoff: float, taped: bool) -> tuple[Any, int]:
    """The live units of contiguous masks, and the masks' address."""
    samples, layers, *per_row, _ = masks.shape
    *per_sample, batch, width = h.shape
    start = address(masks, samples * layers * width * (batch if per_row else 1))
    sizes = samples, layers, batch, width, not per_sample, bool(per_row)
    return native.StackPlan(start, *sizes, cutoff, taped, torch.get_num_threads()), start


def _forward(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, taped: bool
) -> tuple[Tensor, Tensor | None]:
    h, masks, weight, bias, gain, shift = map(dense, inputs)
    samples, (*per_sample, batch, width) = masks.shape[0], h.shape
    units = masks.shape[1] * width
    plan, masks_start = _plan(h, masks, options.cutoff, taped)
    mean, var, count = stats or (None, None, None)
    arrays = (
        address(h, (samples if per_sample else 1) * batch * width),
        masks_start,
        address(weight, units * width),
        address(bias, units),
        address(gain, units),
        address(shift, units),
        address(mean, units),
        address(var, units),
    )
    out = empty(samples, batch, width)
    if not taped:
        work = scratch(plan.predict_scratch())
        plan.predict(*arrays, options.norm, options.slope, out.data_ptr(), work.data_ptr())
        return out, None
    tape, work = empty(plan.tape_size()), scratch(plan.forward_scratch())
    plan.forward(
        *arrays,
        address(count, units, torch.int64),
        options.norm,
        options.fixed_stats,
        options.slope,
        out.data_ptr(),
        tape.data_ptr(),
        work.data_ptr(),
    )
    return out, tape


def stack(inputs: StackInputs, stats: RunningStats | None, options: StackOptions) -> Tensor:
    """The output alone. Unless batch statistics tie the rows together, they run in small chunks."""
    taped = options.norm and not options.fixed_stats
    return _forward(inputs, stats, options, taped)[0]


def stack_with_tape(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions
) -> tuple[Tensor, Any]:
    """The output, and the live rows that `stack_backward` needs."""
    return _forward(inputs, stats, options, taped=True)


def stack_backward(
    grad: Tensor, tape: Tensor, inputs: StackInputs, needs: Sequence[bool], options: StackOptions
) -> list[Tensor | None]:
    """The gradients of those of the six inputs that `needs` marks."""
    spare = take_spare(inputs[2]) if needs[2] else None
    grad, h, masks, weight, _, gain, shift = map(dense, (grad, *inputs))
    samples, layers, (*per_sample, batch, width) = masks.shape[0], masks.shape[1], h.shape
    plan, masks_start = _plan(h, masks, options.cutoff, taped=True)
    row = (layers, width)
    h_shape = (samples, batch, width) if per_sample else (batch, width)
    shapes = h_shape, masks.shape, (layers, width, width), row, row, row
    fresh = *needs[:2], needs[2] and spare is None, *needs[3:6]
    grads = [empty(*shape) if need else None for shape, need in zip(shapes, fresh, strict=True)]
    if spare is not None:
        address(spare, layers * width * width)
        grads[2] = spare
    work = scratch(plan.backward_scratch())
    plan.backward(
        address(h, math.prod(h_shape)),
        masks_start,
        address(weight, layers * width * width),
        address(gain, layers * width),
        address(shift, layers * width),
        options.norm,
        options.fixed_stats,
        options.slope,
        address(grad, samples * batch * width),
        address(tape, plan.tape_size()),
        *[0 if g is None else g.data_ptr() for g in grads],
        spare is not None,
        work.data_ptr(),
    )
    return grads
