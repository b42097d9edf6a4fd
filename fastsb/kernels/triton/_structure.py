"""Structure samples: Beta sticks, their products π, Concrete masks and depths.

A program has one sample, and takes 16 layers at a time for as long as they can matter.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import by_name, ceil_div, sized
from fastsb.kernels.triton._beta import draw_logits, load_sticks, slopes
from fastsb.kernels.triton._launch import kernel, loop
from fastsb.kernels.triton._math import log_cumsum_exp, log_sigmoids, split
from fastsb.kernels.triton._noise import centred, concrete, words
from fastsb.kernels.triton._types import Doubles, Floats, Longs

_LAYERS, _QUADS = tl.constexpr(16), tl.constexpr(16)
_DEPTH_THRESHOLD = tl.constexpr(0.01)
_LOGISTIC_BOUND = 16.7  # The uniforms lie in [2^-24, 1 - 2^-24].


@triton.jit
def _keep_rates(
    logit: tl.tensor, on_before: tl.tensor, off_before: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return ln π, ln(1 - π) and ln(1 - ν), given the first two for the layer before these."""
    stick_on, stick_off = log_sigmoids(logit)
    k = tl.arange(0, _LAYERS)
    earlier = on_before + tl.sum(tl.where(k[None, :] < k[:, None], stick_on[None, :], 0.0), 1)
    return earlier + stick_on, log_cumsum_exp(earlier + stick_off, off_before), stick_off


@triton.jit
def _quads(
    seed: tl.tensor, sample: tl.tensor, layer: tl.tensor, width: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Draw the counters that cover each layer from its quad `start` on.

    Return the position and the unit of each counter's first word, and the words. A layer need not
    begin at a counter's start.
    """
    begin = layer.to(tl.int64)[:, None] * width
    index = begin // 4 + start + tl.arange(0, _QUADS)[None, :]
    return index * 4, (index * 4 - begin).to(tl.int32), words(seed, index, sample, 0)


@triton.jit
def _last(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _LAYERS) == _LAYERS - 1, values, 0.0))


@kernel(warps=8)
def _forward(
    a: Floats,
    b: Floats,
    seed: Longs,
    masks: Floats,
    depths: Longs,
    layers: tl.int32,
    width: tl.int32,
    logs: tl.int32,
    hard: tl.int32,
    temperature: tl.float32,
    hopeless: tl.float32,
) -> None:
    sample, seed = tl.program_id(0), tl.load(seed)
    masks += sample.to(tl.int64) * layers * width
    on_before, off_before = tl.zeros((), tl.float64), tl.full((), -float("inf"), tl.float64)
    first, depth = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while (first < layers) & ~(on_before - off_before < hopeless):
        layer = first + tl.arange(0, _LAYERS)
        inside = layer < layers
        x, y = load_sticks(a + layer, inside, logs), load_sticks(b + layer, inside, logs)
        on, off, _ = _keep_rates(draw_logits(x, y, seed, sample, layer), on_before, off_before)
        logit, total = (on - off).to(tl.float32), tl.zeros((_LAYERS, _QUADS), tl.float32)
        for start in loop(0, (width + 6) // 4, _QUADS):
            at, unit, four = _quads(seed, sample, layer, width, start)
            for i in tl.static_range(4):
                valid = inside[:, None] & (unit + i >= 0) & (unit + i < width)
                z = concrete(logit[:, None], centred(four[i]), temperature, hard)[0]
                tl.store(masks + at + i, z, valid)
                total += tl.where(valid, z, 0.0)
        counts = ~(tl.sum(total, 1) <= _DEPTH_THRESHOLD)
        depth = tl.maximum(depth, tl.max(tl.where(counts, layer + 1, 0)))
        on_before, off_before = _last(on), _last(off)
        first += _LAYERS
    tl.store(depths + sample, depth)
    tl.debug_barrier()  # Other threads wrote the masks that are cleared next.
    size = layers.to(tl.int64) * width
    for begin in loop(depth.to(tl.int64) * width, size, 2048):
        place = begin + tl.arange(0, 2048)
        tl.store(masks + place, 0.0, place < size)


@kernel(warps=8)
def _backward(
    a: Floats,
    b: Floats,
    seed: Longs,
    depths: Longs,
    grad: Floats,
    work: Doubles,
    layers: tl.int32,
    width: tl.int32,
    logs: tl.int32,
    temperature: tl.float32,
) -> None:
    """Two programs for each sample fill the rows of `work`: the slopes of logit ν in a and b; the
    gradient of logit ν; and on the way ln(1 - π) and the gradient of logit π.

    d logit π_k / d logit ν_j = (1 - ν_j) / (1 - π_k) for j <= k.
    """
    role, sample = split(tl.program_id(0), 2)
    seed, step = tl.load(seed), tl.arange(0, _LAYERS)
    depth = tl.minimum(tl.load(depths + sample), layers).to(tl.int32)
    grad += sample.to(tl.int64) * layers * width
    work += sample.to(tl.int64) * layers * 5
    on_before, off_before = tl.zeros((), tl.float64), tl.full((), -float("inf"), tl.float64)
    for first in loop(0, depth, _LAYERS):
        layer = first + step
        inside, layer_work = layer < depth, work + layer.to(tl.int64) * 5
        x, y = load_sticks(a + layer, inside, logs), load_sticks(b + layer, inside, logs)
        stick = draw_logits(x, y, seed, sample, layer)
        if role == 0:
            da, db = slopes(x, y, stick, inside)
            tl.store(layer_work, tl.where(logs != 0, da * x, da), inside)
            tl.store(layer_work + 1, tl.where(logs != 0, db * y, db), inside)
        else:
            on, off, stick_off = _keep_rates(stick, on_before, off_before)
            logit, total = (on - off).to(tl.float32), tl.zeros((_LAYERS, _QUADS), tl.float32)
            for start in loop(0, (width + 6) // 4, _QUADS):
                at, unit, four = _quads(seed, sample, layer, width, start)
                for i in tl.static_range(4):
                    valid = inside[:, None] & (unit + i >= 0) & (unit + i < width)
                    slope = concrete(logit[:, None], centred(four[i]), temperature, 0)[1]
                    total += tl.load(grad + at + i, valid, 0.0) * slope
            tl.store(layer_work + 2, stick_off, inside)
            tl.store(layer_work + 3, off, inside)
            tl.store(layer_work + 4, tl.sum(total, 1), inside)
            on_before, off_before = _last(on), _last(off)
    if role == 1:
        tl.debug_barrier()
        for first in loop(0, depth, _LAYERS):
            j = (first + step).to(tl.int64)
            own_off = tl.load(work + j * 5 + 2, j < depth, 0.0)
            terms = tl.zeros((_LAYERS, _LAYERS), tl.float64)
            for later in loop(first, depth, _LAYERS):
                k = (later + step).to(tl.int64)[None, :]
                ratio = tl.exp(own_off[:, None] - tl.load(work + k * 5 + 3, k < depth, 0.0))
                upstream = tl.load(work + k * 5 + 4, k < depth, 0.0)
                terms += tl.where((j[:, None] <= k) & (k < depth), ratio * upstream, 0.0)
            tl.debug_barrier()
            tl.store(work + j * 5 + 2, tl.sum(terms, 1), j < depth)


@kernel()
def _add_samples(
    work: Doubles,
    depths: Longs,
    grad_a: Floats,
    grad_b: Floats,
    samples: tl.int32,
    layers: tl.int32,
) -> None:
    layer = tl.program_id(0) * _LAYERS + tl.arange(0, _LAYERS)
    da = tl.zeros((8, _LAYERS), tl.float64)
    db = da
    for first in loop(0, samples, 8):
        sample = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
        depth = tl.minimum(tl.load(depths + sample, sample < samples, 0), layers)
        layer_work, reached = work + (sample * layers + layer[None, :]) * 5, layer[None, :] < depth
        g = tl.load(layer_work + 2, reached, 0.0)
        da += g * tl.load(layer_work, reached, 0.0)
        db += g * tl.load(layer_work + 1, reached, 0.0)
    tl.store(grad_a + layer, tl.sum(da, 0), layer < layers)
    tl.store(grad_b + layer, tl.sum(db, 0), layer < layers)


def structure(args: arguments.Structure) -> tuple[Tensor, Tensor]:
    layers, samples, width = args.a.numel(), args.samples, args.width
    masks = args.a.new_empty(samples, layers, width)
    depths = masks.new_empty(samples, dtype=torch.int64)
    # Noise is bounded and π only falls, so below this logit no layer can count any more.
    least = 0 if args.hard else args.temperature * math.log(_DEPTH_THRESHOLD.value / max(width, 1))
    shared = by_name(args, a=layers, b=layers) | {"layers": layers}
    _forward(samples, shared=shared, masks=masks, depths=depths, hopeless=least - _LOGISTIC_BOUND)
    return masks, depths


def structure_backward(
    args: arguments.Structure, grad: Tensor, depths: Tensor
) -> tuple[Tensor, ...]:
    layers, samples = args.a.numel(), args.samples
    shared = by_name(args, a=layers, b=layers)
    shared |= {"layers": layers, "depths": sized(depths, samples)}
    shared["work"] = grad.new_empty(samples, layers, 5, dtype=torch.float64)
    _backward(2 * samples, shared=shared, grad=sized(grad, samples * layers * args.width))
    grad_a, grad_b = grad.new_empty(layers), grad.new_empty(layers)
    _add_samples(ceil_div(layers, _LAYERS.value), shared=shared, grad_a=grad_a, grad_b=grad_b)
    return grad_a, grad_b
