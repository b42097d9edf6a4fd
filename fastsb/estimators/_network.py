"""The network that an estimator's ensembles are made of, and an ensemble once it has trained."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.estimators._embedding import FeatureEmbedding, InputPlan
from fastsb.functional import prepare_network
from fastsb.kernels.network import Activate, Linear, Network, Stack
from fastsb.nn import Ensemble, Fusable, PackedStack, Sticks
from fastsb.training import joined_network

MEMBERS = 6


class NetworkSize(NamedTuple):
    outputs: int
    width: int
    max_depth: int


class TableNetwork(Fusable):
    """An embedding, a stack and a linear head. It maps clipped rows to (B, outputs)."""

    def __init__(
        self, plan: InputPlan, size: NetworkSize, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.input = FeatureEmbedding(plan, size.width, generator)
        sticks = Sticks(
            size.width,
            size.max_depth,
            prior=(1.1, 2.0),
            temperature=0.1,
            start=(30.0, 1.0),
            start_depth=0,
            dtype=torch.float32,
        )
        slope = 1.0 if plan.hyperparameters.linear else 0.01
        self.stack = PackedStack(
            sticks, mask_input=False, negative_slope=slope, generator=generator
        )
        head = torch.empty(1, size.outputs, size.width, dtype=torch.float32)
        self.head = nn.Parameter(head.normal_(0, 0.3 / math.sqrt(size.width), generator=generator))
        self.head_bias = nn.Parameter(head.new_zeros(size.outputs))
        if not plan.in_features:
            # Without inputs only the bias learns: batch norm would magnify a constant's drift.
            self.head.requires_grad_(False).zero_()

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        hidden = F.leaky_relu(self.input(x), self.stack.negative_slope)
        return F.linear(self.stack(hidden, num_samples), self.head[0], self.head_bias)

    def _as_network(self) -> Network:
        stack, sticks = self.stack, self.stack.sticks
        operations = (
            self.input.as_operation(),
            Activate(1, "leaky_relu", stack.negative_slope),
            cast(Stack, stack._as_stack(2, sticks.width, sticks._as_masks())),
            Linear(3, self.head, self.head_bias),
        )
        return Network(self.input.plan.in_features, operations)


def new_ensemble(plan: InputPlan, size: NetworkSize, generator: torch.Generator | None) -> Ensemble:
    return Ensemble(lambda: TableNetwork(plan, size, generator), MEMBERS)


def networks_of(ensemble: Ensemble) -> list[TableNetwork]:
    return cast(list[TableNetwork], [*ensemble.members])


class FittedEnsemble(nn.Module):
    """An ensemble with fixed structures, and without the layers that none of them uses.

    Attributes:
        masks: (members, S, layers, width). The first of the S are the expected masks. Estimators of
            earlier releases also have three hard draws.
        link: With `log_target`, the tuple (a, s, b, top): an output o predicts a exp(s min(o, top))
            + b.
    """

    masks: Tensor
    link: Tensor | None

    def __init__(self, ensemble: Ensemble, layers: int, structures: int = 1) -> None:
        super().__init__()
        self.ensemble, first = ensemble.requires_grad_(False).eval(), networks_of(ensemble)[0]
        self.plan, zeros = first.input.plan, first.head.new_zeros
        self.size = NetworkSize(*first.head.shape[1:], first.stack.max_depth)  # type: ignore[call-arg]
        for stack in (network.stack for network in networks_of(ensemble)):
            for tensor in (*stack.parameters(recurse=False), *stack.buffers(recurse=False)):
                tensor.data = tensor[:layers].clone()
        self.register_buffer("masks", zeros(MEMBERS, structures, layers, self.size.width))
        self.register_buffer("link", zeros(4) if self.plan.hyperparameters.log_target else None)

    @staticmethod
    def after_training(ensemble: Ensemble) -> "FittedEnsemble":
        """Fix the masks that the ensemble will predict with."""
        sticks = networks_of(ensemble)[0].stack.sticks
        fitted = FittedEnsemble(ensemble, layers := max(1, sticks.depth()))
        fitted.masks[:, 0] = sticks.keep_rates()[:layers, None]
        return fitted

    @property
    def stack(self) -> PackedStack:
        """Return the first member's stack, whose sticks are those of all."""
        return networks_of(self.ensemble)[0].stack

    @functools.cached_property
    def _networks(self) -> Callable[[Tensor], Tensor]:
        """Return the prepared networks.

        They are cached, since preparing them costs as much as predicting a thousand rows.
        """
        return prepare_network(joined_network(self.ensemble), [self.masks])

    def map_outputs(self, matrix: Tensor, bias: Tensor) -> None:
        """Follow each member's last layer with this one."""
        for network in networks_of(self.ensemble):
            network.head.copy_(matrix.float() @ network.head)
            network.head_bias.copy_(matrix.float() @ network.head_bias + bias.float())
        vars(self).pop("_networks", None)

    def outputs(self, clipped: Tensor, *, linked: bool = True) -> Tensor:
        """Map rows that the plan has clipped to (members, S, B, outputs)."""
        outputs = self._networks(clipped)
        return self.linked(outputs) if linked and self.plan.hyperparameters.log_target else outputs

    def linked(self, outputs: Tensor) -> Tensor:
        if self.link is None:
            return outputs
        gain, slope, offset, highest = self.link.unbind()
        return gain * (slope * torch.minimum(outputs, highest)).exp() + offset
