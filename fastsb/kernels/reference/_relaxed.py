"""Concrete and Gumbel-softmax draws.

A hard draw has the gradient of the relaxed one; callers detach it unless that is wanted.
"""

import torch
from torch import Tensor

from fastsb.kernels._types import RelaxedOptions
from fastsb.kernels.reference._philox import uniforms


def _straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    return hard.to(soft.dtype) + (soft - soft.detach())


def binary(logits: Tensor, u: Tensor, temperature: float, hard: bool) -> Tensor:
    noisy = logits + torch.log(u / (1 - u))
    x = noisy / temperature
    soft = torch.where(x > 0, 1 - torch.sigmoid(-x), torch.sigmoid(x))  # keeps the slope near 1
    return _straight_through(noisy > 0, soft) if hard else soft


def concrete(logits: Tensor, seed: Tensor, options: RelaxedOptions) -> Tensor:
    samples, temperature, hard = options
    return binary(logits, uniforms(seed, samples, logits), temperature, hard)


def gumbel(logits: Tensor, seed: Tensor, options: RelaxedOptions) -> Tensor:
    samples, temperature, hard = options
    noisy = logits - torch.log(-torch.log(uniforms(seed, samples, logits)))
    soft = torch.softmax(noisy / temperature, dim=-1)
    if not hard:
        return soft
    classes = torch.arange(logits.shape[-1], device=logits.device)
    return _straight_through(noisy.argmax(-1, keepdim=True) == classes, soft)
