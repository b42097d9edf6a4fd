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
from fastsb.kernels.cpu._threads import get_num_threads


def stats_addresses(stats: RunningStats | None, units: int) -> tuple[int, int, int]:
    if stats is None:
        return 0, 0, 0
    return address(stats[0], units), address(stats[1], units), address(stats[2], units, torch.int64)


class _Call:
    """The six inputs as contiguous arrays, and the kernel's plan for their checked addresses."""

    __slots__ = ("_arrays", "channels_last", "kernel", "out_shape", "weight_size")

    def __init__(
        self, inputs: StackInputs, stats: RunningStats | None, options: StackOptions, taped: bool
    ) -> None:
        h, masks, weight, bias, gain, shift = inputs
        samples, layers, *per_row, width = masks.shape
        if weight.dim() == 3:
            *per_sample, batch, _ = h.shape
            lines, pixels, kernel, self.channels_last = 1, 1, 0, False
        else:
            *per_sample, batch, _, lines, pixels = h.shape
            kernel, self.channels_last = weight.shape[-1] | 1, is_channels_last(h)
        image = (lines, pixels) if kernel and not options.pooled else ()
        self.out_shape = samples, batch, width, *image
        units = layers * width
        one_line = bool(kernel) and weight.shape[-2] == 1
        self.weight_size = units * width * (kernel if one_line else kernel * kernel or 1)
        sizes = (
            (samples if per_sample else 1) * batch * width * lines * pixels,
            samples * units * (batch if per_row else 1),
            self.weight_size,
            *[units] * 3,
        )
        h = in_memory_order(h, self.channels_last)
        self._arrays = h, *map(dense, (masks, weight, bias, gain, shift))
        self.kernel = native.StackCall(
            tuple(map(address, self._arrays, sizes)),
            stats_addresses(stats, units),
            options,
            masks=(samples, layers, width),
            image=(batch, lines, pixels),
            kernel=kernel,
            one_line=one_line,
            shared_input=not per_sample,
            row_masks=bool(per_row),
            channels_last=self.channels_last,
            taped=taped,
            threads=get_num_threads(),
        )


def stack(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, *, taped: bool
) -> tuple[Tensor, Any]:
    """The output, and if `taped`, the live rows that `stack_backward` needs. If not, the rows run
    in small chunks, unless batch statistics tie them together."""
    call = _Call(inputs, stats, options, taped)
    out = new_states(empty, call.out_shape, call.channels_last and not options.pooled)
    tape, work = empty(call.kernel.tape_size()), scratch(call.kernel.scratch_size(False))
    call.kernel.forward(out.data_ptr(), tape.data_ptr(), work.data_ptr())
    return out, tape


def stack_backward(
    grad: Tensor, tape: Tensor, inputs: StackInputs, needs: Sequence[bool], options: StackOptions
) -> list[Tensor | None]:
    """The gradients of those of the six inputs that `needs` marks."""
    call = _Call(inputs, None, options, True)
    spare = take_zeroed_gradient(inputs[2]) if needs[2] else None
    address(spare, call.weight_size)
    grad_h = new_states(empty, inputs[0].shape, call.channels_last) if needs[0] else None
    grads = [grad_h, None, spare, None, None, None]
    for i in range(1, 6):
        if needs[i] and grads[i] is None:
            grads[i] = empty(*inputs[i].shape)
    last = len(call.out_shape) == 5 and is_channels_last(grad)
    grad, work = in_memory_order(grad, last), scratch(call.kernel.scratch_size(True))
    call.kernel.backward(
        grad_out=address(grad, math.prod(call.out_shape)),
        grad_is_channels_last=last,
        tape=address(tape, call.kernel.tape_size()),
        grads=[0 if g is None else g.data_ptr() for g in grads],
        weight_is_clear=spare is not None,
        scratch=work.data_ptr(),
    )
    return grads
