"""Local winner-take-all on (outer, U, inner). A thread has whole blocks, and loops over U."""

import triton
import triton.language as tl
from torch import Tensor

from fastsb._types import Options
from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import add_up, by_name, ceil_div, parts_of_sum, sized
from fastsb.kernels.triton._launch import PASSES, kernel, loop, variants
from fastsb.kernels.triton._math import exp, split
from fastsb.kernels.triton._noise import gumbel, logistic, uniform
from fastsb.kernels.triton._types import Floats, Longs

_BLOCK = tl.constexpr(512)


@triton.jit
def _locate(
    blocks: tl.tensor, competitors: tl.tensor, inner: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's blocks, where their first competitors are, and which of them exist."""
    block = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    i, outer = split(block, inner)
    return block, outer * competitors * inner + i, block < blocks


@triton.jit
def _noisy(
    x: tl.tensor, seed: tl.tensor, block: tl.tensor, u: tl.tensor, competitors: tl.tensor
) -> tl.tensor:
    if competitors != 2:
        x += gumbel(uniform(seed, block, u))
    elif u == 0:
        x += logistic(uniform(seed, block, u))
    return x


@triton.jit
def _posterior(
    h: tl.tensor, valid: tl.tensor, competitors: tl.tensor, inner: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return max h, ln Σ e^(h - max) and Σ q ln q, for q = softmax h."""
    top = tl.load(h, valid, 0.0)
    for u in loop(1, competitors):
        top = tl.maximum(top, tl.load(h + u * inner.to(tl.int64), valid, 0.0))
    total = tl.zeros((_BLOCK,), tl.float32)
    weighted = total
    for u in loop(0, competitors):
        x = tl.load(h + u * inner.to(tl.int64), valid, 0.0) - top
        total += exp(x)
        weighted += exp(x) * x
    return top, tl.log(total), weighted / total - tl.log(total)


@variants(PASSES)
def _compete(
    h: Floats,
    blocks: tl.int64,
    competitors: tl.int32,
    inner: tl.int64,
    temperature: Floats,
    seed: Longs,
    scaled: tl.int32,
    grad: Floats,
    # The kernel writes the parts of the KL's sum here, or for BACKWARD reads its gradient.
    kl: Floats,
    out: Floats,
    BACKWARD: tl.constexpr,
) -> None:
    block, first, valid = _locate(blocks, competitors, inner)
    seed, temperature = tl.load(seed), tl.load(temperature)
    top, total = tl.full((_BLOCK,), -3e38, tl.float32), tl.zeros((_BLOCK,), tl.float32)
    expected = total
    for u in loop(0, competitors):
        at = first + u * inner.to(tl.int64)
        x = tl.load(h + at, valid, 0.0)
        noisy = _noisy(x, seed, block, u, competitors)
        new = tl.maximum(top, noisy)
        factor, term = exp((top - new) / temperature), exp((noisy - new) / temperature)
        top, total = new, total * factor + term
        if BACKWARD:
            g = tl.load(grad + at, valid, 0.0)
            expected = expected * factor + term * tl.where(scaled != 0, g * x, g)
    expected = tl.div_rn(expected, total)
    most, log_total, negentropy = _posterior(h + first, valid, competitors, inner)
    for u in loop(0, competitors):
        at = first + u * inner.to(tl.int64)
        x = tl.load(h + at, valid, 0.0)
        xi = exp((_noisy(x, seed, block, u, competitors) - top) / temperature) / total
        if BACKWARD:
            g, log_q = tl.load(grad + at, valid, 0.0), x - most - log_total
            dx = (tl.where(scaled != 0, g * x, g) - expected) / temperature
            dx = xi * (dx + tl.where(scaled != 0, g, 0.0))
            tl.store(out + at, dx + tl.load(kl) * exp(log_q) * (log_q - negentropy), valid)
        else:
            tl.store(out + at, tl.where(scaled != 0, xi * x, xi), valid)
    if not BACKWARD:
        terms = negentropy.to(tl.float64) + tl.log(competitors.to(tl.float64))
        tl.store(kl + tl.program_id(0), tl.sum(tl.where(valid, terms, 0.0)))


@kernel()
def _keep_winners(
    h: Floats, blocks: tl.int64, competitors: tl.int32, inner: tl.int64, kept: Floats, out: Floats
) -> None:
    """Keep the largest unit of each block. As in argmax, the first NaN wins."""
    _, first, valid = _locate(blocks, competitors, inner)
    top, winner = tl.load(h + first, valid, 0.0), tl.zeros((_BLOCK,), tl.int32)
    for u in loop(1, competitors):
        x = tl.load(h + first + u * inner.to(tl.int64), valid, 0.0)
        better = ~(x <= top) & (top == top)
        top, winner = tl.where(better, x, top), tl.where(better, u, winner)
    for u in loop(0, competitors):
        at = first + u * inner.to(tl.int64)
        tl.store(out + at, tl.load(kept + at, valid & (winner == u), 0.0), valid)


def _grid(args: arguments.Compete | arguments.Winners) -> tuple[int, Options]:
    """Return the number of programs, and the arguments that all the kernels take."""
    outer, competitors, inner = args.h.shape
    sizes = {"blocks": outer * inner, "competitors": competitors, "inner": inner}
    return ceil_div(outer * inner, _BLOCK.value), by_name(args, h=args.h.numel()) | sizes


def compete(args: arguments.Compete) -> tuple[Tensor, Tensor]:
    programs, shared = _grid(args)
    out, parts = args.h.new_empty(args.h.shape), parts_of_sum(args.h, programs)
    _compete["forward"](programs, shared=shared, grad=out, kl=parts, out=out)
    return out, add_up(parts) / args.rows


def compete_backward(args: arguments.Compete, grad: Tensor, grad_kl: Tensor) -> tuple[Tensor]:
    (programs, shared), out = _grid(args), args.h.new_empty(args.h.shape)
    grad, grad_kl = sized(grad, out.numel()), sized((grad_kl + args.kl_weight) / args.rows, 1)
    _compete["backward"](programs, shared=shared, grad=grad, kl=grad_kl, out=out)
    return (out,)


def winners(args: arguments.Winners) -> Tensor:
    return winners_backward(args, args.h)[0]


def winners_backward(args: arguments.Winners, grad: Tensor) -> tuple[Tensor]:
    (programs, shared), out = _grid(args), args.h.new_empty(args.h.shape)
    _keep_winners(programs, shared=shared, kept=sized(grad, out.numel()), out=out)
    return (out,)
