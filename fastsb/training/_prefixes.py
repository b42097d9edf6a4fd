"""Runs a model with every prefix of a stack in one call of the kernels, for the depth search."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastsb._graph import UnsupportedError, lower, trace
from fastsb.functional import has_network_kernel
from fastsb.kernels import network as ops
from fastsb.kernels.cpu import NetworkPredictor
from fastsb.nn import AdaptiveStack, Sticks, drawing_from, run_samples, takes_num_samples

_TOLERANCE = 1e-3


def _uses_batch(op: ops.Operation) -> bool:
    """Return whether the operation needs more than its masks and one row at a time."""
    if isinstance(op, ops.Blocks):
        return any(_uses_batch(inner) for block in op.blocks for inner in block)
    if isinstance(op, ops.Stack):
        return op.options.norm and not op.options.fixed_stats
    return isinstance(op, ops.Dropout) or (isinstance(op, ops.BatchNorm) and not op.fixed)


class FusedPrefixes:
    """Scores a stack's prefixes with the fused kernel.

    Make it and call it in eval() without gradients. It raises UnsupportedError unless the kernels
    have the model.

    Args:
        model: A module with adaptive stacks.
        select: A function that takes the tensor (rows, outputs) from the model's outputs.
        x: Some rows, on which the kernels must agree with the modules.
    """

    def __init__(self, model: nn.Module, select: Callable[[object], Tensor], x: Tensor) -> None:
        graph = trace(model, x, **({"num_samples": 1} if takes_num_samples(model) else {}))
        self._network, stacks = lower(graph, select)
        self._sticks = [stack.sticks for stack in stacks if isinstance(stack, AdaptiveStack)]
        self._snapshot, operations = graph.snapshot, self._network.operations
        if (
            not 0 < len(self._sticks) == len(ops.masks_of(operations))
            or any(map(_uses_batch, operations))
            or not has_network_kernel(self._network)
        ):
            raise UnsupportedError("the kernels cannot predict with this model")
        # Each predictor reads its masks in place. There is one for each number of prefixes.
        self._predictors: dict[int, tuple[NetworkPredictor, list[Tensor]]] = {}
        with drawing_from(torch.Generator().manual_seed(0), in_eval=True):
            expected = run_samples(model, x, 1, select)
        error = (self._predictor(self._draw_masks())(x) - expected).abs().max()
        if not error <= _TOLERANCE * expected.abs().max():
            raise UnsupportedError("the kernels and the modules give different outputs")

    def is_current(self) -> bool:
        """Return whether the model is still as it was traced."""
        return self._snapshot.is_current()

    def _draw_masks(self) -> list[Tensor]:
        with drawing_from(torch.Generator().manual_seed(0), in_eval=True):
            return [sticks(1) for sticks in self._sticks]

    def _predictor(self, masks: list[Tensor]) -> Callable[[Tensor], Tensor]:
        if (samples := len(masks[0])) not in self._predictors:
            kept = [part.new_empty(1, *part.shape) for part in masks]
            self._predictors[samples] = NetworkPredictor(self._network, kept), kept
        predictor, kept = self._predictors[samples]
        for target, part in zip(kept, masks, strict=True):
            target.copy_(part)
        return lambda x: predictor(x.flatten(1))[0]

    def of_stack(self, sticks: Sticks, depths: range) -> Callable[[Tensor], Tensor]:
        """Return the map from x to the outputs (prefixes, rows, outputs), with each of these
        numbers of the layers of `sticks` on. Those sticks must be open as far as the deepest."""
        is_on = sticks.log_a.new_ones(depths.stop, len(sticks.log_a)).tril(-1)[depths.start :]
        masks = [
            drawn * is_on[..., None] if owner is sticks else drawn.expand(len(depths), -1, -1)
            for owner, drawn in zip(self._sticks, self._draw_masks(), strict=True)
        ]
        return self._predictor(masks)
