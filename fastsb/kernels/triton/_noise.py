"""Noise from the reference's Philox stream, by position."""

import triton
import triton.language as tl

from fastsb.kernels.triton._math import sigmoids

# fmt: off
_CENTRE = tl.constexpr((
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
))
_TAILS = tl.constexpr((
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
))
# fmt: on


@triton.jit
def words(
    seed: tl.tensor, index: tl.tensor, sample: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the four words of a counter with a 64-bit `index`."""
    low, high = index.to(tl.uint32), (index >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, tl.cast(sample, tl.uint32), tl.cast(stream, tl.uint32))


@triton.jit
def centred(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * 2.0**-23


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor, sample: tl.tensor) -> tl.tensor:
    """Return the uniform at each 64-bit position of stream 0.

    Four neighbours repeat one counter.
    """
    w0, w1, w2, w3 = words(seed, position >> 2, sample, 0)
    odd = position & 1 != 0
    return centred(tl.where(position & 2 != 0, tl.where(odd, w3, w2), tl.where(odd, w1, w0)))


@triton.jit
def four_uniforms(seed: tl.tensor, index: tl.tensor, sample: tl.tensor) -> tl.tensor:
    """Return the uniforms (n, 4) at the positions from 4 * index on, for a vector of indices."""
    w0, w1, w2, w3 = words(seed, index, sample, 0)
    return centred(tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (index.shape[0], 4)))


@triton.jit
def logistic(u: tl.tensor) -> tl.tensor:
    return tl.log(tl.div_rn(u, 1 - u))


@triton.jit
def gumbel(u: tl.tensor) -> tl.tensor:
    return -tl.log(-tl.log(u))


@triton.jit
def concrete(
    logit: tl.tensor, u: tl.tensor, temperature: tl.tensor, hard: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a Concrete draw, or the Bernoulli draw that it relaxes, and the former's slope in the
    logit.

    A NaN logit stays NaN.
    """
    x = logit + logistic(u)
    on, off = sigmoids(x / temperature)
    step = tl.where(x > 0, 1.0, tl.where(x <= 0, 0.0, x))
    return tl.where(hard != 0, step, on), on * off / temperature


@triton.jit
def normal(u: tl.tensor) -> tl.tensor:
    """Return the standard normal quantile, √2 erfinv(2u - 1), by the polynomials of Giles
    (2010).
    """
    w = -tl.log(4 * u * (1 - u))
    quantile = tl.where(w < 5, _horner(w - 2.5, _CENTRE), _horner(tl.sqrt(w) - 3, _TAILS))
    return quantile * ((2 * u - 1) * 1.41421356)


@triton.jit
def _horner(x: tl.tensor, coefficients: tl.constexpr) -> tl.tensor:
    total = x * coefficients[0] + coefficients[1]
    for i in tl.static_range(2, 9):
        total = total * x + coefficients[i]
    return total
