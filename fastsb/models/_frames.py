"""The input layer and the head that every method puts around its stack of residual layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import MaskedResidualLinear


class Frame(nn.Module):
    """`stack` maps (B, M, ...) to the same shape, or to (S, B, M, ...) given `num_samples`."""

    stack: Any

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()  # type: ignore[operator]

    def _enter(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _leave(self, h: Tensor) -> Tensor:
        raise NotImplementedError

    def _as_layers(self) -> list[nn.Module]:
        """What `forward` does, as modules that run one after another."""
        raise NotImplementedError


def _place(stack: Any) -> dict[str, Any]:
    return {"device": stack.weight.device, "dtype": stack.weight.dtype}


class DenseFrame(Frame):
    def __init__(self, in_features: int, out_features: int, stack: Any, input_norm: bool) -> None:
        super().__init__()
        in_features = _checks.integer("in_features", in_features)
        out_features = _checks.integer("out_features", out_features)
        width, place = stack.weight.shape[1], _place(stack)
        self.input = nn.Linear(in_features, width, **place)
        self.input_norm = nn.BatchNorm1d(width, **place) if input_norm and stack.norm else None
        self.stack = stack
        self.head = nn.Linear(width, out_features, **place)

    def _enter(self, x: Tensor) -> Tensor:
        layer = self.input
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 2 or x.shape[1] != layer.in_features:
            raise ValueError(
                f"x must have shape (rows, {layer.in_features}), got {tuple(x.shape)}; "
                "a single row or feature needs its own axis"
            )
        h = F.leaky_relu(layer(x), self.stack.negative_slope)
        return h if self.input_norm is None else self.input_norm(h)

    def _leave(self, h: Tensor) -> Tensor:
        return self.head(h)

    def _as_layers(self) -> list[nn.Module]:
        norm = [] if self.input_norm is None else [self.input_norm]
        return [self.input, nn.LeakyReLU(self.stack.negative_slope), *norm, self.stack, self.head]

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        return self._leave(self.stack(self._enter(x), num_samples))


class ConvFrame(Frame):
    def __init__(self, in_channels: int, out_features: int, stack: Any) -> None:
        super().__init__()
        in_channels = _checks.integer("in_channels", in_channels)
        out_features = _checks.integer("out_features", out_features)
        width, place = stack.weight.shape[1], _place(stack)
        self.input = nn.Conv2d(in_channels, width, 5, padding=2, **place)
        self.stack = stack
        self.dense = MaskedResidualLinear(
            width, norm=stack.norm, negative_slope=stack.negative_slope, **place
        )
        self.head = nn.Linear(width, out_features, **place)

    def _enter(self, x: Tensor) -> Tensor:
        layer, slope = self.input, self.stack.negative_slope
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 4 or x.shape[1] != layer.in_channels or min(x.shape[2:]) < 2:
            raise ValueError(
                f"x must have shape (images, {layer.in_channels}, H, W) with H and W at least 2, "
                f"got {tuple(x.shape)}; the channels come before the pixels, even if there is one"
            )
        # torch pools channels-last images several times faster. Pooling commutes with a LeakyReLU
        # that is increasing, and leaves it a quarter of the values.
        h = layer(x.to(memory_format=torch.channels_last))
        if slope >= 0:
            return F.leaky_relu(F.max_pool2d(h, 2), slope)
        return F.max_pool2d(F.leaky_relu(h, slope), 2)

    def _leave(self, h: Tensor) -> Tensor:
        h = h.mean((-2, -1))
        return self.head(self.dense(h, h.new_ones(h.shape[-1])))

    def _as_layers(self) -> list[nn.Module]:
        slope = self.stack.negative_slope
        middle = [nn.MaxPool2d(2), nn.LeakyReLU(slope)][:: 1 if slope >= 0 else -1]
        mean = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return [self.input, *middle, self.stack, *mean, self.dense, self.head]

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        return self._leave(self.stack(self._enter(x), num_samples))
