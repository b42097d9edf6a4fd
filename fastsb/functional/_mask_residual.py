"""The mask and residual around a user's block."""

import torch
from torch import Tensor

from fastsb.functional._common import at_least_float32
from fastsb.functional._fused import Fused
from fastsb.kernels import arguments, is_channels_last

_mask_residual = Fused(
    "mask_residual",
    arguments.MaskResidual,
    gradients=3,
    fake=lambda args: args.y.new_empty(args.y.shape),
)


def mask_residual(y: Tensor, mask: Tensor, h: Tensor, axis: int, cutoff: float | None) -> Tensor:
    """Return h + mask * y, for checked y and h of one shape and a mask (M,) along `axis` ≥ 0."""
    if axis == h.dim() - 3 and is_channels_last(h):
        y, h = y.movedim(axis, -1), h.movedim(axis, -1)
        return mask_residual(y, mask, h, h.dim() - 1, cutoff).movedim(-1, axis)
    cutoff = -1.0 if cutoff is None else cutoff
    if y.dtype is mask.dtype is h.dtype is torch.float32:
        return _mask_residual(arguments.MaskResidual(y, mask, h, axis, cutoff))
    dtype = torch.promote_types(y.dtype, h.dtype)
    y = at_least_float32(y.to(dtype))
    mask, h = mask.to(y.dtype), h.to(y.dtype)
    return _mask_residual(arguments.MaskResidual(y, mask, h, axis, cutoff)).to(dtype)
