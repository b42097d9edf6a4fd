"""Which of the Triton stack's kernels a call takes."""

import torch
from torch import Tensor

from fastsb.kernels.arguments import StackOptions

SMALL = 256  # The stack that runs in one launch takes at most this many rows and units.
HALVES = ("", "float16", "bfloat16")  # This tuple is indexed by `StackOptions.half`.


def is_small(h: Tensor, masks: Tensor, weight: Tensor, options: StackOptions) -> bool:
    """Return whether the call suits the stack that runs in one launch.

    Layer norm does not, as each task there sees only some of the units.
    """
    dense = weight.dim() in (3, 4) and masks.dim() == 3 and not options.layer_norm
    return dense and h.shape[-2] <= SMALL and h.shape[-1] <= SMALL


def stack_kind(h: Tensor, masks: Tensor, weight: Tensor, options: StackOptions) -> str:
    """Return the name under which the call's kernels are checked."""
    if is_small(h, masks, weight, options):
        kind = "small_stack"
    else:
        kind = "layer_norm " * options.layer_norm
        kind += "conv_stack" if weight.dim() == 5 else "tiled_stack"
    return f"{kind} in {HALVES[options.half]}" if options.half else kind


def uses_tf32(images: bool) -> bool:
    """Return whether torch is set to use TF32.

    It has one setting for matrix products and another for convolutions.
    """
    settings = torch.backends.cudnn.conv if images else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return settings.fp32_precision == "tf32"
