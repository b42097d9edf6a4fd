"""Launchers of the masked residual stack, dense and convolutional."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsb._types import Pytree
from fastsb.kernels._layout import in_axis_order, in_memory_order, is_channels_last, new_states
from fastsb.kernels.arguments import RunningStats, StackInputs, StackOptions
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty, scratch, take_zeroed_gradient
from fastsb.kernels.cpu._threads import get_num_threads


def stats_addresses(stats: RunningStats | None, units: int) -> tuple[int, int, int]:
    if stats is None:
        return 0, 0, 0
    return address(stats[0], units), address(stats[1], units), address(stats[2], units, torch.int64)


class _Layout(NamedTuple):
    """The sizes and flags that follow from the shapes of a call."""

    dimensions: tuple[int, ...]  # These are the `Dimensions` of csrc/stack/bindings.cpp.
    # The flags say whether filters have one line, whether the input is shared, and whether each row
    # has its own masks.
    flags: tuple[bool, bool, bool]
    input_sizes: tuple[int, ...]
    out_shape: tuple[int, ...]
    out_size: int


@functools.lru_cache(maxsize=64)
def _layout(h: torch.Size, masks: torch.Size, weight: torch.Size, pooled: bool) -> _Layout:
    samples, layers, *per_row, width = masks
    if len(weight) == 3:
        *per_sample, batch, _ = h
        lines, pixels, kernel = 1, 1, 0
    else:
        *per_sample, batch, _, lines, pixels = h
        kernel = weight[-1] | 1
    units, one_line = layers * width, bool(kernel) and weight[-2] == 1
    input_sizes = (
        (samples if per_sample else 1) * batch * width * lines * pixels,
        samples * units * (batch if per_row else 1),
        units * width * (kernel if one_line else kernel * kernel or 1),
        *[units] * 3,
    )
    out_shape = samples, batch, width, *((lines, pixels) if kernel and not pooled else ())
    return _Layout(
        dimensions=(samples, layers, width, batch, lines, pixels, kernel),
        flags=(one_line, not per_sample, bool(per_row)),
        input_sizes=input_sizes,
        out_shape=out_shape,
        out_size=math.prod(out_shape),
    )


class StackPlan:
    """The kernels' plan for one set of masks. A backward pass can reuse that of its forward pass.

    If it is not `taped`, the rows run in small chunks, unless batch statistics tie them together.
    """

    __slots__ = ("_channels_last", "_inputs", "_kernel", "_layout", "_sizes")

    def __init__(self, inputs: StackInputs, options: StackOptions, taped: bool) -> None:
        h, masks, shape = inputs[0], inputs[1], inputs[2].shape
        self._layout = layout = _layout(h.shape, masks.shape, shape, options.pooled)
        self._channels_last = len(shape) > 3 and is_channels_last(h)
        self._inputs = self._arrays(inputs)
        self._kernel = native.StackCall(
            self._inputs[1][1],
            options,
            layout.dimensions,
            *layout.flags,
            self._channels_last,
            taped,
            get_num_threads(),
        )
        self._sizes = self._kernel.sizes()

    def _arrays(self, inputs: StackInputs) -> tuple[StackInputs, list[int]]:
        """Return the inputs as contiguous arrays, which the caller keeps alive, and addresses."""
        if self._channels_last:
            inputs = in_memory_order(inputs[0], True), *inputs[1:]
        arrays = [t if t is None else t.contiguous() for t in inputs]
        return arrays, [*map(address, arrays, self._layout.input_sizes)]

    def forward(self, stats: RunningStats | None) -> tuple[Tensor, Tensor]:
        """Return the output and the tape, which holds the live rows that `backward` needs.

        It runs once, on the inputs that were planned for. Keeping them is then left to autograd.
        """
        layout, (tape_size, scratch_size, _) = self._layout, self._sizes
        _arrays, addresses = self._inputs
        del self._inputs
        running = stats_addresses(stats, layout.input_sizes[3])
        if self._channels_last and len(layout.out_shape) == 5:
            out = new_states(empty, layout.out_shape, True)
        else:
            out = empty(*layout.out_shape)
        tape, work = empty(tape_size), scratch(scratch_size)
        self._kernel.forward(addresses, running, out.data_ptr(), tape.data_ptr(), work.data_ptr())
        return out, tape

    def backward(
        self, grad: Tensor, tape: Tensor, inputs: StackInputs, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return the gradients of those of the six inputs that `needs` marks."""
        layout, (tape_size, _, scratch_size) = self._layout, self._sizes
        arrays, addresses = self._arrays(inputs)
        zeroed = take_zeroed_gradient(inputs[2]) if needs[2] else None
        grads: list[Pytree] = [None, None, zeroed, None, None, None]
        targets = [0, 0, address(zeroed, layout.input_sizes[2]), 0, 0, 0]
        for i, size in enumerate(layout.input_sizes):
            if needs[i] and grads[i] is None:
                # A small array gains nothing from huge pages, and `empty_like` is quicker to call.
                like = arrays[i]
                grads[i] = torch.empty_like(like) if size < 1 << 16 else empty(*like.shape)
                targets[i] = grads[i].data_ptr()
        last = len(layout.out_shape) == 5 and is_channels_last(grad)
        grad, work = in_memory_order(grad, last), scratch(scratch_size)
        self._kernel.backward(
            addresses,
            address(grad, layout.out_size),
            last,
            address(tape, tape_size),
            targets,
            zeroed is not None,
            work.data_ptr(),
        )
        if self._channels_last and needs[0]:
            grads[0] = in_axis_order(grads[0], True)
        return grads


def stack(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, *, taped: bool
) -> tuple[Tensor, Tensor]:
    return StackPlan(inputs, options, taped).forward(stats)


def stack_backward(
    grad: Tensor, tape: Tensor, inputs: StackInputs, needs: Sequence[bool], options: StackOptions
) -> list[Tensor | None]:
    return StackPlan(inputs, options, True).backward(grad, tape, inputs, needs)
