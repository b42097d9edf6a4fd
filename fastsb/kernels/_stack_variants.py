"""Which of the Triton stack's kernels a call takes."""

from typing import Any

import torch
from torch import Tensor

SMALL = 256  # the most rows and units of the one-launch stack
HALVES = ("", "float16", "bfloat16")  # by `StackOptions.half`


def is_small(h: Tensor, masks: Tensor, weight: Tensor) -> bool:
    return weight.dim() == masks.dim() == 3 and h.shape[-2] <= SMALL and h.shape[-1] <= SMALL


def stack_kind(h: Tensor, masks: Tensor, weight: Tensor, half: int = 0) -> str:
    """The name under which the call's kernels are checked. `half` is that of `StackOptions`."""
    if is_small(h, masks, weight):
        return "small_stack"
    kind = "conv_stack" if weight.dim() == 5 else "tiled_stack"
    return f"{kind} in {HALVES[half]}" if half else kind


def uses_tf32(images: bool) -> bool:
    """torch has one setting for matrix products and another for convolutions."""
    owner: Any = torch.backends.cudnn if images else torch.backends.cuda
    return (owner.conv if images else owner.matmul).fp32_precision == "tf32"
