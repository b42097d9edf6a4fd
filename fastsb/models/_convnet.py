"""The network for images."""

from typing import Any

import torch

from fastsb import _checks
from fastsb.models._network import ConvResidualNetwork
from fastsb.nn import AdaptiveDepthConv2d


class ConvNet(ConvResidualNetwork):
    """The image network of K C et al.: a 5 x 5 convolution with LeakyReLU and 2 x 2 max pooling, an
    `AdaptiveDepthConv2d`, the average over the pixels, a dense residual layer and a linear head.

    It takes (B, in_channels, H, W) of any size. Further keyword arguments go to the stack.
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_features: int = 10,
        *,
        width: int = 64,
        max_depth: int = 10,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **stack_options: Any,
    ) -> None:
        width = _checks.integer("width", width)
        stack = AdaptiveDepthConv2d(width, max_depth, device=device, dtype=dtype, **stack_options)
        super().__init__(in_channels, out_features, stack)
