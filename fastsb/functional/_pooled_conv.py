"""A convolution, its activation and 2 x 2 max pooling in one pass, for prediction on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb import _checks
from fastsb.kernels import cpu
from fastsb.kernels._selection import kernels_for

_MOST_FAN_IN = 1024  # beyond it the filters leave the cache, and oneDNN is faster


def pooled_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], pairs: bool
) -> Tensor | None:
    """max_pool2d(f(conv2d(x, weight, bias, padding=padding)), 2), where f is `winners` of pairs of
    filters or else a ReLU. None says that the kernel does not apply: run those three instead."""
    if torch.compiler.is_compiling() or not (x.is_cpu and x.dim() == 4) or _checks.autocasting(x):
        return None
    tensors = [t for t in (x, weight, bias) if t is not None]
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return None
    filters, channels, *kernel = weight.shape
    fits = (
        all(t.is_cpu and t.dtype is torch.float32 for t in tensors)
        and x.shape[1] == channels
        and 0 < channels * kernel[0] * kernel[1] <= _MOST_FAN_IN
        and all(x.shape[2 + i] + 2 * padding[i] > kernel[i] for i in (0, 1))
        and not (pairs and filters % 2)
    )
    if not fits or kernels_for(*tensors) is not cpu:
        return None
    if any(padding):
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    return cpu.pooled_conv(x, weight, bias, pairs)
