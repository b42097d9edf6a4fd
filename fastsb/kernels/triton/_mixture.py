"""The central intervals of mixtures of Gaussians. The reference describes the method."""

import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import by_name, ceil_div
from fastsb.kernels.triton._launch import kernel, loop
from fastsb.kernels.triton._math import exp, split
from fastsb.kernels.triton._types import Floats

_BLOCK, _MOST_STEPS = tl.constexpr(128), tl.constexpr(200)


@triton.jit
def _standard_normal(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the distribution function and the density, by the fit in csrc/simd/math.h."""
    e, k = exp(-0.5 * x * x), 1 / (1 + 0.3 * tl.abs(x))
    p = ((0.0366494879 * k - 0.161174476) * k + 0.213040173) * k - 0.0596949309
    p = (((p * k + 0.131668046) * k + 0.098993361) * k + 0.120898284) * k + 0.119620062
    return tl.where(x > 0, 1 - e * k * p, e * k * p), 0.39894228 * e


@kernel(warps=4)
def _interval(
    means: Floats,
    scales: Floats,
    weights: Floats,
    components: tl.int32,
    columns: tl.int64,
    scale_component_stride: tl.int64,
    scale_column_stride: tl.int64,
    tail: tl.float32,
    z: tl.float32,
    ends: Floats,
) -> None:
    side, block = split(tl.program_id(0).to(tl.int64), 2)
    column, sign = block * _BLOCK + tl.arange(0, _BLOCK), (1 - 2 * side).to(tl.float32)
    valid, zeros = column < columns, tl.zeros((_BLOCK,), tl.float32)
    means, scales = means + column, scales + column * scale_column_stride
    first = sign * tl.load(means, valid, 0.0)
    low, high, least_scale = zeros + float("inf"), zeros - float("inf"), zeros + float("inf")
    shift, square, poison = zeros, zeros, zeros
    for c in loop(0, components):
        mean, weight = sign * tl.load(means + c * columns, valid, 0.0), tl.load(weights + c)
        scale = tl.load(scales + c * scale_component_stride, valid, 1.0)
        poison += 0 * (mean + scale)  # A GPU's minimum and maximum drop a NaN.
        scale = tl.maximum(scale, 1e-30)
        low, high = tl.minimum(low, mean + z * scale), tl.maximum(high, mean + z * scale)
        least_scale, shift = tl.minimum(least_scale, scale), shift + weight * (mean - first)
        square += weight * ((mean - first) * (mean - first) + scale * scale)
    x = first + shift + z * tl.sqrt(tl.maximum(square - shift * shift, 0.0))
    x = tl.where(x > low, tl.minimum(x, high), low)
    tolerance, pending = 0.01 * least_scale / (1 - z), (low < high) & (poison == 0)
    last_step, earlier_step, steps = high - low, 2 * (high - low), 0
    while (steps < _MOST_STEPS) & (tl.max(pending.to(tl.int32)) != 0):
        cdf, density, slope = zeros, zeros, zeros
        for c in loop(0, components):
            mean, weight = sign * tl.load(means + c * columns, valid, 0.0), tl.load(weights + c)
            scale = tl.maximum(tl.load(scales + c * scale_component_stride, valid, 1.0), 1e-30)
            t = tl.minimum(tl.maximum((x - mean) / scale, -40.0), 40.0)
            below, height = _standard_normal(t)
            height *= weight / scale
            cdf, density, slope = cdf + weight * below, density + height, slope - height * t / scale
        low, high = tl.where(cdf < tail, x, low), tl.where(cdf < tail, high, x)
        is_flat = (cdf < 1e-37) | (density == 0)
        cdf, density = tl.where(is_flat, 1.0, cdf), tl.where(is_flat, 1.0, density)
        newton = -tl.log(cdf / tail) * cdf / density
        factor = 1 + 0.5 * newton * (slope / density - density / cdf)
        step = newton / tl.where(factor > 0.5, tl.minimum(factor, 2.0), 0.5)
        is_last = ~is_flat & ((tl.abs(newton) <= tolerance) | (x + step == x))
        is_safe = ~is_flat & (low < x + step) & (x + step < high)
        middle = 0.5 * low + 0.5 * high
        moved = tl.where(is_last | (is_safe & (2 * tl.abs(step) < earlier_step)), x + step, middle)
        earlier_step, last_step = last_step, tl.abs(moved - x)
        x = tl.where(pending, moved, x)
        pending, steps = pending & ~is_last & (low < middle) & (middle < high), steps + 1
    tl.store(ends + side * columns + column, sign * x + poison, valid)


def mixture_interval(args: arguments.MixtureInterval) -> Tensor:
    (components, columns), (strides, scale_count) = args.means.shape, args.scale_layout()
    shared = by_name(args, means=components * columns, scales=scale_count, weights=components)
    shared |= {"components": components, "columns": columns, "z": args.z}
    shared |= {"scale_component_stride": strides[0], "scale_column_stride": strides[1]}
    ends = args.means.new_empty(2, columns)
    _interval(2 * ceil_div(columns, _BLOCK.value), shared=shared, ends=ends)
    return ends
