"""Networks that are trained side by side, and share one posterior over their depth."""

import math

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb.estimators._encoder import Layout
from fastsb.estimators._inputs import Inputs, Recipe
from fastsb.nn._adaptive import Adaptive
from fastsb.nn._sticks import Sticks
from fastsb.nn._units import Units

MEMBERS = 6
_PRIOR, _TEMPERATURE, _START = (1.1, 2.0), 0.1, (30.0, 1.0)
_STORED_DRAWS, _NEGLIGIBLE_RATE = 3, 0.01


class Ensemble(Adaptive):
    """`MEMBERS` networks like `fastsb.models.MLP`. Each training step gives each a draw of its own.

    Training needs `layers == max_depth`. `settled` then drops the layers that went unused.
    """

    masks: Tensor

    def __init__(
        self,
        layout: Layout,
        recipe: Recipe,
        outputs: int,
        width: int,
        max_depth: int,
        layers: int,
        start_depth: int = 0,
    ) -> None:
        super().__init__()
        self.outputs, self.width, self.max_depth, self.layers = outputs, width, max_depth, layers
        self.inputs = Inputs(layout, recipe, MEMBERS, width)
        self.sticks = Sticks(
            width, max_depth, _PRIOR, _TEMPERATURE, _START, start_depth, None, None
        )
        self.stacks = nn.ModuleList(
            Units((layers, width), (width,), True, True, 1e-4, 0.01, None, None)
            for _ in range(MEMBERS)
        )
        # Without inputs only the bias learns: batch norm would magnify a constant state's drift.
        fed = bool(layout.dense or layout.levels)
        head = torch.randn(MEMBERS, outputs, width) * 0.3 / math.sqrt(width)
        self.head = nn.Parameter(head * fed, requires_grad=fed)
        self.head_bias = nn.Parameter(torch.zeros(MEMBERS * outputs))
        self.register_buffer("masks", torch.zeros(MEMBERS, 1 + _STORED_DRAWS, layers, width))

    def _layer_sizes(self) -> list[int]:
        return [self.width * (self.width + 3)] * self.max_depth

    def _run(self, x: Tensor, masks: Tensor) -> Tensor:
        """Outputs (members, S, B, outputs), for masks (members, S, layers, width)."""
        members = zip(self.stacks, self.inputs(x).unbind(), masks.unbind(), strict=True)
        states = torch.stack(
            [stack._apply_units(SF.masked_residual_stack, h, z) for stack, h, z in members]  # type: ignore[operator]
        )
        out = torch.baddbmm(
            self.head_bias.view(MEMBERS, -1, 1), self.head, states.flatten(1, 2).transpose(1, 2)
        )
        return out.view(MEMBERS, self.outputs, masks.shape[1], -1).permute(0, 2, 3, 1)

    def forward(self, x: Tensor, num_samples: int = 1) -> Tensor:
        """Fresh draws, as the training loop takes them: (S, B, members, outputs)."""
        masks = self.sticks(MEMBERS * num_samples).unflatten(0, (MEMBERS, num_samples))
        return self._run(x, masks).permute(1, 2, 0, 3)

    def draws(self, x: Tensor) -> Tensor:
        """Of a settled ensemble: under the expected masks first, then under stored hard draws."""
        return self._run(x, self.masks)

    @torch.no_grad()
    def settled(self) -> "Ensemble":
        rates = self.eval().sticks.keep_rates()
        layers = max(1, int((rates >= _NEGLIGIBLE_RATE).sum()))
        hard = self.sticks(MEMBERS * _STORED_DRAWS).unflatten(0, (MEMBERS, -1))
        masks = torch.cat([rates[:, None].expand(MEMBERS, 1, -1, self.width), hard], 1)
        state = {
            name: (value[:layers] if name.startswith("stacks.") else value)
            for name, value in self.state_dict().items()
        }
        sizes = self.outputs, self.width, self.max_depth, layers
        small = Ensemble(self.inputs.layout, self.inputs.recipe, *sizes)
        small.load_state_dict({**state, "masks": masks[:, :, :layers]})
        return small.eval().requires_grad_(False)
