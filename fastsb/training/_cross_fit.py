"""Trains an ensemble in which each row is held out from some of the members.

Those members give the row's held-out error, so no row has to be set aside. The members take their
rows from one batch, which lets them train as one network and share the work on its inputs.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb.functional import network_outputs
from fastsb.kernels import network as ops
from fastsb.nn import AdaptiveStack, Fusable, Sticks, find_variational, members_of
from fastsb.training._likelihood import Likelihood
from fastsb.training._replicas import Replicas
from fastsb.training._sources import ArraySource, PairChecker


class CrossFitRows(NamedTuple):
    """`fit` takes these in place of x and y, for an `Ensemble` of `Fusable` members.

    Attributes:
        weights: (rows,) positive numbers.
        held_out_from: (rows, k) numbers of the members that do not learn from each row.
    """

    x: Tensor
    y: Tensor
    weights: Tensor
    held_out_from: Tensor


def select_members(outputs: Tensor, members: Tensor) -> Tensor:
    """Reduce (G, S, B, outputs) to (k, S, B, outputs), the k `members` (B, k) of each row."""
    return outputs.take_along_dim(members.T[:, None, :, None], 0)


def joined_network(ensemble: nn.Module) -> ops.Network:
    """Describe the members as one network, which has copies of their tensors but for the stacks."""
    return ops.join_members([cast(Fusable, m)._as_network() for m in members_of(ensemble)])


class CrossFitSource(ArraySource):
    """A source whose batches' targets come with each row's weight (B, G) in each member's loss."""

    def __init__(
        self, data: CrossFitRows, check: PairChecker, batch_size: int, replicas: Replicas
    ) -> None:
        super().__init__(data.x, data.y, check, batch_size, replicas)
        self._data = data._replace(x=self._x, y=self._y)
        learns = data.weights.new_ones(self.rows, len(members_of(check.model)))
        learns.scatter_(1, data.held_out_from, 0)
        weights = learns / learns.sum(1, keepdim=True) * data.weights[:, None]
        self.example = self._x, (self._y, weights)

    def scored_rows(self, most: int) -> CrossFitRows:
        rows = self._choose_held_out(1.0, most)
        return CrossFitRows(*(part[rows] for part in self._data))


class JoinedMembers(Fusable):
    """Makes the members' tensors views of those of one network, which the optimiser trains."""

    def __init__(self, ensemble: nn.Module) -> None:
        super().__init__()
        self._members = cast(list[Fusable], members_of(ensemble))
        self.stacks = nn.ModuleList(find_variational(ensemble, AdaptiveStack))
        self.joined = nn.ParameterList()
        self._joined_with: dict[Tensor, Tensor] = {}
        self._as_network()

    def _join(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if tensors[0] not in self._joined_with:
            joined = torch.cat([tensor.detach() for tensor in tensors], axis)
            for tensor, view in zip(tensors, joined.tensor_split(len(tensors), axis), strict=True):
                tensor.data = view
            self.joined.append(nn.Parameter(joined, tensors[0].requires_grad))
            self._joined_with[tensors[0]] = self.joined[-1]
        return self._joined_with[tensors[0]]

    def _as_network(self) -> ops.Network:
        return ops.join_members([member._as_network() for member in self._members], self._join)


class CrossFitScorer(NamedTuple):
    """Scores each row by the members that it is held out from. They have one stack each."""

    ensemble: nn.Module
    likelihood: Likelihood
    rows: CrossFitRows

    def prefix_losses(self, sticks: Sticks, keep_rate: float, depths: range) -> Tensor:
        """Return the errors (prefixes, rows), as `PrefixSearch` asks for them."""
        network, (x, y, weights, held_out_from) = joined_network(self.ensemble), self.rows
        is_on = x.new_ones(depths.stop, len(sticks.log_a)).tril(-1)[depths.start :]
        masks = is_on[..., None].expand(network.members, -1, -1, sticks.width)
        outputs = select_members(network_outputs(network, x, [masks]), held_out_from)
        errors = torch.stack([self.likelihood._row_errors(draws, y) for draws in outputs.unbind(1)])
        return (errors * weights).cpu()
