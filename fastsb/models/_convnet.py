"""The network for images."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import AdaptiveDepthConv2d, MaskedResidualLinear


class ConvNet(nn.Module):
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
        super().__init__()
        in_channels = _checks.integer("in_channels", in_channels)
        out_features = _checks.integer("out_features", out_features)
        width = _checks.integer("width", width)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        stack = AdaptiveDepthConv2d(width, max_depth, **place, **stack_options)
        self.input = nn.Conv2d(in_channels, width, 5, padding=2, **place)
        self.stack = stack
        self.dense = MaskedResidualLinear(
            width, norm=stack.norm, negative_slope=stack.negative_slope, **place
        )
        self.head = nn.Linear(width, out_features, **place)

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()  # type: ignore[operator]

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        layer, stack = self.input, self.stack
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 4 or x.shape[1] != layer.in_channels or min(x.shape[2:]) < 2:
            raise ValueError(
                f"x must have shape (images, {layer.in_channels}, H, W) with H and W at least 2, "
                f"got {tuple(x.shape)}; the channels come before the pixels, even if there is one"
            )
        # torch pools channels-last images several times faster. Pooling commutes with a LeakyReLU
        # that is increasing, and leaves it a quarter of the values.
        h = layer(x.to(memory_format=torch.channels_last))
        if stack.negative_slope >= 0:
            h = F.leaky_relu(F.max_pool2d(h, 2), stack.negative_slope)
        else:
            h = F.max_pool2d(F.leaky_relu(h, stack.negative_slope), 2)
        h = stack(h, num_samples).mean((-2, -1))
        return self.head(self.dense(h, h.new_ones(h.shape[-1])))
