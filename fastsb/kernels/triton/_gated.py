"""Gaussian weights behind gates: their draws and their KL divergence.

Weights are (K, U, J). A program has a tile of (K, J) with its gates, and loops over U.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.triton._arrays import add_up, by_name, ceil_div, parts_of_sum, sized
from fastsb.kernels.triton._kumaraswamy import kumaraswamy, kumaraswamy_backward
from fastsb.kernels.triton._launch import PASSES, Kernel, kernel, loop, variants
from fastsb.kernels.triton._math import exp, log_sigmoids, sigmoids, split
from fastsb.kernels.triton._noise import concrete, normal, uniform
from fastsb.kernels.triton._types import Floats, Longs

_BLOCKS, _INPUTS = tl.constexpr(4), tl.constexpr(128)


@triton.jit
def _tile(
    logits: tl.tensor, blocks: tl.tensor, rows: tl.tensor, inputs: tl.tensor, gates: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the block and input of each cell, its first weight and its gate, and the gate's
    logit.
    """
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
    """Store this tile's share of a sum for each block, into `parts` (tiles across, K)."""
    across = tl.program_id(0).to(tl.int64) % tl.cdiv(tl.maximum(inputs, 1), _INPUTS)
    tl.store(parts + across * blocks + block, tl.sum(values, 1, keep_dims=True), block < blocks)


@variants(PASSES)
def _weights(
    mean: Floats,
    log_std: Floats,
    logits: Floats,
    blocks: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    gates: tl.int32,
    temperature: Floats,
    seed: Longs,
    hard: tl.int32,
    weights: Floats,  # The kernel writes these, or for BACKWARD reads their gradient here.
    grad_mean: Floats,
    grad_log_std: Floats,
    grad_logits: Floats,
    BACKWARD: tl.constexpr,
) -> None:
    block, _, at, valid, gate, logit = _tile(logits, blocks, rows, inputs, gates)
    seed = tl.load(seed)
    z, slope = concrete(logit, uniform(seed, gate, 0), tl.load(temperature), hard)
    z, total = tl.where(gates == 0, 1.0, z), tl.zeros((_BLOCKS, _INPUTS), tl.float32)
    for _row in loop(0, rows):
        spread = exp(tl.load(log_std + at, valid, 0.0)) * normal(uniform(seed, at, 1))
        weight = tl.load(mean + at, valid, 0.0) + spread
        if BACKWARD:
            g = tl.load(weights + at, valid, 0.0)
            tl.store(grad_mean + at, g * z, valid)
            tl.store(grad_log_std + at, g * z * spread, valid)
            total += g * weight
        else:
            tl.store(weights + at, weight * z, valid)
        at += inputs
    if BACKWARD:
        if gates == 1:
            _store_by_block(grad_logits, total * slope, block, blocks, inputs)
        elif gates > 1:
            tl.store(grad_logits + gate, total * slope, valid)


@kernel()
def _kl(
    mean: Floats,
    log_std: Floats,
    logits: Floats,
    blocks: tl.int32,
    rows: tl.int32,
    inputs: tl.int32,
    gates: tl.int32,
    prior: Floats,
    weighted: tl.int32,
    weight: tl.float32,
    out: Floats,
    grad_mean: Floats,
    grad_log_std: Floats,
    grad_logits: Floats,
    grad_prior: Floats,
) -> None:
    block, j, at, valid, gate, logit = _tile(logits, blocks, rows, inputs, gates)
    owned, weighs = (block < blocks) & (j < gates), (weighted != 0) & (gates != 0)
    p, q = sigmoids(logit)
    share, total = tl.where(weighs, p, 1.0), tl.zeros((_BLOCKS, _INPUTS), tl.float32)
    for _row in loop(0, rows):
        centre, log_spread = tl.load(mean + at, valid, 0.0), tl.load(log_std + at, valid, 0.0)
        excess = exp(2 * log_spread) - 1
        tl.store(grad_mean + at, weight * share * centre, valid)
        tl.store(grad_log_std + at, weight * share * excess, valid)
        # This is zero where there is no weight.
        total += 0.5 * (centre * centre + excess) - log_spread
        at += inputs
    prior_on = tl.load(prior + block, block < blocks, 0.0)
    prior_off = tl.load(prior + blocks + block, block < blocks, 0.0)
    on, off = log_sigmoids(logit)
    kl = total * share + tl.where(owned, p * (on - prior_on) + q * (off - prior_off), 0.0)
    tl.store(out + tl.program_id(0), tl.sum(kl.to(tl.float64)) * weight)
    total = tl.where(weighs, total, 0.0) + tl.where(owned, logit - (prior_on - prior_off), 0.0)
    if gates == 1:
        _store_by_block(grad_logits, weight * p * q * total, block, blocks, inputs)
    elif gates > 1:
        tl.store(grad_logits + gate, weight * p * q * total, valid)
    _store_by_block(grad_prior, tl.where(owned, -weight * p, 0.0), block, blocks, inputs)
    grad_prior += tl.cdiv(tl.maximum(inputs, 1), _INPUTS).to(tl.int64) * blocks
    _store_by_block(grad_prior, tl.where(owned, -weight * q, 0.0), block, blocks, inputs)


class _Weights:
    """The checked arguments and the grid of one call."""

    def __init__(self, args: arguments.GatedWeights | arguments.GatedKL) -> None:
        (blocks, gates), inputs = args.logits.shape, math.prod(args.mean.shape[1:])
        rows, gates = args.mean.shape[0] // blocks, inputs if gates > 1 else gates
        size, self._mean = blocks * rows * inputs, args.mean
        sizes = {"mean": size, "log_std": size, "logits": blocks * gates, "prior": 2 * blocks}
        self.shared = by_name(args, **sizes)
        self.shared |= {"blocks": blocks, "rows": rows, "inputs": inputs, "gates": gates}
        self.across = ceil_div(max(inputs, 1), _INPUTS.value)
        self.programs = self.across * ceil_div(blocks, _BLOCKS.value)
        self._logits = (self.across, blocks, 1) if gates == 1 else (blocks, gates)

    def differentiate(self, launch: Kernel, **named: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the mean, the log_std and the logits."""
        shapes = {"grad_mean": self._mean.shape, "grad_log_std": self._mean.shape}
        grads = {name: self._mean.new_empty(shape) for name, shape in shapes.items()}
        logits = self._mean.new_empty(self._logits)
        launch(self.programs, shared=self.shared, grad_logits=logits, **grads, **named)
        return *grads.values(), logits.sum(0) if logits.dim() == 3 else logits


def gated_weights(args: arguments.GatedWeights) -> tuple[Tensor, Tensor]:
    """Draw the weights. Nothing is saved, as the backward pass draws the noise again."""
    call, out = _Weights(args), args.mean.new_empty(args.mean.shape)
    unused = dict.fromkeys(("grad_mean", "grad_log_std", "grad_logits"), out)
    _weights["forward"](call.programs, shared=call.shared | unused, weights=out)
    return out, out.new_empty(0)


def gated_weights_backward(
    args: arguments.GatedWeights, grad: Tensor, _: Tensor
) -> tuple[Tensor, ...]:
    grad = sized(grad, args.mean.numel())
    return _Weights(args).differentiate(_weights["backward"], weights=grad)


def gated_kl(args: arguments.GatedKL) -> tuple[Tensor, ...]:
    call = _Weights(args)
    out = parts_of_sum(args.mean, call.programs)
    grad_prior = out.new_empty(2, call.across, len(args.logits))
    grads = call.differentiate(_kl, out=out, grad_prior=grad_prior)
    return add_up(out), *grads, grad_prior.sum(1)


def layer_kl(args: arguments.LayerKL) -> tuple[Tensor, ...]:
    prior, stick_kl = kumaraswamy(sticks := args.sticks())
    kl, *grads, grad_prior = gated_kl(args.given(prior))
    stick_grads = kumaraswamy_backward(sticks, grad_prior, kl.new_full((), args.weight))
    return kl.add(stick_kl, alpha=args.weight), *grads, *stick_grads
