"""The KL divergence of Beta sticks from their prior, in float64."""

import math

import triton.language as tl
from torch import Tensor

from fastsb.kernels._types import KLOptions
from fastsb.kernels.triton._beta import load_sticks
from fastsb.kernels.triton._launch import Floats, add_up, ceil_div, kernel, parts_of_sum, sized
from fastsb.kernels.triton._math import log_gamma, trigamma

_BLOCK = tl.constexpr(128)


@kernel()
def _forward(
    a: Floats,
    b: Floats,
    out: Floats,
    size: tl.int64,
    logs: tl.int32,
    alpha: tl.float64,
    beta: tl.float64,
    summed: tl.int32,
    weight: tl.float64,
    prior: tl.float64,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    x, y = load_sticks(a + at, at < size, logs), load_sticks(b + at, at < size, logs)
    first, second, both = log_gamma(x), log_gamma(y), log_gamma(x + y)
    kl = both[0] - first[0] - second[0] + prior
    kl += (x - alpha) * (first[1] - both[1]) + (y - beta) * (second[1] - both[1])
    if summed != 0:
        tl.store(out + tl.program_id(0), tl.sum(tl.where(at < size, kl, 0.0)) * weight)
    else:
        tl.store(out + at, kl, at < size)


@kernel()
def _backward(
    a: Floats,
    b: Floats,
    grad: Floats,
    grad_a: Floats,
    grad_b: Floats,
    size: tl.int64,
    logs: tl.int32,
    alpha: tl.float64,
    beta: tl.float64,
    summed: tl.int32,
    weight: tl.float64,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    x, y = load_sticks(a + at, at < size, logs), load_sticks(b + at, at < size, logs)
    g = tl.load(grad + tl.where(summed != 0, 0, at), at < size, 0.0).to(tl.float64) * weight
    both = (x - alpha + (y - beta)) * trigamma(x + y)
    da, db = g * ((x - alpha) * trigamma(x) - both), g * ((y - beta) * trigamma(y) - both)
    tl.store(grad_a + at, tl.where(logs != 0, da * x, da), at < size)
    tl.store(grad_b + at, tl.where(logs != 0, db * y, db), at < size)


def _settings(size: int, options: KLOptions) -> tuple[float, ...]:
    summed = options.weight is not None
    return size, *options[:3], summed, 1.0 if options.weight is None else options.weight


def beta_kl(a: Tensor, b: Tensor, options: KLOptions) -> Tensor:
    (_, alpha, beta, weight), size = options, a.numel()
    programs = ceil_div(size, _BLOCK.value)
    out = a.new_empty(a.shape) if weight is None else parts_of_sum(a, programs)
    prior = math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
    _forward(programs, a.contiguous(), sized(b, size), out, *_settings(size, options), prior)
    return out if weight is None else add_up(out)


def beta_kl_backward(
    grad: Tensor, a: Tensor, b: Tensor, options: KLOptions
) -> tuple[Tensor, Tensor]:
    size, grads = a.numel(), (a.new_empty(a.shape), a.new_empty(a.shape))
    arrays = a.contiguous(), sized(b, size), sized(grad, size if options.weight is None else 1)
    _backward(ceil_div(size, _BLOCK.value), *arrays, *grads, *_settings(size, options))
    return grads
