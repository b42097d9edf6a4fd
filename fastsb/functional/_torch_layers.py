"""Layers of torch's own, in forms that are faster on a CPU."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb import _compat
from fastsb._types import AutogradContext
from fastsb.functional._common import on_cpu_kernels
from fastsb.kernels import cpu

# torch's float32 products go to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN uses it on
# any, but only the operator that torch's compiler calls reaches it without a change of layout.
# Elsewhere fastsb's own product is as fast, and does not collapse on a busy machine.
_ONEDNN = _compat.onednn_linear if torch.backends.cpu.get_cpu_capability() == "AVX512" else None
_MIN_MULTIPLICATIONS = 1 << 22  # From this many multiplications on, oneDNN repays its set-up.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if _ONEDNN is None or not torch.backends.mkldnn.enabled:
            return cpu.linear(x, weight, bias)
        bias = None if bias is None else bias.contiguous()
        return _ONEDNN.default(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, weight.T) if needs[0] else None,
            linear(grad.T, x.T) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


def _serves(*tensors: Tensor) -> bool:
    return on_cpu_kernels(*tensors) and cpu.native.active_isa() != "baseline"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of checked tensors, from the fastest product at hand."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if (
        _serves(*tensors)
        and x.dim() == 2
        and x.numel() * len(weight) >= _MIN_MULTIPLICATIONS
        and len(x) >= 16
    ):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _ResponseNormSettings(Protocol):
    size: int
    alpha: float
    beta: float
    k: float


def response_norm(h: Tensor, positions: Tensor, layer: _ResponseNormSettings) -> Tensor:
    """Apply an `nn.LocalResponseNorm` as a 1 x 1 convolution, which is faster than torch's pooling
    in three dimensions. `h` is (B, C, H, W), with its channels at `positions` (C,).
    """
    apart = positions - positions[:, None]
    near = (apart >= -(layer.size // 2)) & (apart <= (layer.size - 1) // 2)
    energy = F.conv2d(h * h, near.to(h.dtype)[:, :, None, None])
    return h * (energy * (layer.alpha / layer.size) + layer.k).pow(-layer.beta)
