"""Launchers of the masked residual stack, dense and convolutional."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb.kernels._layout import new_states
from fastsb.kernels.arguments import RunningStats, StackInputs, StackOptions
from fastsb.kernels.triton._stack import _small, _tiled
from fastsb.kernels.triton._stack._call import Call


def stack(
    inputs: StackInputs,
    stats: RunningStats | None,
    options: StackOptions,
    *,
    taped: bool,
    own_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and if `taped`, what `stack_backward` needs."""
    call = Call(inputs, stats, options, own_rows)
    if call.empty:
        return new_states(call.new, call.out_shape, call.channels_last).copy_(call.h), call.new(0)
    return (_small if call.small else _tiled).forward(call, taped)


def stack_backward(
    grad: Tensor,
    tape: Tensor,
    inputs: StackInputs,
    needs: Sequence[bool],
    options: StackOptions,
    own_rows: Tensor | None = None,
) -> list[Tensor | None]:
    """Return the gradients of those of the six inputs that `needs` marks."""
    call = Call(inputs, None, options, own_rows)
    if call.empty:
        grads = [grad.sum(0) if call.shared else grad.clone()]
        grads += [grad if t is None else torch.zeros_like(t) for t in inputs[1:]]
    elif call.small:
        grads = _small.backward(call, grad, tape)
    else:
        grads = _tiled.backward(call, grad, tape, needs)
    return [g if need else None for g, need in zip(grads, needs, strict=True)]
