"""Gaussian weights behind gates: their draws and their KL divergence.

Weights are (K, U, J). A program has a tile of (K, J) with its gates, and loops over U.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastsb import _compat
from fastsb.kernels._types import GatedKLOptions, GateOptions, KumaraswamyOptions, LayerKLOptions
from fastsb.kernels.triton._kumaraswamy import kumaraswamy, kumaraswamy_backward
from fastsb.kernels.triton._launch import (
    Floats,
    Longs,
    add_up,
    ceil_div,
    kernel,
    loop,
    parts_of_sum,
    sized,
)
from fastsb.kernels.triton._math import exp, log_sigmoids, sigmoids, split
from fastsb.kernels.triton._noise import concrete, normal, uniform

_BLOCKS, _INPUTS = tl.constexpr(4), tl.constexpr(128)


@triton.jit
def _tile(
    logits: tl.tensor, blocks: tl.tensor, rows: tl.tensor, inputs: tl.tensor, gates: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The block and input of each cell, its first weight and its gate, and the gate's logit."""
    across, down = split(tl.program_id(0).to(tl.int64), tl.cdiv(tl.maximum(inputs, 1), _INPUTS))
    block = (down * _BLOCKS + tl.arange(0, _BLOCKS))[:, None]
    j = (across * _INPUTS + tl.arange(0, _INPUTS))[None, :]
    gate = block * gates + tl.where(gates > 1, j, 0)
    logit = tl.load(logits + gate, (block < blocks) & ((j < gates) | (gates == 1)), 0.0)
    return block, j, block * rows * inputs + j, (block < blocks) & (j < inputs), gate, logit


@triton.jit
def _store_by_block(
    parts: tl.tensor, values: tl.tensor, block: tl.tensor, blocks: tl.tensor, inputs: tl.tensor
) -> None:
    """This tile's share of a sum for each block, into `parts` (tiles across, K)."""
    across = tl.program_id(0).to(tl.int64) % tl.cdiv(tl.maximum(inputs, 1), _INPUTS)
    tl.store(parts + across * blocks + block, tl.sum(values, 1, keep_dims=True), block < blocks)


@kernel()
def _weights_forward(
    means: Floats,
    log_stds: Floats,
    logits: Floats,
    blocks: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    gates: tl.int32,
    temperatures: Floats,
    seeds: Longs,
    hard: tl.int32,
    out: Floats,
) -> None:
    _, _, at, valid, gate, logit = _tile(logits, blocks, rows, inputs, gates)
    seed = tl.load(seeds)
    z = concrete(logit, uniform(seed, gate, 0), tl.load(temperatures), hard)[0]
    z = tl.where(gates == 0, 1.0, z)
    for _row in loop(0, rows):
        spread = exp(tl.load(log_stds + at, valid, 0.0)) * normal(uniform(seed, at, 1))
        tl.store(out + at, (tl.load(means + at, valid, 0.0) + spread) * z, valid)
        at += inputs


@kernel()
def _weights_backward(
    means: Floats,
    log_stds: Floats,
    logits: Floats,
    blocks: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    gates: tl.int32,
    temperatures: Floats,
    seeds: Longs,
    hard: tl.int32,
    grad: Floats,
    grad_means: Floats,
    grad_log_stds: Floats,
    grad_logits: Floats,
) -> None:
    block, _, at, valid, gate, logit = _tile(logits, blocks, rows, inputs, gates)
    seed = tl.load(seeds)
    z, slope = concrete(logit, uniform(seed, gate, 0), tl.load(temperatures), hard)
    z = tl.where(gates == 0, 1.0, z)
    total = tl.zeros((_BLOCKS, _INPUTS), tl.float32)
    for _row in loop(0, rows):
        g = tl.load(grad + at, valid, 0.0)
        spread = exp(tl.load(log_stds + at, valid, 0.0)) * normal(uniform(seed, at, 1))
        tl.store(grad_means + at, g * z, valid)
        tl.store(grad_log_stds + at, g * z * spread, valid)
        total += g * (tl.load(means + at, valid, 0.0) + spread)
        at += inputs
    if gates == 1:
        _store_by_block(grad_logits, total * slope, block, blocks, inputs)
    elif gates > 1:
        tl.store(grad_logits + gate, total * slope, valid)


@triton.jit
def _weight_kl(mean: tl.tensor, log_std: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The KL of N(μ, σ²) from N(0, 1), and its slope in ln σ. Both are zero at zeros."""
    excess = exp(2 * log_std) - 1
    return 0.5 * (mean * mean + excess) - log_std, excess


@kernel()
def _kl_forward(
    means: Floats,
    log_stds: Floats,
    logits: Floats,
    blocks: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    gates: tl.int32,
    prior: Floats,
    weighted: tl.int32,
    out: Floats,
) -> None:
    block, j, at, valid, _, logit = _tile(logits, blocks, rows, inputs, gates)
    total = tl.zeros((_BLOCKS, _INPUTS), tl.float32)
    for _row in loop(0, rows):
        total += _weight_kl(tl.load(means + at, valid, 0.0), tl.load(log_stds + at, valid, 0.0))[0]
        at += inputs
    p, q = sigmoids(logit)
    on, off = log_sigmoids(logit)
    on -= tl.load(prior + block, block < blocks, 0.0)
    off -= tl.load(prior + blocks + block, block < blocks, 0.0)
    total *= tl.where((weighted != 0) & (gates != 0), p, 1.0)
    total += tl.where((block < blocks) & (j < gates), p * on + q * off, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total.to(tl.float64)))


@kernel()
def _kl_backward(
    means: Floats,
    log_stds: Floats,
    logits: Floats,
    blocks: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    gates: tl.int32,
    prior: Floats,
    weighted: tl.int32,
    grad: Floats,
    grad_means: Floats,
    grad_log_stds: Floats,
    grad_logits: Floats,
    grad_prior: Floats,
) -> None:
    block, j, at, valid, gate, logit = _tile(logits, blocks, rows, inputs, gates)
    g, weighs = tl.load(grad), (weighted != 0) & (gates != 0)
    p, q = sigmoids(logit)
    factor, total = g * tl.where(weighs, p, 1.0), tl.zeros((_BLOCKS, _INPUTS), tl.float32)
    for _row in loop(0, rows):
        mean = tl.load(means + at, valid, 0.0)
        kl, slope = _weight_kl(mean, tl.load(log_stds + at, valid, 0.0))
        tl.store(grad_means + at, factor * mean, valid)
        tl.store(grad_log_stds + at, factor * slope, valid)
        total += kl
        at += inputs
    owned = (block < blocks) & (j < gates)
    odds = tl.load(prior + block, block < blocks, 0.0)
    odds -= tl.load(prior + blocks + block, block < blocks, 0.0)
    total = g * p * q * (tl.where(weighs, total, 0.0) + tl.where(owned, logit - odds, 0.0))
    if gates == 1:
        _store_by_block(grad_logits, total, block, blocks, inputs)
    elif gates > 1:
        tl.store(grad_logits + gate, total, valid)
    _store_by_block(grad_prior, tl.where(owned, -g * p, 0.0), block, blocks, inputs)
    grad_prior += tl.cdiv(tl.maximum(inputs, 1), _INPUTS).to(tl.int64) * blocks
    _store_by_block(grad_prior, tl.where(owned, -g * q, 0.0), block, blocks, inputs)


class _Weights:
    """The checked arrays and the grid of one call."""

    def __init__(self, mean: Tensor, log_std: Tensor, logits: Tensor) -> None:
        (self.blocks, gates), inputs = logits.shape, math.prod(mean.shape[1:])
        rows, self._gates = mean.shape[0] // self.blocks, inputs if gates > 1 else gates
        size, self._mean = self.blocks * rows * inputs, mean
        arrays = sized(mean, size), sized(log_std, size), sized(logits, self.blocks * self._gates)
        self.arguments = *arrays, self.blocks, rows, inputs, self._gates
        self.across = ceil_div(max(inputs, 1), _INPUTS.value)
        self.programs = self.across * ceil_div(self.blocks, _BLOCKS.value)

    def new_gradients(self) -> list[Tensor]:
        gates = (self.across, self.blocks, 1) if self._gates == 1 else (self.blocks, self._gates)
        return [self._mean.new_empty(shape) for shape in (*[self._mean.shape] * 2, gates)]

    def finish(self, grads: list[Tensor]) -> tuple[Tensor, ...]:
        return *grads[:2], grads[2].sum(0) if self._gates == 1 else grads[2]


def gated_weights(
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    temperature: Tensor,
    seed: Tensor,
    options: GateOptions,
) -> tuple[Tensor, Tensor]:
    """It keeps nothing: the backward pass draws the noise again."""
    call, out = _Weights(mean, log_std, logits), mean.new_empty(mean.shape)
    noise = sized(temperature, 1), sized(seed, 1), options.hard
    _weights_forward(call.programs, *call.arguments, *noise, out)
    return out, mean.new_empty(0)


def gated_weights_backward(
    grad: Tensor,
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    temperature: Tensor,
    seed: Tensor,
    spreads: Tensor,
    options: GateOptions,
) -> tuple[Tensor, ...]:
    call = _Weights(mean, log_std, logits)
    grads, noise = call.new_gradients(), (sized(temperature, 1), sized(seed, 1), options.hard)
    _weights_backward(call.programs, *call.arguments, *noise, sized(grad, mean.numel()), *grads)
    return call.finish(grads)


def gated_kl(
    mean: Tensor, log_std: Tensor, logits: Tensor, prior: Tensor, options: GatedKLOptions
) -> Tensor:
    call = _Weights(mean, log_std, logits)
    parts, prior = parts_of_sum(mean, call.programs), sized(prior, 2 * call.blocks)
    _kl_forward(call.programs, *call.arguments, prior, options.weighted, parts)
    return add_up(parts)


def gated_kl_backward(
    grad: Tensor,
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    prior: Tensor,
    options: GatedKLOptions,
) -> tuple[Tensor, ...]:
    call = _Weights(mean, log_std, logits)
    grads, parts = call.new_gradients(), mean.new_empty(2, call.across, call.blocks)
    arguments = sized(prior, 2 * call.blocks), options.weighted, sized(grad, 1)
    _kl_backward(call.programs, *call.arguments, *arguments, *grads, parts)
    return *call.finish(grads), parts.sum(1)


def layer_kl(
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    log_a: Tensor,
    log_b: Tensor,
    seed: Tensor,
    options: LayerKLOptions,
) -> tuple[Tensor, ...]:
    sticks, weight = (
        (log_a, log_b, seed, KumaraswamyOptions(options.alpha)),
        mean.new_full((), options.weight),
    )
    prior, stick_kl = kumaraswamy(*sticks)
    gated = mean, log_std, logits, prior, GatedKLOptions(options.weighted)
    *grads, grad_prior = gated_kl_backward(weight, *gated)
    kl = weight * (stick_kl + gated_kl(*gated))
    return kl, *grads, *kumaraswamy_backward(grad_prior, weight, *sticks)


def layer_kl_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    """`saved` is the inputs, the five gradients and the options."""
    return _compat.foreach_mul(saved[-6:-1], grad)
