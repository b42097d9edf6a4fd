"""Trains the members of an ensemble as one network, so that a GPU's launches do not grow with them.

Each parameter, buffer and moment of the members becomes a view of one tensor with a first axis of
members. So the modules, the optimisers and a checkpoint see every step without a copy.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import UnsupportedError
from fastsb.functional import draw_seed, member_losses
from fastsb.kernels import network as ops
from fastsb.kernels import reference
from fastsb.nn import Inputs, map_rows, row_tensors
from fastsb.training._fused_step import NetworkStep
from fastsb.training._fusing import described_step
from fastsb.training._optimizer import LayerwiseOptimizer
from fastsb.training._row_hashes import Pair
from fastsb.training._steps import Block, GeneralStep, Losses, Scalar, Step, StepByStep, StepParts


def _module_tensors(*modules: nn.Module) -> list[Tensor]:
    return [t for module in modules for t in (*module.parameters(), *module.buffers())]


def own_storage(root: nn.Module) -> None:
    """Give every view of a larger tensor memory of its own again."""
    for tensor in _module_tensors(root):
        if tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensor.data = tensor.data.clone()


def _check_alike(member_parts: Sequence[StepParts], steps: Sequence[NetworkStep]) -> None:
    """Check that the members differ in nothing but their tensors' values, and share only their
    sticks.
    """

    def outline(leaf: object) -> object:
        return (leaf.shape, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf

    descriptions = [(step.loss.network, step.loss.objective) for step in steps]
    outlines = [_compat.tree_map(outline, description) for description in descriptions]
    shapes = [[p.shape for p in parts.optimizer.parameters] for parts in member_parts]
    if any(other != outlines[0] for other in outlines) or any(s != shapes[0] for s in shapes):
        raise UnsupportedError("the members compute differently")
    network, objective = descriptions[0]
    if not reference.can_run_as_one(network, objective.samples):
        raise UnsupportedError("the members have blocks or a dropout of torch's")
    rates = {*ops.tensors_in(ops.masks_of(network.operations))}
    seen: set[Tensor] = set()
    for parts, description in zip(member_parts, descriptions, strict=True):
        member_tensors = {*ops.tensors_in(description), *parts.optimizer.parameters} - rates
        if {*ops.tensors_in(ops.masks_of(description[0].operations))} != rates:
            raise UnsupportedError("the members have keep rates of their own")
        if member_tensors & seen or member_tensors - {
            *_module_tensors(parts.model, parts.likelihood)
        }:
            raise UnsupportedError("the members share a tensor, or use a constant")
        seen |= member_tensors


class StackedMembers(Step):
    """Trains the members of an ensemble as one network, with their parameters stacked.

    Args:
        member_parts: What each member's step would be built from.
        row_maps, counted: As in `MembersInTurn`.
        capture: A function that wraps a step in a CUDA graph, if the run has any.
        in_turn: The step that takes the rows that the trace did not foresee.

        Raises:
            UnsupportedError: If the members cannot train as one. Nothing has changed then.
    """

    runs_ahead = False

    def __init__(
        self,
        member_parts: Sequence[StepParts],
        row_maps: Sequence[Tensor],
        counted: int,
        capture: Callable[[StepParts, GeneralStep], StepByStep],
        in_turn: Step,
    ) -> None:
        self._in_turn = in_turn
        self._described = [*map(described_step, member_parts)]
        _check_alike(member_parts, self._described)
        self._joined: dict[Tensor, Tensor] = {}
        optimizer = LayerwiseOptimizer.stacked(
            [parts.optimizer for parts in member_parts], self._stack
        )
        descriptions = ((step.loss.network, step.loss.objective) for step in self._described)
        network, self._objective = _compat.tree_map(self._stack_leaves, *descriptions)
        self._network = network._replace(members=len(member_parts))
        self._row_maps = torch.stack([*row_maps]) if row_maps else None
        self._parts, self._counted = member_parts[0]._replace(optimizer=optimizer), counted
        self._trained = [p for parts in member_parts for p in parts.optimizer.parameters]
        general = GeneralStep(self._parts, "a fused step needs a CPU", self._elbo)
        self._step = capture(self._parts, general)
        self.route, self.reason = self._step.route, self._step.reason

    def _stack(self, tensors: Sequence[Tensor]) -> Tensor:
        if tensors[0] not in self._joined:
            joined = torch.stack([tensor.detach() for tensor in tensors])
            for tensor, view in zip(tensors, joined, strict=True):
                tensor.data = view
            self._joined[tensors[0]] = joined.detach().requires_grad_(tensors[0].requires_grad)
        return self._joined[tensors[0]]

    def _stack_leaves(self, *leaves: Inputs) -> Inputs:
        differ = isinstance(leaves[0], Tensor) and leaves[0] is not leaves[-1]
        return self._stack(leaves) if differ else leaves[0]

    def is_current(self) -> bool:
        return all(step.is_current() for step in self._described)

    def _elbo(self, x: Inputs, y: Tensor, kl_weight: Scalar) -> tuple[Tensor, Tensor]:
        """Return the mean loss of the counted members.

        Each member gets the gradient of its own loss.
        """
        network, generator = self._network, self._parts.generators.for_layers
        columns = [part.reshape(*part.shape[:2], -1) for part in row_tensors(x)]
        x = columns[0] if len(columns) == 1 else torch.cat(columns, 2)
        seeds = [
            draw_seed(x, generator)
            for _ in range(ops.count_seeds(network, self._objective.samples))
        ]
        joined = torch.stack(seeds) if seeds else x.new_empty(0, dtype=torch.int64)
        is_number = isinstance(kl_weight, float)
        batch = ops.Batch(x, y, None, joined, kl_weight if isinstance(kl_weight, float) else 1.0)
        losses, kl = member_losses(network, self._objective, batch)
        kl = kl if is_number else kl_weight * kl
        total = losses.sum() + len(losses) * kl
        return total - total.detach() + (losses[: self._counted].mean() + kl).detach(), kl

    def _batches(self, block: Block) -> Iterator[Pair]:
        """Yield each step's x and y, with a first axis of members."""
        if block.rows is not None and self._row_maps is not None:
            for rows in block.rows.split_with_sizes(block.sizes):
                member_rows = self._row_maps.index_select(1, rows)
                yield map_rows(lambda tensor, rows=member_rows: tensor[rows], (block.x, block.y))
            return
        members = self._network.members
        for pair in block.pairs():
            yield map_rows(lambda tensor: tensor.expand(members, *tensor.shape), pair)

    def take(self, block: Block) -> Losses:
        if not self._described[0].knows_form_of(block.x):
            parts = [self._in_turn.take(part) for part in block.split(len(block.sizes))]
            return Losses([loss for part in parts for loss in part.totals], parts[-1].last_kl)
        totals = list[Scalar]()
        schedules = block.learning_rates, block.kl_weights
        for (x, y), lr, kl_weight in zip(self._batches(block), *schedules, strict=True):
            loss, kl = self._step.take_one(x, y, lr, kl_weight)
            # A replay reuses the loss's memory.
            totals.append(loss.clone() if isinstance(loss, Tensor) else loss)
        torch.autograd.graph.increment_version(self._trained)
        self.route, self.reason = self._step.route, self._step.reason
        return Losses(totals, kl)
