"""The Gaussian likelihood. It is small; fusing it saves launches."""

import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import add_up, by_name, ceil_div, parts_of_sum
from fastsb.kernels.triton._launch import kernel
from fastsb.kernels.triton._types import Floats

_BLOCK = tl.constexpr(2048)


@kernel(warps=8)
def _nll(
    draws: Floats,
    log_scale: Floats,
    y: Floats,
    size: tl.int64,
    each: tl.int64,
    share: tl.float64,
    out: Floats,
    grad_draws: Floats,
    grad_log_scale: Floats,
) -> None:
    first, log_scale = tl.program_id(0).to(tl.int64) * _BLOCK, tl.load(log_scale).to(tl.float64)
    at, precision = first + tl.arange(0, _BLOCK), tl.exp(-2 * log_scale)
    error = tl.load(draws + at, at < size, 0.0) - tl.load(y + at % each, at < size, 0.0)
    count = tl.minimum(size - first, _BLOCK).to(tl.float64)
    squares = precision * tl.sum((error * error).to(tl.float64))
    nll = 0.5 * squares + count * (log_scale + 0.91893853320467274)
    tl.store(out + tl.program_id(0), nll * share)
    tl.store(grad_draws + at, (precision * share).to(tl.float32) * error, at < size)
    tl.store(grad_log_scale + tl.program_id(0), (count - squares) * share)


def gaussian_nll(args: arguments.GaussianNLL) -> tuple[Tensor, ...]:
    (samples, rows, outputs), size = args.draws.shape, args.draws.numel()
    shared = by_name(args, draws=size, y=rows * outputs)
    shared |= {"size": size, "each": rows * outputs, "share": 1 / max(samples * rows, 1)}
    programs, grad_draws = ceil_div(size, _BLOCK.value), args.draws.new_empty(args.draws.shape)
    out, parts = parts_of_sum(grad_draws, programs), parts_of_sum(grad_draws, programs)
    _nll(programs, shared=shared, out=out, grad_draws=grad_draws, grad_log_scale=parts)
    return add_up(out), grad_draws, add_up(parts)
