"""Prediction with pruned layers on a CPU. None means that a kernel does not apply, and that the
caller should run torch's own operations, which define the result."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.functional._common import on_cpu_kernels
from fastsb.kernels import cpu

# With more inputs the filters no longer fit in the cache, and oneDNN is faster.
_MOST_FAN_IN = 1024
_LEAST_ROWS = 48  # Fewer rows do not repay the listing of the weights.


def may_repay_a_kernel(x: Tensor) -> bool:
    """Return False for a few flat rows, and whenever something follows torch's operations: a
    trace, a compilation, or a mode such as the one that counts FLOPs."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return (x.dim() > 2 or len(x) >= _LEAST_ROWS) and not torch.overrides.has_torch_function((x,))


def _predicting(*given: Tensor | None) -> bool:
    tensors = [t for t in given if t is not None]
    learning = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    return not learning and on_cpu_kernels(*tensors)


def pooled_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...], pairs: bool
) -> Tensor | None:
    """Return max_pool2d(f(conv2d(x, weight, bias, padding=padding)), 2), where f is `winners` of
    pairs of filters or else a ReLU.
    """
    filters, channels, *kernel = weight.shape
    fits = (
        _predicting(x, weight, bias)
        and (x.dim() == 4 and x.shape[1] == channels)
        and 0 < channels * kernel[0] * kernel[1] <= _MOST_FAN_IN
        and all(x.shape[2 + i] + 2 * padding[i] > kernel[i] for i in (0, 1))
        and not (pairs and filters % 2)
    )
    if not fits:
        return None
    if any(padding):
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    return cpu.pooled_conv(x, weight, bias, pairs)


def sparse_linear(
    x: Tensor, index: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """Return linear(x[:, index], weight, bias), if most of the weights are zero."""
    if torch.compiler.is_compiling() or x.dim() != 2 or x.shape[0] < _LEAST_ROWS:
        return None
    inputs = x.shape[1] if index is None else index.numel()
    fits = inputs == weight.shape[1] and x.shape[1] < 2**31 and _predicting(x, weight, bias)
    return cpu.sparse_linear(x, index, weight, bias) if fits else None
