"""What the two forms of the stack share: a unit's parameters, statistics and gradients.

For each layer and sample, `moments` has three rows over the padded units: the mean, the variance
and the inverse deviation that the forward pass used. `sums` has four for each chunk of rows: the
gradients of the mask, the bias, the gain and the shift.

An ensemble's parameters have a first axis of members, and each member has a run of `draws` samples.
"""

import triton
import triton.language as tl

from fastsb.kernels.triton._launch import kernel, loop
from fastsb.kernels.triton._math import exp, is_live, sigmoids
from fastsb.kernels.triton._types import Aligned, Floats, Longs, Padded

# These are the bits of the argument `flags`.
BIAS, GAIN, SHIFT = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
BATCH_STATS, FIXED_STATS = tl.constexpr(8), tl.constexpr(16)
SHARED, PER_ROW = tl.constexpr(32), tl.constexpr(64)
GELU, SILU, LAYER_NORM = tl.constexpr(128), tl.constexpr(256), tl.constexpr(512)
OWN_ROWS = tl.constexpr(1024)

MOST_CHUNKS = tl.constexpr(64)
_EPSILON, _MOMENTUM = tl.constexpr(1e-5), tl.constexpr(0.1)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def activate(pre: tl.tensor, slope: tl.tensor, flags: tl.tensor) -> tl.tensor:
    if flags & GELU != 0:
        y = pre * _normal_cdf(pre)
    elif flags & SILU != 0:
        y = pre * sigmoids(pre)[0]
    else:
        y = tl.where(pre > 0, pre, pre * slope)
    return y


@triton.jit
def derivative(pre: tl.tensor, slope: tl.tensor, flags: tl.tensor) -> tl.tensor:
    if flags & GELU != 0:
        y = _normal_cdf(pre) + pre * exp(-0.5 * pre * pre) * 0.3989422804014327
    elif flags & SILU != 0:
        on, off = sigmoids(pre)
        y = on + pre * on * off
    else:
        y = tl.where(pre > 0, 1.0, slope)
    return y


@triton.jit
def inverse_deviation(variance: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(variance + _EPSILON))


@triton.jit
def gain_and_shift(
    gains: tl.tensor, shifts: tl.tensor, at: tl.tensor, live: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    gain = tl.load(gains + at, live & (flags & GAIN != 0), 1.0)
    return gain, tl.load(shifts + at, live & (flags & SHIFT != 0), 0.0)


@triton.jit
def fixed_moments(
    means: tl.tensor, variances: tl.tensor, at: tl.tensor, live: tl.tensor, flags: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the moments from the running statistics if those are in use, and otherwise ones that
    change nothing.
    """
    fixed = live & (flags & FIXED_STATS != 0)
    variance = tl.load(variances + at, fixed, 1.0)
    scale = tl.where(fixed, inverse_deviation(variance), 1.0)
    return tl.load(means + at, fixed, 0.0), variance, scale


@kernel(warps=1, SAMPLES=8, UNITS=16)
def track(
    masks: Floats,
    moments: Floats,
    means: Floats,
    variances: Floats,
    counts: Longs,
    samples: tl.int32,
    draws: tl.int32,
    layers: tl.int32,
    width: tl.int32,
    padded: Padded,
    cutoff: tl.float32,
    unbias: tl.float32,
    SAMPLES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Add one observation to each live unit's running statistics, as the reference does."""
    program = tl.program_id(0).to(tl.int64)
    slab, unit = program // (padded // UNITS), program % (padded // UNITS) * UNITS
    member, layer = slab // layers, slab % layers
    unit += tl.arange(0, UNITS)
    at, inside = slab * width + unit, unit < width
    count = tl.load(counts + at, inside, 0) + 1
    mean, variance = tl.load(means + at, inside, 0.0), tl.load(variances + at, inside, 0.0)
    seen = tl.zeros((SAMPLES, UNITS), tl.float32)
    mean_sum, variance_sum = seen, seen
    for first in loop(0, draws, SAMPLES):
        draw = (first + tl.arange(0, SAMPLES))[:, None]
        sample, valid = member * draws + draw, (draw < draws) & inside[None, :]
        mask = tl.load(masks + (sample * layers + layer) * width + unit[None, :], valid, 0.0)
        live = valid & is_live(mask, cutoff)
        unit_moments = moments + (layer * samples + sample) * 3 * padded + unit[None, :]
        seen += live.to(tl.float32)
        mean_sum += tl.load(unit_moments, live, 0.0)
        variance_sum += tl.load(unit_moments + padded, live, 0.0)
    times = tl.sum(seen, 0)
    rate = tl.maximum(tl.div_rn(1.0, count.to(tl.float32)), _MOMENTUM)
    observed = tl.div_rn(tl.sum(mean_sum, 0), times)
    tl.debug_barrier()  # Several threads may hold one unit, and all must have read it first.
    tl.store(means + at, (1 - rate) * mean + rate * observed, times > 0)
    observed = tl.div_rn(tl.sum(variance_sum, 0) * unbias, times)
    tl.store(variances + at, (1 - rate) * variance + rate * observed, times > 0)
    tl.store(counts + at, count, times > 0)


@kernel(warps=8, CHUNKS=MOST_CHUNKS.value)
def add_sums(
    unit_masks: Floats,
    sums: Aligned,
    grad_masks: Floats,
    grad_biases: Floats,
    grad_gains: Floats,
    grad_shifts: Floats,
    samples: tl.int32,
    draws: tl.int32,
    layers: tl.int32,
    width: tl.int32,
    padded: Padded,
    chunks: tl.int32,
    cutoff: tl.float32,
    CHUNKS: tl.constexpr,
) -> None:
    """Add up `sums` for one tile of 16 units of one layer. Dead units get zeros."""
    tile = tl.program_id(0).to(tl.int64)
    slab, unit = tile // (padded // 16), tile % (padded // 16) * 16 + tl.arange(0, 16)
    member, layer = slab // layers, slab % layers
    at, inside = slab * width + unit, unit < width
    chunk = tl.arange(0, CHUNKS)[None, :, None]
    bias = tl.zeros((8, CHUNKS, 16), tl.float32)
    gain = tl.zeros((8, 16), tl.float32)
    shift = gain
    for first in loop(0, draws, 8):
        draw = (first + tl.arange(0, 8))[:, None]
        sample, valid = member * draws + draw, (draw < draws) & inside[None, :]
        place = (sample * layers + layer) * width + unit[None, :]
        live = valid & is_live(tl.load(unit_masks + place, valid, 0.0), cutoff)
        # The first chunk holds the totals, except that of the bias.
        unit_sums = sums + (layer * samples + sample) * chunks * 4 * padded + unit[None, :]
        tl.store(grad_masks + place, tl.load(unit_sums, live, 0.0), valid)
        parts = unit_sums[:, None, :] + (chunk * 4 + 1) * padded
        bias += tl.load(parts, live[:, None, :] & (chunk < chunks), 0.0)
        gain += tl.load(unit_sums + 2 * padded, live, 0.0)
        shift += tl.load(unit_sums + 3 * padded, live, 0.0)
    tl.store(grad_biases + at, tl.sum(tl.sum(bias, 1), 0), inside)
    tl.store(grad_gains + at, tl.sum(gain, 0), inside)
    tl.store(grad_shifts + at, tl.sum(shift, 0), inside)


add_sums_inline = add_sums.function  # A kernel whose first programs do this work calls it inline.
