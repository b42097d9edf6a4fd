"""Launchers of the Gaussian likelihood."""

from typing import Any

from torch import Tensor

from fastsb.kernels._types import NoOptions
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty


def _launch(kernel: Any, draws: Tensor, y: Tensor, log_scale: Tensor, *arrays: int) -> None:
    draws, y, (samples, rows, outputs) = draws.contiguous(), y.contiguous(), draws.shape
    inputs = address(draws, samples * rows * outputs), address(y, rows * outputs)
    kernel(*inputs, address(log_scale, 1), samples, rows, outputs, *arrays)


def gaussian_nll(draws: Tensor, log_scale: Tensor, y: Tensor, options: NoOptions) -> Tensor:
    out = empty()
    _launch(native.gaussian_nll_forward, draws, y, log_scale, out.data_ptr())
    return out


def gaussian_nll_backward(
    grad: Tensor, draws: Tensor, log_scale: Tensor, y: Tensor, options: NoOptions
) -> tuple[Tensor, Tensor]:
    grads = empty(*draws.shape), empty()
    arrays = address(grad, 1), grads[0].data_ptr(), grads[1].data_ptr()
    _launch(native.gaussian_nll_backward, draws, y, log_scale, *arrays)
    return grads
