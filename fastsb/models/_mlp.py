"""The network for tables."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import AdaptiveDepthMLP


class MLP(nn.Module):
    """A linear layer with LeakyReLU, an `AdaptiveDepthMLP` and a linear head.

    Further keyword arguments go to the stack. With `mask_input=True` the input layer has the
    authors' form: batch-normalised, and masked by the first stick.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        width: int = 100,
        max_depth: int = 16,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **stack_options: Any,
    ) -> None:
        super().__init__()
        in_features = _checks.integer("in_features", in_features)
        out_features = _checks.integer("out_features", out_features)
        width = _checks.integer("width", width)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        stack = AdaptiveDepthMLP(width, max_depth, **place, **stack_options)
        self.input = nn.Linear(in_features, width, **place)
        self.input_norm = (
            nn.BatchNorm1d(width, **place) if stack.mask_input and stack.norm else None
        )
        self.stack = stack
        self.head = nn.Linear(width, out_features, **place)

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()  # type: ignore[operator]

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        layer, stack = self.input, self.stack
        _checks.alike("x", x, "the model", layer.weight)
        if x.dim() != 2 or x.shape[1] != layer.in_features:
            raise ValueError(
                f"x must have shape (rows, {layer.in_features}), got {tuple(x.shape)}; "
                "a single row or feature needs its own axis"
            )
        h = F.leaky_relu(layer(x), stack.negative_slope)
        if self.input_norm is not None:
            h = self.input_norm(h)
        return self.head(stack(h, num_samples))
