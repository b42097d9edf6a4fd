"""Launchers of the mask and residual around a user's block."""

import math
from collections.abc import Callable

from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty
from fastsb.kernels.cpu._threads import get_num_threads


def _launch(
    kernel: Callable[..., object], args: arguments.MaskResidual, other: Tensor, *outputs: Tensor
) -> None:
    y, mask, other, axis = dense(args.y), dense(args.mask), dense(other), args.axis
    sizes = math.prod(y.shape[:axis]), y.shape[axis], math.prod(y.shape[axis + 1 :])
    inputs = address(y, y.numel()), address(mask, sizes[1]), address(other, y.numel())
    kernel(inputs, sizes, args.cutoff, [t.data_ptr() for t in outputs], get_num_threads())


def mask_residual(args: arguments.MaskResidual) -> Tensor:
    out = empty(*args.y.shape)
    _launch(native.mask_residual_forward, args, args.h, out)
    return out


def mask_residual_backward(args: arguments.MaskResidual, grad: Tensor) -> tuple[Tensor, ...]:
    grads = empty(*args.y.shape), empty(args.y.shape[args.axis])
    _launch(native.mask_residual_backward, args, grad, *grads)
    return *grads, grad
