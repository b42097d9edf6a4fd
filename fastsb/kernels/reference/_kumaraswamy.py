"""Kumaraswamy sticks u = (1 - v^(1/b))^(1/a) for uniform v, and their products π, in float64.

A u or a π may be too near 0 or 1 even for float64, so each is carried as ln(-ln u). The v of stick
k is position k of sample 0 in Philox stream 0.
"""

import math

import torch
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.reference._philox import uniforms

_EULER = 0.5772156649015329
_TINY = -36.0  # Below this, e^x is negligible beside 1.


def _log1mexp(x: Tensor) -> Tensor:
    """Return ln(1 - e^x) for x < 0. The clamps keep the gradient of the other branch finite."""
    edge = -math.log(2)
    near, far = torch.log(-torch.expm1(x.clamp(min=edge))), torch.log1p(-x.clamp(max=edge).exp())
    return torch.where(x > edge, near, far)


def kumaraswamy(args: arguments.Kumaraswamy) -> tuple[Tensor, Tensor]:
    """Return ln π and ln(1 - π) with shape (2, K), and Σ KL(Kumaraswamy(a, b) ‖ Beta(α, 1))."""
    log_a, log_b, dtype = args.log_a.double(), args.log_b.double(), args.log_a.dtype
    t = uniforms(args.seed, 1, log_a)[0].log() * (-log_b).exp()
    sticks = torch.where(t < _TINY, t, torch.log(-_log1mexp(t.clamp(min=_TINY)))) - log_a
    s = sticks.logcumsumexp(0)
    off = torch.where(s < _TINY, s, _log1mexp(-s.clamp(min=_TINY).exp()))
    harmonic = _EULER + (log_b.exp() + 1).digamma()
    kl = (args.alpha * (-log_a).exp() - 1) * harmonic + log_a + log_b + (-log_b).expm1()
    return torch.stack([-s.exp(), off]).to(dtype), (kl - math.log(args.alpha)).sum().to(dtype)
