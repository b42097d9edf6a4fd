"""The stacks and heads of an ensemble, whose G members train side by side in one operation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastsb.nn import AdaptiveStack, ResidualLayers, Sticks

_STORED_DRAWS = 3


class MemberStack(AdaptiveStack):
    """A dense stack for each member, under one posterior over their depth.

    Its masks are (G, S, L, M). With `num_samples` each member has fresh draws of its own.
    Without, once `prune` has run, it has the expected masks and then the stored hard draws.
    """

    masks: Tensor

    def __init__(
        self, sticks: Sticks, *, members: int, layers: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.sticks, self.max_depth, width = sticks, len(sticks.log_a), sticks.width
        options: Any = {"layers": layers, "dtype": sticks.log_a.dtype, "generator": generator}
        self.members: Any = nn.ModuleList(ResidualLayers(width, **options) for _ in range(members))
        masks = sticks.log_a.new_zeros(members, 1 + _STORED_DRAWS, layers, width)
        self.register_buffer("masks", masks)

    def _parameters_per_layer(self) -> list[int]:
        return [self.sticks.width * (self.sticks.width + 3)] * self.max_depth

    def _draw(self, num_samples: int) -> Tensor:
        return self.sticks(len(self.members) * num_samples).unflatten(0, (-1, num_samples))

    def masks_for(self, num_samples: int | None) -> Tensor:
        return self.masks if num_samples is None else self._draw(num_samples)

    @torch.no_grad()
    def prune(self) -> None:
        """Stores the draws, and drops the layers past its depth. That ends its training."""
        rates = self.eval().sticks.keep_rates()
        layers = max(1, self.sticks.depth())
        expected = rates[:, None].expand_as(self.masks[:, :1])
        self.masks = torch.cat([expected, self._draw(_STORED_DRAWS)], 1)[:, :, :layers].clone()
        for tensor in (*self.members.parameters(), *self.members.buffers()):
            tensor.data = tensor[:layers].clone()


class MemberLinear(nn.Module):
    """The parameters of each member's head."""

    def __init__(
        self, width: int, outputs: int, *, members: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        weight = torch.empty(members, outputs, width, dtype=torch.float32)
        self.weight = nn.Parameter(weight.normal_(0, 0.3 / math.sqrt(width), generator=generator))
        self.bias = nn.Parameter(weight.new_zeros(members * outputs))  # a vector is not decayed
