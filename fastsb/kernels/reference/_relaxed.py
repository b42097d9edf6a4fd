"""Concrete and Gumbel-softmax draws.

A hard draw has the gradient of the relaxed one; callers detach it unless that is wanted.
"""

import torch
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.reference._philox import uniforms


def _straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    return hard.to(soft.dtype) + (soft - soft.detach())


def binary(logits: Tensor, u: Tensor, temperature: float | Tensor, hard: bool) -> Tensor:
    noisy = logits + torch.log(u / (1 - u))
    x = noisy / temperature
    # This form keeps the gradient accurate where the value is near 1.
    soft = torch.where(x > 0, 1 - torch.sigmoid(-x), torch.sigmoid(x))
    return _straight_through(noisy > 0, soft) if hard else soft


def concrete(args: arguments.Relaxed) -> Tensor:
    u = uniforms(args.seed, args.samples, args.logits)
    return binary(args.logits, u, args.temperature, args.hard)


def gumbel(args: arguments.Relaxed) -> Tensor:
    noisy = args.logits - torch.log(-torch.log(uniforms(args.seed, args.samples, args.logits)))
    soft = torch.softmax(noisy / args.temperature, dim=-1)
    if not args.hard:
        return soft
    classes = torch.arange(noisy.shape[-1], device=noisy.device)
    return _straight_through(noisy.argmax(-1, keepdim=True) == classes, soft)
