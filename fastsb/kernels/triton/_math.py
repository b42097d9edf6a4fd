"""Elementary and special functions. The interpreter has only those in `tl`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fastsb.kernels.triton._launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
# The asymptotic series are good to 1e-12 from here on; recurrences lift smaller arguments.
_SERIES_FROM = tl.constexpr(8)


@triton.jit
def split(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split a flat index into its position on one axis, and the index over the other axes."""
    return index % size, index // size


@triton.jit
def is_live(mask: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    """Return whether a mask is above the cutoff.

    A NaN counts as live, so that it reaches the output.
    """
    return ~(tl.abs(mask) <= cutoff)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return e^x to the last bit.

    On a GPU, float32 `tl.exp` loses one more bit for each doubling of x.
    """
    return tl.exp(x) if _INTERPRETED else libdevice.exp(x)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round float32 values to the nearest with 10 bits of fraction, and ties away from zero."""
    if _INTERPRETED:
        # The interpreter cannot run PTX, so it gets the same rounding in integer arithmetic.
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounded = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        rounded = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
    return rounded


@triton.jit
def add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Return total + left @ right. Every kernel multiplies matrices through this function.

    Tensor cores drop the last 13 bits of a float32 operand, which would shrink the average product
    by 0.07%. The operands are therefore rounded first.
    """
    if PRECISION == "tf32" and left.dtype == tl.float32:
        left, right = round_to_tf32(left), round_to_tf32(right)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Return ln(1 + x). The quotient undoes the rounding of 1 + x."""
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / (u - 1)))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    u = exp(x)
    return tl.where(u == 1, x, tl.where(tl.abs(x) > 1, u - 1, (u - 1) * (x / tl.log(u))))


@triton.jit
def sigmoids(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return σ(x) and σ(-x), each with full relative precision."""
    e = exp(-tl.abs(x))
    small = e / (1 + e)
    return tl.where(x > 0, 1 - small, small), tl.where(x > 0, small, 1 - small)


@triton.jit
def log_sigmoids(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return ln σ(x) and ln σ(-x)."""
    tail = log1p(exp(-tl.abs(x)))
    return tl.where(x > 0, 0.0, x) - tail, tl.where(x > 0, -x, 0.0) - tail


@triton.jit
def log_cumsum_exp(x: tl.tensor, before: tl.tensor) -> tl.tensor:
    """Return ln(e^before + Σ_{j <= k} e^x_j) for each k of a short vector."""
    k = tl.arange(0, x.shape[0])
    terms = tl.where(k[None, :] <= k[:, None], x[None, :], -float("inf"))
    top = tl.maximum(tl.max(terms, 1), before)
    return top + tl.log(tl.sum(tl.exp(terms - top[:, None]), 1) + tl.exp(before - top))


@triton.jit
def log_gamma(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return ln Γ(x) and its derivative ψ(x), in float64."""
    small = x < _SERIES_FROM
    product, slope = x, tl.full(x.shape, 1, tl.float64)
    for i in tl.static_range(1, _SERIES_FROM):
        product, slope = product * (x + i), slope * (x + i) + product
    product, slope = tl.where(small, product, 1.0), tl.where(small, slope, 0.0)
    x = tl.where(small, x + _SERIES_FROM, x)
    r, log_x = 1 / x, tl.log(x)
    s = r * r
    value = r * (1 / 12 + s * (-1 / 360 + s * (1 / 1260 + s * (-1 / 1680 + s * (1 / 1188)))))
    tail = s * (1 / 12 + s * (-1 / 120 + s * (1 / 252 + s * (-1 / 240 + s * (1 / 132)))))
    value += (x - 0.5) * log_x - x + 0.91893853320467274 - tl.log(product)
    return value, log_x - 0.5 * r - slope / product - tail


@triton.jit
def trigamma(x: tl.tensor) -> tl.tensor:
    small = x < _SERIES_FROM
    # These hold Σ 1 / (x + i)² as one fraction.
    top, bottom = tl.full(x.shape, 1, tl.float64), x * x
    for i in tl.static_range(1, _SERIES_FROM):
        top, bottom = top * (x + i) * (x + i) + bottom, bottom * (x + i) * (x + i)
    r = 1 / tl.where(small, x + _SERIES_FROM, x)
    s = r * r
    tail = 1 + s * (1 / 6 + s * (-1 / 30 + s * (1 / 42 + s * (-1 / 30 + s * (5 / 66)))))
    return tl.where(small, top / bottom, 0.0) + 0.5 * s + r * tail
