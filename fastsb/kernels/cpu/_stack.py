"""Launchers of the masked residual stack, dense and convolutional."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsb.kernels._layout import in_memory_order, is_channels_last, new_states
from fastsb.kernels.arguments import RunningStats, StackInputs, StackOptions
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty, scratch, take_zeroed_gradient

_TAPED, _TRANSIENT, _CHUNKED = range(3)  # Pass in csrc/stack/plan.h
_PIXELS_PER_CHUNK = 2048


class _Call:
    """The six inputs as contiguous arrays, their checked addresses, and the plan of live units."""

    __slots__ = ("_arrays", "addresses", "channels_last", "out_shape", "plan", "sizes")

    def __init__(self, inputs: StackInputs, cutoff: float, kind: int) -> None:
        h, masks, weight, bias, gain, shift = inputs
        samples, layers, *per_row, width = masks.shape
        if weight.dim() == 3:
            *per_sample, batch, _ = h.shape
            lines, pixels, kernel, self.channels_last = 1, 1, 0, False
            self.out_shape: tuple[int, ...] = (samples, batch, width)
        else:
            *per_sample, batch, _, lines, pixels = h.shape
            kernel, self.channels_last = weight.shape[-1] | 1, is_channels_last(h)
            self.out_shape = (samples, batch, width, lines, pixels)
        units = layers * width
        self.sizes = (
            (samples if per_sample else 1) * batch * width * lines * pixels,
            samples * units * (batch if per_row else 1),
            units * width * (kernel * kernel or 1),
            *[units] * 3,
        )
        h = in_memory_order(h, self.channels_last)
        self._arrays = h, *map(dense, (masks, weight, bias, gain, shift))
        self.addresses = tuple(map(address, self._arrays, self.sizes))
        self.plan = native.StackPlan(
            masks=self.addresses[1],
            shape=(samples, layers, width),
            rows=(batch, lines, pixels),
            kernel=kernel,
            shared_input=not per_sample,
            row_masks=bool(per_row),
            cutoff=cutoff,
            kind=kind,
            threads=torch.get_num_threads(),
        )


def _forward(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, kind: int
) -> tuple[Tensor, Any]:
    call = _Call(inputs, options.cutoff, kind)
    plan, units = call.plan, call.sizes[-1]
    out = new_states(empty, call.out_shape, call.channels_last)
    mean, var, count = stats or (None, None, None)
    running = address(mean, units), address(var, units), address(count, units, torch.int64)
    if kind == _CHUNKED:
        work = scratch(plan.predict_scratch())
        plan.predict(call.addresses, running, options, out=out.data_ptr(), scratch=work.data_ptr())
        return out, None
    tape, work = empty(plan.tape_size()), scratch(plan.forward_scratch())
    plan.forward(
        call.addresses,
        running,
        options,
        channels_last=call.channels_last,
        out=out.data_ptr(),
        tape=tape.data_ptr(),
        scratch=work.data_ptr(),
    )
    return out, tape


def stack(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, *, taped: bool
) -> tuple[Tensor, Any]:
    """The output, and if `taped`, the live rows that `stack_backward` needs. If not, the rows run
    in small chunks, unless batch statistics tie them together."""
    if taped:
        return _forward(inputs, stats, options, _TAPED)
    h, masks, *parameters = inputs
    tied = options.norm and not options.fixed_stats
    if tied or parameters[0].dim() == 3:
        # A few wide rows gain more from merged samples (csrc/stack/merged.h) than from chunks.
        whole = tied or (h.shape[-2] <= 4 and h.shape[-1] >= 128 and len(masks) > 1)
        return _forward(inputs, stats, options, _TRANSIENT if whole else _CHUNKED)
    step = max(1, _PIXELS_PER_CHUNK // max(math.prod(h.shape[-2:]), 1))
    if h.shape[-4] <= step:
        return _forward(inputs, stats, options, _TRANSIENT)
    out = new_states(empty, (len(masks), *h.shape[-4:]), is_channels_last(h))
    for start in range(0, h.shape[-4], step):
        part = slice(start, start + step)
        chunk = h[..., part, :, :, :], masks if masks.dim() == 3 else masks[:, :, part]
        out[:, part] = _forward((*chunk, *parameters), stats, options, _TRANSIENT)[0]
    return out, None


def stack_backward(
    grad: Tensor, tape: Tensor, inputs: StackInputs, needs: Sequence[bool], options: StackOptions
) -> list[Tensor | None]:
    """The gradients of those of the six inputs that `needs` marks."""
    call = _Call(inputs, options.cutoff, _TAPED)
    spare = take_zeroed_gradient(inputs[2]) if needs[2] else None
    address(spare, call.sizes[2])
    grad_h = new_states(empty, inputs[0].shape, call.channels_last) if needs[0] else None
    grads = [grad_h, None, spare, None, None, None]
    for i in range(1, 6):
        if needs[i] and grads[i] is None:
            grads[i] = empty(*inputs[i].shape)
    last = len(call.out_shape) == 5 and is_channels_last(grad)
    grad, plan = in_memory_order(grad, last), call.plan
    work = scratch(plan.backward_scratch())
    plan.backward(
        call.addresses,
        [0 if g is None else g.data_ptr() for g in grads],
        options,
        channels_last=call.channels_last,
        grad_out=address(grad, math.prod(call.out_shape)),
        grad_is_channels_last=last,
        tape=address(tape, plan.tape_size()),
        weight_is_clear=spare is not None,
        scratch=work.data_ptr(),
    )
    return grads
