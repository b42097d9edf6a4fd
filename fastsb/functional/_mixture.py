"""The central intervals of mixtures of Gaussians."""

import math

import torch
from torch import Tensor

from fastsb.functional._common import without_autocast
from fastsb.kernels import arguments, kernels_for, reference


def mixture_interval(means: Tensor, scales: Tensor, weights: Tensor, tail: float) -> Tensor:
    """Return the lower and upper ends (2, N), for checked `arguments.MixtureInterval`.

    The ends are roots, so their gradients come from the implicit function theorem.
    """
    tensors = means, scales, weights
    kernels = kernels_for(*tensors, operation="mixture_interval")
    kernels = reference if torch.compiler.is_compiling() else kernels
    args = arguments.MixtureInterval(means.detach(), scales.detach(), weights.detach(), tail)
    with without_autocast(means):
        ends = kernels.mixture_interval(args)
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return ends
    signs = ends.new_tensor([[1], [-1]])
    z = signs[:, None] * (ends[:, None] - means) / scales
    tails = (weights[:, None] * 0.5 * (-z / math.sqrt(2)).erfc()).sum(1)
    density = (weights[:, None] * (-0.5 * z**2).exp() / scales).sum(1) / math.sqrt(2 * math.pi)
    slope = density.detach().clamp(min=torch.finfo(ends.dtype).tiny)
    return ends - signs * (tails - tails.detach()) / slope
