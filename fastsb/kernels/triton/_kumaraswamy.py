"""Kumaraswamy sticks and their products, carried as ln(-ln ·) in float64 as in the reference.

A program has 32 sticks. It redraws those before its own, so that no program waits for another.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastsb._types import Options
from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import add_up, by_name, ceil_div, parts_of_sum, sized
from fastsb.kernels.triton._launch import kernel, loop
from fastsb.kernels.triton._math import expm1, log1p, log_cumsum_exp, log_gamma, trigamma
from fastsb.kernels.triton._noise import uniform
from fastsb.kernels.triton._types import Doubles, Floats, Longs

_BLOCK = tl.constexpr(32)
_EULER, _TINY = tl.constexpr(0.5772156649015329), tl.constexpr(-36.0)


@triton.jit
def _log1mexp(x: tl.tensor) -> tl.tensor:
    return tl.where(x > -0.6931471805599453, tl.log(-expm1(x)), log1p(-tl.exp(x)))


@triton.jit
def _draw(
    log_as: tl.tensor, log_bs: tl.tensor, seed: tl.tensor, k: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return ln a, ln b, t = ln v / b, and ln(-ln u)."""
    log_a = tl.load(log_as + k, inside, 0.0).to(tl.float64)
    log_b = tl.load(log_bs + k, inside, 0.0).to(tl.float64)
    t = tl.log(uniform(seed, k.to(tl.int64), 0).to(tl.float64)) * tl.exp(-log_b)
    return log_a, log_b, t, tl.where(t < _TINY, t, tl.log(-_log1mexp(t))) - log_a


@kernel()
def _forward(
    log_a: Floats,
    log_b: Floats,
    seed: Longs,
    size: tl.int32,
    alpha: tl.float64,
    products: Doubles,
    log_alpha: tl.float64,
    out: Floats,
    parts: Floats,
) -> None:
    first, seed = tl.program_id(0) * _BLOCK, tl.load(seed)
    before = tl.full((), -float("inf"), tl.float64)
    for start in loop(0, first, 128):
        j = start + tl.arange(0, 128)
        earlier = tl.where(j < first, _draw(log_a, log_b, seed, j, j < first)[3], -float("inf"))
        top = tl.maximum(tl.max(earlier), before)
        before = top + tl.log(tl.sum(tl.exp(earlier - top)) + tl.exp(before - top))
    k = first + tl.arange(0, _BLOCK)
    log_a, log_b, _, sticks = _draw(log_a, log_b, seed, k, k < size)
    s = log_cumsum_exp(sticks, before)
    tl.store(products + k, s, k < size)
    tl.store(out + k, -tl.exp(s), k < size)
    tl.store(out + size + k, tl.where(s < _TINY, s, _log1mexp(-tl.exp(s))), k < size)
    harmonic = log_gamma(tl.exp(log_b) + 1)[1] + _EULER
    kl = (tl.exp(-log_a) * alpha - 1) * harmonic + log_a + log_b + expm1(-log_b) - log_alpha
    tl.store(parts + tl.program_id(0), tl.sum(tl.where(k < size, kl, 0.0)))


@kernel()
def _backward(
    log_a: Floats,
    log_b: Floats,
    seed: Longs,
    size: tl.int32,
    alpha: tl.float64,
    products: Doubles,
    grad: Floats,
    grad_kl: Floats,
    grad_log_a: Floats,
    grad_log_b: Floats,
) -> None:
    """Compute the sticks' gradients.

    The product s_k has the slope e^(stick_j - s_k) in each stick j <= k.
    """
    first = tl.program_id(0) * _BLOCK
    j = first + tl.arange(0, _BLOCK)
    log_a, log_b, t, sticks = _draw(log_a, log_b, tl.load(seed), j, j < size)
    terms = tl.zeros((_BLOCK, _BLOCK), tl.float64)
    for start in loop(first, size, _BLOCK):
        k = start + tl.arange(0, _BLOCK)
        s = tl.load(products + k, k < size, 0.0)
        e = tl.exp(s)
        upstream = tl.load(grad + size + k, k < size, 0.0) * tl.where(s < _TINY, 1.0, e / expm1(e))
        upstream -= tl.load(grad + k, k < size, 0.0) * e
        later = (j[:, None] <= k[None, :]) & (k[None, :] < size)
        terms += tl.where(later, tl.exp(sticks[:, None] - s[None, :]) * upstream[None, :], 0.0)
    g, g_kl = tl.sum(terms, 1), tl.load(grad_kl).to(tl.float64)
    slope = tl.where(t < _TINY, -t, t / (_log1mexp(t) * expm1(-t)))
    b, ratio = tl.exp(log_b), tl.exp(-log_a) * alpha
    harmonic = log_gamma(b + 1)[1] + _EULER
    tl.store(grad_log_a + j, g_kl * (1 - ratio * harmonic) - g, j < size)
    kl_slope = (ratio - 1) * trigamma(b + 1) * b - expm1(-log_b)
    tl.store(grad_log_b + j, g_kl * kl_slope + g * slope, j < size)


def _draw_products(args: arguments.Kumaraswamy) -> tuple[int, Options]:
    """Run the forward pass.

    Return the number of programs, and the kernels' arguments with its results among them.
    """
    like, size = args.log_a, args.log_a.numel()
    programs, shared = ceil_div(size, _BLOCK.value), by_name(args, log_a=size, log_b=size)
    shared |= {"size": size, "out": like.new_empty(2, size), "parts": parts_of_sum(like, programs)}
    shared["products"] = like.new_empty(size, dtype=torch.float64)
    _forward(programs, shared=shared, log_alpha=math.log(args.alpha))
    return programs, shared


def kumaraswamy(args: arguments.Kumaraswamy) -> tuple[Tensor, Tensor]:
    _, shared = _draw_products(args)
    return shared["out"], add_up(shared["parts"])


def kumaraswamy_backward(
    args: arguments.Kumaraswamy, grad: Tensor, grad_kl: Tensor
) -> tuple[Tensor, ...]:
    (programs, shared), size = _draw_products(args), args.log_a.numel()
    grads = {"grad_log_a": grad.new_empty(size), "grad_log_b": grad.new_empty(size)}
    shared |= {"grad": sized(grad, 2 * size), "grad_kl": sized(grad_kl, 1)}
    _backward(programs, shared=shared, **grads)
    return tuple(grads.values())
