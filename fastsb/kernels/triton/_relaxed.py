"""Concrete and Gumbel-softmax draws. Backward regenerates the noise."""

import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton import _noise
from fastsb.kernels.triton._arrays import by_name, ceil_div, sized
from fastsb.kernels.triton._launch import Kernel, kernel, loop, variants
from fastsb.kernels.triton._math import exp, split
from fastsb.kernels.triton._types import Floats, Longs

_QUADS = tl.constexpr(256)
_TILES = {
    "few": {"ROWS": 128, "CLASSES": 4},
    "many": {"ROWS": 8, "CLASSES": 64},
}


@kernel()
def _concrete_forward(
    logits: Floats,
    seed: Longs,
    out: Floats,
    size: tl.int64,
    samples: tl.int32,
    temperature: tl.float32,
    hard: tl.int32,
) -> None:
    flat = tl.program_id(0).to(tl.int64) * _QUADS + tl.arange(0, _QUADS)
    index, sample = split(flat, tl.cdiv(size, 4))
    at = index[:, None] * 4 + tl.arange(0, 4)[None, :]
    valid = (sample[:, None] < samples) & (at < size)
    u = _noise.four_uniforms(tl.load(seed), index, sample)
    z = _noise.concrete(tl.load(logits + at, valid, 0.0), u, temperature, hard)[0]
    tl.store(out + sample[:, None] * size + at, z, valid)


@kernel()
def _concrete_backward(
    logits: Floats,
    seed: Longs,
    grad: Floats,
    out: Floats,
    size: tl.int64,
    samples: tl.int32,
    temperature: tl.float32,
) -> None:
    index = tl.program_id(0).to(tl.int64) * _QUADS + tl.arange(0, _QUADS)
    at = index[:, None] * 4 + tl.arange(0, 4)[None, :]
    logit, seed = tl.load(logits + at, at < size, 0.0), tl.load(seed)
    total = tl.zeros((_QUADS, 4), tl.float32)
    for sample in loop(0, samples):
        u = _noise.four_uniforms(seed, index, sample)
        total += tl.load(grad + at, at < size, 0.0) * _noise.concrete(logit, u, temperature, 0)[1]
        grad += size
    tl.store(out + at, total, at < size)


@triton.jit
def _noisy(
    logits: tl.tensor, seed: tl.tensor, sample: tl.tensor, at: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    noise = _noise.gumbel(_noise.uniform(seed, at, sample))
    return tl.load(logits + at, valid, -float("inf")) + noise


@triton.jit
def _raise_top(
    top: tl.tensor, x: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one step of an online softmax.

    Return the new maximum, the factor on the sums so far, and this piece's terms. The maximum
    starts finite, so that a piece of -inf gives zeros.
    """
    new = tl.maximum(top, tl.max(x, 1))
    return new, exp((top - new) / temperature), exp((x - new[:, None]) / temperature)


@variants(_TILES)
def _gumbel_forward(
    logits: Floats,
    seed: Longs,
    out: Floats,
    rows: tl.int64,
    classes: tl.int32,
    samples: tl.int32,
    temperature: tl.float32,
    hard: tl.int32,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    flat = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    row, sample = split(flat, rows)
    seed, step = tl.load(seed), tl.arange(0, CLASSES)[None, :]
    top, total = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    winner = tl.zeros((ROWS,), tl.int32)
    for first in loop(0, classes, CLASSES):
        valid = (sample < samples) & (first + step < classes)
        x = _noisy(logits, seed, sample, row * classes + first + step, valid)
        new, factor, terms = _raise_top(top, x, temperature)
        best = first + tl.min(tl.where(x == new[:, None], step, CLASSES), 1)
        winner = tl.where(new > top, best, winner)
        top, total = new, total * factor + tl.sum(terms, 1)
    for first in loop(0, classes, CLASSES):
        valid = (sample < samples) & (first + step < classes)
        x = _noisy(logits, seed, sample, row * classes + first + step, valid)
        y = exp((x - top[:, None]) / temperature) / total[:, None]
        y = tl.where((hard != 0) & (y == y), (first + step == winner[:, None]).to(tl.float32), y)
        tl.store(out + flat * classes + first + step, y, valid)


@variants(_TILES)
def _gumbel_backward(
    logits: Floats,
    seed: Longs,
    grad: Floats,
    out: Floats,
    rows: tl.int64,
    classes: tl.int32,
    samples: tl.int32,
    temperature: tl.float32,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    seed, step = tl.load(seed), tl.arange(0, CLASSES)[None, :]
    for sample in loop(0, samples):
        top, total = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
        inner = total
        for first in loop(0, classes, CLASSES):
            at, valid = row * classes + first + step, (row < rows) & (first + step < classes)
            x = _noisy(logits, seed, sample, at, valid)
            top, factor, terms = _raise_top(top, x, temperature)
            total = total * factor + tl.sum(terms, 1)
            inner = inner * factor + tl.sum(terms * tl.load(grad + at, valid, 0.0), 1)
        inner = tl.div_rn(inner, total)
        for first in loop(0, classes, CLASSES):
            at, valid = row * classes + first + step, (row < rows) & (first + step < classes)
            x = _noisy(logits, seed, sample, at, valid)
            y = exp((x - top[:, None]) / temperature) / total[:, None]
            g = y * (tl.load(grad + at, valid, 0.0) - inner[:, None]) / temperature
            tl.store(out + at, tl.load(out + at, valid & (sample > 0), 0.0) + g, valid)
        tl.debug_barrier()
        grad += rows.to(tl.int64) * classes


def concrete(args: arguments.Relaxed) -> Tensor:
    out, size = args.logits.new_empty(args.samples, *args.logits.shape), args.logits.numel()
    programs = ceil_div(args.samples * ceil_div(size, 4), _QUADS.value)
    _concrete_forward(programs, shared=by_name(args, logits=size), out=out, size=size)
    return out


def concrete_backward(args: arguments.Relaxed, grad: Tensor) -> tuple[Tensor]:
    out, size = grad.new_empty(args.logits.shape), args.logits.numel()
    shared = by_name(args, logits=size) | {"grad": sized(grad, args.samples * size)}
    _concrete_backward(ceil_div(size, 4 * _QUADS.value), shared=shared, out=out, size=size)
    return (out,)


def _over_rows(
    kernels: dict[str, Kernel], args: arguments.Relaxed, copies: int, **named: Tensor
) -> None:
    size, classes = args.logits.numel(), args.logits.shape[-1]
    launch, rows = kernels["few" if classes <= 16 else "many"], size // classes
    programs = ceil_div(copies * rows, launch.constants["ROWS"])
    launch(programs, shared=by_name(args, logits=size), rows=rows, classes=classes, **named)


def gumbel(args: arguments.Relaxed) -> Tensor:
    out = args.logits.new_empty(args.samples, *args.logits.shape)
    _over_rows(_gumbel_forward, args, args.samples, out=out)
    return out


def gumbel_backward(args: arguments.Relaxed, grad: Tensor) -> tuple[Tensor]:
    out = grad.new_empty(args.logits.shape)
    _over_rows(_gumbel_backward, args, 1, out=out, grad=sized(grad, args.samples * out.numel()))
    return (out,)
