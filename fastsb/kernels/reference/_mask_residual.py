"""The mask and residual around a user's block."""

import torch
from torch import Tensor

from fastsb.kernels._types import MaskOptions


def mask_residual(y: Tensor, mask: Tensor, h: Tensor, options: MaskOptions) -> Tensor:
    """h + mask y, with the mask along `options.axis`. A dead unit adds nothing, not even a NaN."""
    mask = mask.reshape(-1, *[1] * (y.dim() - 1 - options.axis))
    return h + torch.where(mask.abs() <= options.cutoff, 0, y * mask)
