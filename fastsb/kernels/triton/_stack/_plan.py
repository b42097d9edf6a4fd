"""The live units of each layer and sample, listed on the device.

`counts` is (L, S). `lists` is (L, S, 2, padded): the live units in order, and then each unit's slot
in that order, or -1. If the samples share their input, the first layer lists the units that are
live in any of them, and is computed once.
"""

import triton
import triton.language as tl

from fastsb.kernels.triton._launch import kernel, loop
from fastsb.kernels.triton._math import is_live
from fastsb.kernels.triton._stack._units import SHARED
from fastsb.kernels.triton._types import Floats, Ints, Padded


@kernel(SAMPLES=8, UNITS=128)
def plan(
    masks: Floats,
    counts: Ints,
    lists: Ints,
    samples: tl.int32,
    layers: tl.int32,
    width: tl.int32,
    padded: Padded,
    flags: tl.int32,
    cutoff: tl.float32,
    SAMPLES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    layer, sample_number = place // samples, place % samples
    pooled = (layer == 0) & (flags & SHARED != 0)
    begin, end = tl.where(pooled, 0, sample_number), tl.where(pooled, samples, sample_number + 1)
    lists += place * 2 * padded
    count = tl.zeros((), tl.int32)
    for start in loop(0, padded, UNITS):
        unit = start + tl.arange(0, UNITS)
        seen = tl.zeros((SAMPLES, UNITS), tl.int32)
        for first in loop(begin, end, SAMPLES):
            sample = (first + tl.arange(0, SAMPLES)).to(tl.int64)[:, None]
            valid = (sample < end) & (unit[None, :] < width)
            mask = tl.load(masks + (sample * layers + layer) * width + unit[None, :], valid, 0.0)
            seen |= (valid & is_live(mask, cutoff)).to(tl.int32)
        live = tl.max(seen, 0)
        slot = count + tl.cumsum(live, 0) - 1
        tl.store(lists + slot, unit, live != 0)
        tl.store(lists + padded + unit, tl.where(live != 0, slot, -1), unit < padded)
        count += tl.sum(live)
    tl.store(counts + place, count)


@triton.jit
def depth_of(counts: tl.tensor, samples: tl.tensor, layers: tl.tensor) -> tl.tensor:
    """Return the depth of the sample that `counts` points at.

    The first layer always runs, to fill the output.
    """
    depth = tl.full((32,), 1, tl.int32)
    for first in loop(0, layers, 32):
        layer = first + tl.arange(0, 32)
        count = tl.load(counts + layer.to(tl.int64) * samples, layer < layers, 0)
        depth = tl.where(count > 0, layer + 1, depth)
    return tl.max(depth)
