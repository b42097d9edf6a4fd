"""The Gaussian likelihood of the training loop."""

from typing import Any

import torch
from torch import Tensor

from fastsb.functional._common import reference_gradients, widen
from fastsb.kernels import cpu, reference
from fastsb.kernels._selection import use_cpu_kernels


class _GaussianNLL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return cpu.gaussian_nll(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return tuple(reference_gradients(reference.gaussian_nll, inputs, needs, grad))
        grad_draws, grad_log_scale = cpu.gaussian_nll_backward(grad, *inputs)
        return grad_draws, -grad_draws.sum(0) if needs[1] else None, grad_log_scale


def gaussian_nll(draws: Tensor, y: Tensor, log_scale: Tensor) -> Tensor:
    """For checked draws (S, B, T), y (B, T) and a scalar log_scale, on one device."""
    draws = widen(draws)
    if not (y.dtype is log_scale.dtype is draws.dtype):
        y, log_scale = y.to(draws.dtype), log_scale.to(draws.dtype)
    if use_cpu_kernels(draws, y, log_scale):
        return _GaussianNLL.apply(draws, y, log_scale)
    return reference.gaussian_nll(draws, y, log_scale)
