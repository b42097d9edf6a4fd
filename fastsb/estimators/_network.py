"""An estimator's ensemble: `fastsb.models`' residual network, with an axis of members."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsb.estimators._embedding import FeatureEmbedding, Hyperparameters
from fastsb.estimators._encoding import FeatureLayout
from fastsb.functional import network_outputs, prepare_network
from fastsb.kernels.arguments import StackOptions
from fastsb.kernels.network import Activate, Embed, Linear, Network, Stack, StickMasks
from fastsb.models import MemberLinear, MemberStack
from fastsb.nn import Fusable, Sticks

MEMBERS = 6
StoredNetworks = Callable[[Tensor], Tensor]  # from encoded rows to (members, S, B, outputs)


class EnsembleSize(NamedTuple):
    """Training needs `layers == max_depth`, and pruning then drops those that went unused."""

    outputs: int
    width: int
    max_depth: int
    layers: int


class Ensemble(Fusable):
    """It maps `input.clipped` rows to (S, B, members, outputs), as in prediction. `fit` trains it.

    With `log_target`, `link` is (a, s, b, top): an output o predicts a exp(s min(o, top)) + b.
    """

    link: Tensor | None

    def __init__(
        self,
        layout: FeatureLayout,
        hyperparameters: Hyperparameters,
        size: EnsembleSize,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        sticks = Sticks(
            size.width,
            size.max_depth,
            prior=(1.1, 2.0),
            temperature=0.1,
            start=(30.0, 1.0),
            start_depth=0,
            dtype=torch.float32,
        )
        options: Any = {"members": MEMBERS, "generator": generator}
        self.input = FeatureEmbedding(layout, hyperparameters, width=size.width, **options)
        self.stack = MemberStack(sticks, layers=size.layers, **options)
        self.head = MemberLinear(size.width, size.outputs, **options)
        link = torch.zeros(4, dtype=torch.float32) if hyperparameters.log_target else None
        self.register_buffer("link", link)
        if not self.input.in_features:
            # Without inputs only the bias learns: batch norm would magnify a constant's drift.
            self.head.weight.requires_grad_(False).zero_()

    def _as_network(self, *, training: bool = True) -> Network:
        first, members, sticks = self.input, [*self.stack.members], self.stack.sticks
        slope = 1.0 if first.hyperparameters.linear else members[0].negative_slope
        log_gain = first.log_gain if first.hyperparameters.relevance else None
        stack = Stack(
            2,
            layers=[member._layers() for member in members],
            stats=[member._running_stats() for member in members],
            options=StackOptions(True, not training, members[0].cutoff, slope),
            masks=StickMasks(
                sticks.log_a, sticks.log_b, sticks.temperature, sticks.prior, sticks.objective()
            ),
        )
        operations = (
            Embed(first.as_embedding(), first.table, log_gain, first.weight, first.bias),
            Activate(1, "leaky_relu", slope),
            stack,
            Linear(3, self.head.weight, self.head.bias),
        )
        return Network(first.in_features, operations, members=len(members))

    def _outputs(self, x: Tensor, masks: Tensor) -> Tensor:
        """Return (members, S, B, outputs), with the running statistics."""
        return network_outputs(self._as_network(training=False), x, [masks])

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        return self._outputs(x, self.stack.masks_for(num_samples)).movedim(0, 2)

    def prefixes(self, x: Tensor, deepest: int) -> Tensor:
        """(members, 1 + deepest, B, outputs), with none to `deepest` of the layers on."""
        members, _, layers, width = self.stack.masks.shape
        on = x.new_ones(1 + deepest, layers).tril(-1)
        return self._outputs(x, on[..., None].expand(members, -1, -1, width))

    def stored_networks(
        self, *, expected_only: bool = False, linked: bool = True
    ) -> StoredNetworks:
        """Return a pruned ensemble's S networks for each member. The first has the expected masks.

        Preparing them costs as much as predicting a thousand rows, so use them for every chunk.
        """
        masks = self.stack.masks[:, :1] if expected_only else self.stack.masks
        networks = prepare_network(self._as_network(training=False), [masks])

        def draws(x: Tensor) -> Tensor:
            outputs = networks(self.input.clipped(x))
            return self.linked(outputs) if linked else outputs

        return draws

    def linked(self, outputs: Tensor) -> Tensor:
        if self.link is None:
            return outputs
        gain, slope, offset, highest = self.link.unbind()
        return gain * (slope * torch.minimum(outputs, highest)).exp() + offset
