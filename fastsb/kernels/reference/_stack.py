"""The masked residual stack: h <- BatchNorm(activation(W h + b)) z + h, for S samples.

W is a matrix or a bank of filters, k x k or 1 x k, and may read h through a layer norm. Inside, the
units come last: (S, B, M) or (S, B, H, W, M).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb._compat import in_export, in_func_transform, known_to_hold
from fastsb.kernels._layout import is_channels_last
from fastsb.kernels.arguments import ACTIVATIONS, RunningStats, StackInputs, StackOptions

_EPSILON, _MOMENTUM = 1e-5, 0.1


def track(stats: RunningStats, layer: int, mean: Tensor, var: Tensor, live: Tensor) -> None:
    """Add one observation for each live unit: the average over the samples in which it was live.

    Observations are averaged evenly until the momentum outweighs 1 / count.
    """
    samples = live.sum(0)
    count = stats[2][layer].add_(samples > 0)
    rate = (1 / count.clamp(min=1).to(mean.dtype)).clamp(min=_MOMENTUM) * (samples > 0)
    for running, observed in zip(stats[:2], (mean, var), strict=True):
        pooled = torch.where(live, observed.detach().reshape(live.shape), 0).sum(0) / samples.clamp(
            min=1
        )
        running[layer] = (1 - rate) * running[layer] + rate * pooled


def _product(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2 or not h.numel():  # conv2d refuses images without pixels or channels.
        return F.linear(h, weight if weight.dim() == 2 else weight[..., 0, 0], bias)
    padding = weight.shape[-2] // 2, weight.shape[-1] // 2
    y = F.conv2d(h.flatten(0, 1).movedim(-1, 1), weight, bias, padding=padding)
    return y.movedim(1, -1).reshape(h.shape)


def activate(y: Tensor, options: StackOptions) -> Tensor:
    name = ACTIVATIONS[options.activation]
    return F.leaky_relu(y, options.slope) if name == "leaky_relu" else getattr(F, name)(y)


def stack(inputs: StackInputs, stats: RunningStats | None, options: StackOptions) -> Tensor:
    given, masks, weight, bias, gain, shift = inputs
    images = weight.dim() == 5
    h = given.movedim(-3, -1) if images else given
    h = h.expand(len(masks), *h.shape[-4 if images else -2 :]).contiguous()
    rows, axes = math.prod(h.shape[1:-1]), (1, 2, 3) if images else (1,)
    masks = masks if masks.dim() == 4 else masks[:, :, None]
    dead = masks.abs() <= options.cutoff
    # torch.func forbids writing to captured tensors.
    tracked = None if in_func_transform() else stats
    # The first layer runs even if it is dead, so that every input receives a gradient.
    depth = len(weight)
    while depth > 1 and known_to_hold(dead[:, depth - 1]):
        depth -= 1
    weights = weight[:depth].unbind()
    for k in range(depth):
        y = F.layer_norm(h, h.shape[-1:], eps=_EPSILON) if options.layer_norm else h
        y = activate(_product(y, weights[k], None if bias is None else bias[k]), options)
        z, off = (t[:, k, :, None, None] if images else t[:, k] for t in (masks, dead))
        if stats is not None and options.fixed_stats and in_export():
            # These few values become constants, so the rows take three passes in place of seven.
            scale = torch.rsqrt(stats[1][k] + _EPSILON) * (1 if gain is None else gain[k])
            offset = (0 if shift is None else shift[k]) - stats[0][k] * scale
            h = h + (y * torch.where(off, 0, scale * z) + torch.where(off, 0, offset * z))
            continue
        if stats is not None and options.fixed_stats:
            y = (y - stats[0][k]) * torch.rsqrt(stats[1][k] + _EPSILON)
        elif options.norm and y.numel():
            var, mean = torch.var_mean(y, dim=axes, correction=0, keepdim=True)
            if tracked is not None and rows > 1:
                track(tracked, k, mean, var * (rows / (rows - 1)), ~dead[:, k].all(1))
            y = (y - mean) * torch.rsqrt(var + _EPSILON)
        y = y if gain is None else y * gain[k]
        y = y if shift is None else y + shift[k]
        h = h + torch.where(off, 0, y * z)
    h = h if depth else h.clone()
    if not images or options.pooled:
        return h.mean((2, 3)) if images else h
    return h.movedim(-1, -3) if is_channels_last(given) else h.movedim(-1, -3).contiguous()


def member_stacks(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, own_rows: Tensor | None
) -> Tensor:
    """Run the dense `stack` of each of G members, whose arguments all have a first axis for them.

    h is (G, S, B, M). `own_rows` (G, B) is zero for a row that is no part of a member's batch.
    Such a row passes through unchanged, and the batch statistics leave it out.
    """
    h, masks, weight, *units = inputs
    masks = masks if masks.dim() == 5 else masks[:, :, :, None]
    dead = masks.abs() <= options.cutoff
    is_own = (h.new_ones(len(h), h.shape[2]) if own_rows is None else own_rows)[
        :, None, :, None
    ] != 0
    rows = is_own.sum(2, keepdim=True).clamp(min=1)
    for k, own_weight in enumerate(weight.unbind(1)):
        bias, gain, shift = (None if t is None else t[:, k, None, None] for t in units)
        y = F.layer_norm(h, h.shape[-1:], eps=_EPSILON) if options.layer_norm else h
        y = (y.flatten(1, 2) @ own_weight.mT).view_as(h)
        y = activate(y if bias is None else y + bias, options)
        if stats is not None and options.fixed_stats:
            mean, var = (t[:, k, None, None] for t in stats[:2])
            y = (y - mean) * torch.rsqrt(var + _EPSILON)
        elif options.norm:
            mean = (y * is_own).sum(2, keepdim=True) / rows
            var = ((y - mean).square() * is_own).sum(2, keepdim=True) / rows
            if stats is not None and h.shape[2] > 1:
                observed = mean, var * rows / (rows - 1).clamp(min=1), ~dead[:, :, k].all(2, True)
                by_layer = (
                    stats[0].transpose(0, 1),
                    stats[1].transpose(0, 1),
                    stats[2].transpose(0, 1),
                )
                track(by_layer, k, *(t[:, :, 0].transpose(0, 1) for t in observed))
            y = (y - mean) * torch.rsqrt(var + _EPSILON)
        y = y if gain is None else y * gain
        y = y if shift is None else y + shift
        h = h + torch.where(dead[:, :, k] | ~is_own, 0, y * masks[:, :, k])
    return h
