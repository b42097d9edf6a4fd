"""Launchers of the mask and residual around a user's block."""

import math
from typing import Any

import torch
from torch import Tensor

from fastsb.kernels._types import MaskOptions
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty


def _launch(
    kernel: Any, y: Tensor, mask: Tensor, other: Tensor, options: MaskOptions, *outputs: Tensor
) -> None:
    y, mask, other, axis = y.contiguous(), mask.contiguous(), other.contiguous(), options.axis
    sizes = math.prod(y.shape[:axis]), y.shape[axis], math.prod(y.shape[axis + 1 :])
    inputs = address(y, y.numel()), address(mask, sizes[1]), address(other, y.numel())
    kernel(inputs, sizes, options.cutoff, [t.data_ptr() for t in outputs], torch.get_num_threads())


def mask_residual(y: Tensor, mask: Tensor, h: Tensor, options: MaskOptions) -> Tensor:
    out = empty(*y.shape)
    _launch(native.mask_residual_forward, y, mask, h, options, out)
    return out


def mask_residual_backward(
    grad: Tensor, y: Tensor, mask: Tensor, h: Tensor, options: MaskOptions
) -> tuple[Tensor, Tensor, Tensor]:
    grads = empty(*y.shape), empty(y.shape[options.axis])
    _launch(native.mask_residual_backward, y, mask, grad, options, *grads)
    return *grads, grad
