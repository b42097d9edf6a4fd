"""A dense product outside autograd, on the faster of the two libraries that torch carries."""

import torch
import torch.nn.functional as F
from torch import Tensor

# torch's float32 products go to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN uses it on
# any, but only the operator that torch's compiler calls reaches it without a change of layout.
_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _WIDE else None
_FROM = 1 << 22  # multiplications that repay its set-up


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x W^T + bias, for matrices with any strides."""
    if _ONEDNN and x.numel() * weight.shape[0] >= _FROM and torch.backends.mkldnn.enabled:
        return _ONEDNN.default(
            x, weight, None if bias is None else bias.contiguous(), "none", [], ""
        )
    return F.linear(x, weight, bias)
