"""The mask and residual around a user's block."""

import torch
from torch import Tensor

from fastsb.kernels import arguments


def mask_residual(args: arguments.MaskResidual) -> Tensor:
    """Return h + mask * y, with the mask along `axis`. A dead unit adds nothing, not even a NaN."""
    mask = args.mask.reshape(-1, *[1] * (args.y.dim() - 1 - args.axis))
    return args.h + torch.where(mask.abs() <= args.cutoff, 0, args.y * mask)
