"""The parts that make a `ResidualNetwork` an ensemble, whose G members train side by side."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastsb.nn import AdaptiveStack, ResidualLayers, Sticks

_STORED_DRAWS, _NEGLIGIBLE_RATE = 3, 0.01


class MemberStack(AdaptiveStack):
    """A dense stack for each member, under one posterior over their depth.

    It maps (G, B, M) to (G, S, B, M). With `num_samples` each member has fresh draws of its own.
    Without, once `prune` has run, it has the expected masks and then the stored hard draws.
    """

    masks: Tensor
    negative_slope = 0.01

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

    def forward(self, h: Tensor, num_samples: int | None = None) -> Tensor:
        masks = self.masks if num_samples is None else self._draw(num_samples)
        each = zip(self.members, h.unbind(), masks.unbind(), strict=True)
        return torch.stack([member._run_layers(state, z) for member, state, z in each])

    @torch.no_grad()
    def prune(self) -> None:
        """Stores the draws, and drops the layers that went unused. That ends its training."""
        rates = self.eval().sticks.keep_rates()
        layers = max(1, int((rates >= _NEGLIGIBLE_RATE).sum()))
        expected = rates[:, None].expand_as(self.masks[:, :1])
        self.masks = torch.cat([expected, self._draw(_STORED_DRAWS)], 1)[:, :, :layers].clone()
        for tensor in (*self.members.parameters(), *self.members.buffers()):
            tensor.data = tensor[:layers].clone()


class MemberLinear(nn.Module):
    """A head for each member, from (G, S, B, M) to (S, B, G, outputs)."""

    def __init__(
        self, width: int, outputs: int, *, members: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        weight = torch.empty(members, outputs, width, dtype=torch.float32)
        self.weight = nn.Parameter(weight.normal_(0, 0.3 / math.sqrt(width), generator=generator))
        self.bias = nn.Parameter(weight.new_zeros(members * outputs))  # a vector is not decayed

    def forward(self, h: Tensor) -> Tensor:
        members, outputs, _ = self.weight.shape
        out = torch.baddbmm(self.bias.view(members, -1, 1), self.weight, h.flatten(1, 2).mT)
        return out.view(members, outputs, h.shape[1], -1).permute(2, 3, 0, 1)
