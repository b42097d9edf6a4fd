"""Beta draws in float64 with their implicit gradients, as the reference defines them."""

import triton
import triton.language as tl

from fastsb.kernels.triton._math import log_gamma, log_sigmoids
from fastsb.kernels.triton._noise import words

_ATTEMPTS, _MOST_TERMS = tl.constexpr(12), tl.constexpr(10_000)


@triton.jit
def load_sticks(pointers: tl.tensor, inside: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """Load a or b in float64.

    A value that is not positive and finite becomes NaN, since raising an error would need a
    synchronisation.
    """
    value = tl.load(pointers, inside, 1.0).to(tl.float64)
    value = tl.where(logs != 0, tl.exp(value), value)
    return tl.where((value > 1e-45) & (value < 3.4e38), value, float("nan"))


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return (word.to(tl.float64) + 0.5) * 2.0**-32


@triton.jit
def draw_logits(
    a: tl.tensor, b: tl.tensor, seed: tl.tensor, sample: tl.tensor, layer: tl.tensor
) -> tl.tensor:
    """Draw logit ν for a vector of layers, as the difference of two log-Gamma draws that are made
    side by side.
    """
    side = tl.arange(0, 2)[None, :]
    shape = tl.where(side == 0, a[:, None], b[:, None])
    d = shape + 2 / 3
    c = 1 / tl.sqrt(9 * d)
    pending, attempt = shape > 0, tl.zeros((), tl.int32)
    value, boost = shape, shape
    while (attempt < _ATTEMPTS) & (tl.max(pending.to(tl.int32)) != 0):
        w0, w1, w2, w3 = words(seed, layer.to(tl.int64)[:, None], sample, 1 + side + 2 * attempt)
        x = tl.sqrt(-2 * tl.log(_uniform(w0))) * tl.cos(6.283185307179586 * _uniform(w1))
        root = 1 + c * x
        v = root * root * root
        accepted = pending & (tl.log(_uniform(w2)) < 0.5 * x * x + d * (1 - v + tl.log(v)))
        value, boost = tl.where(accepted, d * v, value), tl.where(accepted, _uniform(w3), boost)
        pending &= ~accepted
        attempt += 1
    draws = tl.log(value) + tl.log(boost) / shape
    return tl.sum(tl.where(side == 0, draws, -draws), 1)


@triton.jit
def _advance(
    now: tl.tuple, term: tl.tuple, before: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return now + term * before, where each is a value with its derivatives in a and b."""
    return (
        now[0] + term[0] * before[0],
        now[1] + term[0] * before[1] + term[1] * before[0],
        now[2] + term[0] * before[2] + term[2] * before[0],
    )


@triton.jit
def _scaled(x: tl.tuple, r: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return x[0] * r, x[1] * r, x[2] * r


@triton.jit
def _cdf_fraction(
    a: tl.tensor, b: tl.tensor, x: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the fraction of DLMF 8.17.22 and its derivatives.

    The recurrence of its convergents p / q has one division on its critical path, where Lentz's
    method has four.
    """
    zero = tl.zeros(x.shape, tl.float64)
    r = 1 / (a + 1)
    p = (zero + 1, zero, zero)
    q = (1 - (a + b) * x * r, (b - 1) * x * r * r, -x * r)
    p_before, q_before = p, p
    c, ca, cb = zero, zero, zero
    pending, m = x == x, tl.full((), 1, tl.float64)
    while (m < _MOST_TERMS) & (tl.max(pending.to(tl.int32)) != 0):
        n = a + 2 * m
        r = 1 / ((n - 1) * n * (n + 1))
        below, above = r * (n + 1), r * (n - 1)
        t = m * (b - m) * x * below
        even = (t, -t * (2 * n - 1) * below, m * x * below)
        t = -(a + m) * (a + b + m) * x * above
        odd = (t, -((a + b + n) * x + t * (2 * n + 1)) * above, -(a + m) * x * above)
        p_before, q_before = _advance(p, even, p_before), _advance(q, even, q_before)
        p, q = _advance(p_before, odd, p), _advance(q_before, odd, q)
        r = 1 / q[0]
        p, q = _scaled(p, r), _scaled(q, r)
        p_before, q_before = _scaled(p_before, r), _scaled(q_before, r)
        da, db = p[1] - p[0] * q[1], p[2] - p[0] * q[2]
        change = tl.abs(p[0] - c) + tl.abs(da - ca) + tl.abs(db - cb)
        c = tl.where(pending, p[0], c)
        ca, cb = tl.where(pending, da, ca), tl.where(pending, db, cb)
        pending &= change >= 1e-11 * c
        m += 1
    return c, ca, cb


@triton.jit
def slopes(
    a: tl.tensor, b: tl.tensor, logit: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the gradient of logit ν in a and b at a fixed quantile."""
    on, off = log_sigmoids(logit)
    # Where the fraction converges slowly, use 1 - ν ~ Beta(b, a), whose logit is the negative.
    mirrored = tl.exp(on) * (a + b + 2) > a + 1
    a, b = tl.where(mirrored, b, a), tl.where(mirrored, a, b)
    on, off = tl.where(mirrored, off, on), tl.where(mirrored, on, off)
    c, ca, cb = _cdf_fraction(a, b, tl.where(wanted, tl.exp(on), 0.0))
    both = log_gamma(a + b)[1]
    da = (c * (on + both - log_gamma(a + 1)[1]) + ca) / a
    db = (c * (off + both - log_gamma(b)[1]) + cb) / a
    return tl.where(mirrored, db, -da), tl.where(mirrored, da, -db)
