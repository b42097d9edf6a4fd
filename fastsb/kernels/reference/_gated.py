"""Gaussian weights behind Bernoulli gates: their draws and their KL divergence.

`mean` and `log_std` are (K U, ...): K blocks of U rows, of J weights each. `logits` is (K, J) for a
gate on each input of a block, (K, 1) for one on each block, or (K, 0) for no gates.

Noise comes from Philox stream 0, by flat position: sample 0 for the gates, 1 for the weights.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.reference._kumaraswamy import kumaraswamy
from fastsb.kernels.reference._philox import uniforms
from fastsb.kernels.reference._relaxed import binary


def _by_block(values: Tensor, logits: Tensor) -> Tensor:
    """Return the values with shape (K, U, J)."""
    blocks = logits.shape[0]
    return values.reshape(blocks, values.shape[0] // blocks, math.prod(values.shape[1:]))


def gated_weights(args: arguments.GatedWeights) -> tuple[Tensor]:
    """Return z (μ + σ ε). A hard gate has the gradient of the relaxed one."""
    noise = math.sqrt(2) * torch.erfinv(2 * uniforms(args.seed, 2, args.mean)[1] - 1)
    weights, logits = args.mean + args.log_std.exp() * noise, args.logits
    if logits.shape[1] == 0:
        return (weights,)
    gates = binary(logits, uniforms(args.seed, 1, logits)[0], args.temperature, args.hard)
    return ((_by_block(weights, logits) * gates[:, None]).reshape(weights.shape),)


def gated_kl(args: arguments.GatedKL) -> tuple[Tensor]:
    """Return Σ KL(N(μ, σ²) ‖ N(0, 1)) + Σ KL(Bernoulli(p) ‖ Bernoulli(π_k))."""
    weights = 0.5 * (args.mean.square() + (2 * args.log_std).exp() - 1) - args.log_std
    on, off = F.logsigmoid(args.logits), F.logsigmoid(-args.logits)
    gates = on.exp() * (on - args.prior[0, :, None]) + off.exp() * (off - args.prior[1, :, None])
    if args.weighted and args.logits.shape[1]:
        weights = _by_block(weights, args.logits) * on.exp()[:, None]
    return (args.weight * (weights.sum() + gates.sum()),)


def layer_kl(args: arguments.LayerKL) -> tuple[Tensor]:
    """Return a layer's whole KL, under one draw of its sticks."""
    prior, sticks = kumaraswamy(args.sticks())
    return (args.weight * sticks + gated_kl(args.given(prior))[0],)
