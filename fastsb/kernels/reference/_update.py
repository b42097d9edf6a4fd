"""Optimiser steps on the first `layers` slices of a parameter, with a step count for each slice."""

import torch
from torch import Tensor

from fastsb.kernels._types import UpdateRule


def reached(grad: Tensor) -> int:
    """The number of leading slices that hold every non-zero gradient."""
    touched = grad.flatten(1).ne(0).any(1).nonzero()
    return int(touched[-1]) + 1 if len(touched) else 0


def _leading(slices: int, layers: int, *tensors: Tensor) -> list[Tensor]:
    """Views of the leading slices. A parameter with one step count is a single slice."""
    return [(t[None] if slices == 1 else t)[:layers] for t in tensors]


@torch.no_grad()
def adamw(
    param: Tensor, grad: Tensor, state: tuple[Tensor, ...], layers: int, rule: UpdateRule
) -> None:
    p, g, m, v = _leading(len(state[0]), layers, param, grad, *state[1:])
    step = state[0][:layers].add_(1).double().reshape(layers, *[1] * (p.dim() - 1))
    m.lerp_(g.to(m.dtype), 1 - rule.beta1)
    v.mul_(rule.beta2).addcmul_(g, g, value=1 - rule.beta2)
    scale = (v / (1 - rule.beta2**step).to(v.dtype)).sqrt() + rule.eps
    p.mul_(1 - rule.lr * rule.weight_decay)
    p.sub_(m * (rule.lr / (1 - rule.beta1**step)).to(m.dtype) / scale)


@torch.no_grad()
def sgd(
    param: Tensor, grad: Tensor, state: tuple[Tensor, ...], layers: int, rule: UpdateRule
) -> None:
    p, g, m = _leading(len(state[0]), layers, param, grad, state[1])
    state[0][:layers] += 1
    p.sub_(m.mul_(rule.beta1).add_(g.add(p, alpha=rule.weight_decay)), alpha=rule.lr)
