"""The loss of an ensemble whose members all take each operation at once, as a GPU needs.

It equals that of `_network.py`, which runs one member after another. Nothing here reads a value on
the host. A value is (G, S, B, units), or (G, 1, B, units) while the samples share it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from fastsb import _compat
from fastsb.kernels import network as ops
from fastsb.kernels.arguments import Layers, RunningStats
from fastsb.kernels.network import Batch, Network, Objective, Operation
from fastsb.kernels.reference._embedding import embed
from fastsb.kernels.reference._masks import Operations
from fastsb.kernels.reference._network import Member, draw_all_masks, row_losses, total_kl


def can_run_as_one(net: Network, samples: int) -> bool:
    """Return whether the members can run as one batched network.

    They cannot if they have blocks, which choose their work on the host, or dropout, whose factors
    are drawn there.
    """
    if any(isinstance(op, ops.Blocks | ops.Dropout) for op in net.operations):
        return False
    # Each sample would update a batch norm's statistics, where they differ or stand for calls.
    varies = ops.varying_values(net.operations)
    return samples == 1 or not (
        net.separate_calls
        or any(isinstance(op, ops.BatchNorm) and varies[op.source] for op in net.operations)
    )


def _joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    """Join the members' entries. A single entry already holds the values of all the members."""
    present = [part for part in parts if part is not None]
    return torch.stack(present) if len(present) > 1 else parts[0]


class _AllMembers(Member):
    def __init__(
        self, net: Network, parts: Operations, masks: Iterator[Tensor], weights: Tensor | None
    ) -> None:
        super().__init__(net, 0, parts, masks, iter(()))
        self._own_rows = None if weights is None else weights.T.contiguous()

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.view(self._members, 1, 1, -1)

    def _apply(self, op: Operation, sources: list[Tensor]) -> Tensor:
        x, members = sources[0], self._members
        if isinstance(op, ops.BatchNorm):
            return self._scale(self._batch_norm(op, x), op.gain, op.shift)
        if not isinstance(op, ops.Linear):
            return super()._apply(op, sources)
        inputs, rows = x.shape[3], x.flatten(1, 2)
        if op.transposed:
            weight = op.weight.view(members, inputs, -1)
        else:
            weight = op.weight.view(members, -1, inputs).mT
        if op.bias is None:
            return (rows @ weight).unflatten(1, x.shape[1:3])
        return torch.baddbmm(op.bias.view(members, 1, -1), rows, weight).unflatten(1, x.shape[1:3])

    def _batch_norm(self, op: ops.BatchNorm, x: Tensor) -> Tensor:
        if op.stats is not None and op.fixed:
            return (x - self._own(op.stats[0])) * torch.rsqrt(self._own(op.stats[1]) + op.eps)
        own_rows = x.new_ones(1, x.shape[2]) if self._own_rows is None else self._own_rows
        is_own = own_rows[:, None, :, None] != 0
        rows = is_own.sum(2, keepdim=True)
        mean = (x * is_own).sum(2, keepdim=True) / rows
        var = ((x - mean).square() * is_own).sum(2, keepdim=True) / rows
        if op.stats is not None:
            means, variances, count = map(self._own, op.stats)
            count += 1
            momentum = 1 / count.to(x.dtype) if op.momentum is None else op.momentum
            means += momentum * (mean.detach() - means)
            variances += momentum * (var.detach() * rows / (rows - 1).clamp(min=1) - variances)
        return (x - mean) * torch.rsqrt(var + op.eps)

    def _stack(self, op: ops.Stack, h: Tensor) -> Tensor:
        weight, *units = cast(Layers, [*map(_joined, zip(*op.layers, strict=True))])
        separate = [stats for stats in op.stats if stats is not None]
        stats = (
            cast(RunningStats, (*map(_joined, zip(*separate, strict=True)),)) if separate else None
        )
        options = op.options._replace(half=0, saturated=True, pooled=False)
        if op.masks is None:
            masks = h.new_ones(*h.shape[:2], weight.shape[1] + op.mask_input, h.shape[3])
        else:
            masks = next(self._masks)
        if op.mask_input:
            first = masks[:, :, :1] if masks.dim() == 4 else masks[:, :, 0]
            h, masks = h * torch.where(first <= options.cutoff, 0, first), masks[:, :, 1:]
        if stats is not None and options.fixed_stats:
            observed = (stats[2] > 0)[:, None]
            masks = masks * (observed if masks.dim() == 4 else observed[:, :, :, None])
        inputs = h.expand(-1, masks.shape[1], -1, -1), masks, weight, *units
        out = self._parts.member_stacks(inputs, stats, options, self._own_rows)
        if len(separate) > 1 and stats is not None:
            for targets, values in zip(zip(*separate, strict=True), stats, strict=True):
                _compat.foreach_copy([*targets], [*values.unbind()])
        return out


def member_losses(
    net: Network, objective: Objective, batch: Batch, parts: Operations
) -> tuple[Tensor, Tensor]:
    """Return each member's negative log-likelihood (G,), and the weighted KL.

    If the batch's x is (G, B, inputs), each member has rows of its own, and y and the objective's
    `log_scale` have that first axis too.
    """
    if objective.log_scale is not None and objective.least_log_scale > -math.inf:
        objective.log_scale.data.clamp_(min=objective.least_log_scale)
    members, samples, x, y, log_scale = (
        net.members,
        objective.samples,
        *batch[:2],
        objective.log_scale,
    )
    rows, first = x.shape[-2], net.operations[0]
    if x.dim() == 3 and log_scale is not None:
        log_scale = log_scale.view(members, 1, -1).expand(-1, rows, -1).flatten(0, 1)
    y = y.flatten(0, 1) if x.dim() == 3 else y.expand(members, *y.shape).flatten(0, 1)
    h = x.expand(members, -1, -1)
    if isinstance(first, ops.Embed):
        h = embed(first, x, members, batch.seeds[0] ^ 1 if len(batch.seeds) else None)
    masks = draw_all_masks(net, h[0], samples, iter(batch.seeds), parts)
    draws = _AllMembers(net, parts, iter(masks), batch.weights).run(net.operations, h[:, None])
    by_sample = draws.transpose(0, 1).flatten(1, 2)
    losses = row_losses(objective._replace(log_scale=log_scale), by_sample, y).mean(0)
    losses = losses.view(members, rows)
    if batch.weights is not None:
        losses = torch.where(batch.weights.T != 0, losses * batch.weights.T, 0)
    return losses.mean(1), total_kl(net, batch, parts)
