"""Gaussian weights behind Bernoulli gates: their draws and their KL divergence.

`mean` and `log_std` are (K U, ...): K blocks of U rows, of J weights each. `logits` is (K, J) for a
gate on each input of a block, (K, 1) for one on each block, or (K, 0) for no gates.

Noise comes from Philox stream 0, by flat position: sample 0 for the gates, 1 for the weights.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels._types import GatedKLOptions, GateOptions, KumaraswamyOptions, LayerKLOptions
from fastsb.kernels.reference._kumaraswamy import kumaraswamy
from fastsb.kernels.reference._philox import uniforms
from fastsb.kernels.reference._relaxed import binary


def _by_block(values: Tensor, logits: Tensor) -> Tensor:
    """(K, U, J)"""
    blocks = logits.shape[0]
    return values.reshape(blocks, values.shape[0] // blocks, math.prod(values.shape[1:]))


def gated_weights(
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    temperature: Tensor,
    seed: Tensor,
    options: GateOptions,
) -> tuple[Tensor]:
    """z (μ + σ ε). A hard gate has the gradient of the relaxed one."""
    noise = math.sqrt(2) * torch.erfinv(2 * uniforms(seed, 2, mean)[1] - 1)
    weights = mean + log_std.exp() * noise
    if logits.shape[1] == 0:
        return (weights,)
    u = uniforms(seed, 1, logits)[0]
    gates = binary(logits, u, temperature, options.hard)  # type: ignore[arg-type]
    return ((_by_block(weights, logits) * gates[:, None]).reshape(mean.shape),)


def gated_kl(
    mean: Tensor, log_std: Tensor, logits: Tensor, prior: Tensor, options: GatedKLOptions
) -> Tensor:
    """Σ KL(N(μ, σ²) ‖ N(0, 1)) + Σ KL(Bernoulli(p) ‖ Bernoulli(π_k)).

    `prior` is (2, K): ln π and ln(1 - π).
    """
    weights = 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std
    on, off = F.logsigmoid(logits), F.logsigmoid(-logits)
    gates = on.exp() * (on - prior[0, :, None]) + off.exp() * (off - prior[1, :, None])
    if options.weighted and logits.shape[1]:
        weights = _by_block(weights, logits) * on.exp()[:, None]
    return weights.sum() + gates.sum()


def layer_kl(
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    log_a: Tensor,
    log_b: Tensor,
    seed: Tensor,
    options: LayerKLOptions,
) -> tuple[Tensor]:
    """A layer's whole KL, under one draw of its sticks. A fused backend computes the five gradients
    in the same pass, and returns them after it."""
    prior, sticks = kumaraswamy(log_a, log_b, seed, KumaraswamyOptions(options.alpha))
    return (
        options.weight
        * (sticks + gated_kl(mean, log_std, logits, prior, GatedKLOptions(options.weighted))),
    )
