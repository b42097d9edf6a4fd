"""The network for tables."""

from typing import Any

import torch

from fastsb import _checks
from fastsb.models._network import ResidualNetwork, dense_parts
from fastsb.nn import AdaptiveDepthMLP


class MLP(ResidualNetwork):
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
        width = _checks.integer("width", width)
        stack = AdaptiveDepthMLP(width, max_depth, device=device, dtype=dtype, **stack_options)
        super().__init__(
            **dense_parts(in_features, out_features, stack, input_norm=stack.mask_input)
        )
