"""Local response normalisation as a 1 x 1 convolution. torch's own pads the images and pools them
in three dimensions, which takes several times as long on a CPU."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def response_norm(h: Tensor, positions: Tensor, layer: Any) -> Tensor:
    """`h` is (B, C, H, W), with its channels at `positions` (C,). `layer` has the attributes of an
    `nn.LocalResponseNorm`."""
    apart = positions - positions[:, None]
    near = (apart >= -(layer.size // 2)) & (apart <= (layer.size - 1) // 2)
    energy = F.conv2d(h * h, near.to(h.dtype)[:, :, None, None])
    return h * (energy * (layer.alpha / layer.size) + layer.k).pow(-layer.beta)
