"""The KL divergence of Beta sticks from their prior, in float64."""

import math

import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import add_up, by_name, ceil_div, parts_of_sum
from fastsb.kernels.triton._beta import load_sticks
from fastsb.kernels.triton._launch import kernel
from fastsb.kernels.triton._math import log_gamma, trigamma
from fastsb.kernels.triton._types import Floats

_BLOCK = tl.constexpr(128)


@kernel()
def _divergence(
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
    grad_a: Floats,
    grad_b: Floats,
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
    shared = (x - alpha + (y - beta)) * trigamma(x + y)
    da, db = (x - alpha) * trigamma(x) - shared, (y - beta) * trigamma(y) - shared
    tl.store(grad_a + at, tl.where(logs != 0, da * x, da) * weight, at < size)
    tl.store(grad_b + at, tl.where(logs != 0, db * y, db) * weight, at < size)


def beta_kl(args: arguments.BetaKL) -> tuple[Tensor, ...]:
    a, size, summed = args.a, args.a.numel(), args.weight is not None
    programs = ceil_div(size, _BLOCK.value)
    grad_a, grad_b = a.new_empty(a.shape), a.new_empty(a.shape)
    out = parts_of_sum(a, programs) if summed else a.new_empty(a.shape)
    prior = math.lgamma(args.alpha) + math.lgamma(args.beta) - math.lgamma(args.alpha + args.beta)
    shared = by_name(args, a=size, b=size) | {"size": size, "summed": summed, "prior": prior}
    weight = args.weight if summed else 1.0
    _divergence(programs, shared=shared, weight=weight, out=out, grad_a=grad_a, grad_b=grad_b)
    return add_up(out) if summed else out, grad_a, grad_b
