"""The Gaussian likelihood. It is small; fusing it saves launches."""

import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels._types import NoOptions
from fastsb.kernels.triton._launch import Floats, add_up, ceil_div, kernel, parts_of_sum, sized

_BLOCK = tl.constexpr(2048)


@triton.jit
def _errors(
    draws: tl.tensor, log_scale: tl.tensor, y: tl.tensor, size: tl.tensor, each: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's positions and errors, their count and sum of squares, and the precision."""
    first = tl.program_id(0).to(tl.int64) * _BLOCK
    at = first + tl.arange(0, _BLOCK)
    error = tl.load(draws + at, at < size, 0.0) - tl.load(y + at % each, at < size, 0.0)
    count, squares = tl.minimum(size - first, _BLOCK), tl.sum((error * error).to(tl.float64))
    return at, error, count.to(tl.float64), squares, tl.exp(-2 * log_scale)


@kernel(warps=8)
def _forward(
    draws: Floats,
    log_scales: Floats,
    y: Floats,
    size: tl.int64,
    each: tl.int64,
    share: tl.float64,
    out: Floats,
) -> None:
    log_scale = tl.load(log_scales).to(tl.float64)
    _, _, count, squares, precision = _errors(draws, log_scale, y, size, each)
    nll = 0.5 * precision * squares + count * (log_scale + 0.91893853320467274)
    tl.store(out + tl.program_id(0), nll * share)


@kernel(warps=8)
def _backward(
    draws: Floats,
    log_scales: Floats,
    y: Floats,
    size: tl.int64,
    each: tl.int64,
    share: tl.float64,
    grad: Floats,
    grad_draws: Floats,
    grad_log_scale: Floats,
) -> None:
    log_scale, g = tl.load(log_scales).to(tl.float64), tl.load(grad).to(tl.float64) * share
    at, error, count, squares, precision = _errors(draws, log_scale, y, size, each)
    tl.store(grad_draws + at, (g * precision).to(tl.float32) * error, at < size)
    tl.store(grad_log_scale + tl.program_id(0), g * (count - precision * squares))


def _arguments(draws: Tensor, log_scale: Tensor, y: Tensor) -> tuple[int, tuple[object, ...]]:
    (samples, rows, outputs), size = draws.shape, draws.numel()
    arrays = draws.contiguous(), sized(log_scale, 1), sized(y, rows * outputs)
    return ceil_div(size, _BLOCK.value), (*arrays, size, rows * outputs, 1 / max(samples * rows, 1))


def gaussian_nll(draws: Tensor, log_scale: Tensor, y: Tensor, options: NoOptions) -> Tensor:
    programs, arguments = _arguments(draws, log_scale, y)
    _forward(programs, *arguments, parts := parts_of_sum(draws, programs))
    return add_up(parts)


def gaussian_nll_backward(
    grad: Tensor, draws: Tensor, log_scale: Tensor, y: Tensor, options: NoOptions
) -> tuple[Tensor, Tensor]:
    programs, arguments = _arguments(draws, log_scale, y)
    grad_draws, parts = draws.new_empty(draws.shape), parts_of_sum(draws, programs)
    _backward(programs, *arguments, sized(grad, 1), grad_draws, parts)
    return grad_draws, add_up(parts)
