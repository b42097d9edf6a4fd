"""The masked residual stack: h <- BatchNorm(LeakyReLU(W h + b)) z + h, for S samples."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels._types import RunningStats, StackInputs, StackOptions

_EPSILON, _MOMENTUM = 1e-5, 0.1


@torch.no_grad()
def _track(stats: RunningStats, layer: int, mean: Tensor, var: Tensor, live: Tensor) -> None:
    """Adds one observation for each live unit: the average over the samples in which it was live.

    Observations are averaged evenly until the momentum outweighs 1 / count.
    """
    samples = live.sum(0)
    count = stats[2][layer].add_(samples > 0)
    rate = (1 / count.clamp(min=1).to(mean.dtype)).clamp(min=_MOMENTUM) * (samples > 0)
    for running, observed in zip(stats[:2], (mean, var), strict=True):
        pooled = torch.where(live, observed, 0).sum(0) / samples.clamp(min=1)
        running[layer] = (1 - rate) * running[layer] + rate * pooled


def stack(inputs: StackInputs, stats: RunningStats | None, options: StackOptions) -> Tensor:
    h, masks, weight, bias, gain, shift = inputs
    rows = h.shape[-2]
    h = h.expand(len(masks), -1, -1).contiguous()
    masks = masks if masks.dim() == 4 else masks[:, :, None]
    dead = masks.abs() <= options.cutoff
    # The first layer runs even if it is dead, so that every input receives a gradient.
    depth = len(weight)
    while depth > 1 and bool(dead[:, depth - 1].all()):
        depth -= 1
    weights = weight[:depth].unbind()
    for k in range(depth):
        y = F.leaky_relu(F.linear(h, weights[k], None if bias is None else bias[k]), options.slope)
        if stats is not None and options.fixed_stats:
            y = (y - stats[0][k]) * torch.rsqrt(stats[1][k] + _EPSILON)
        elif options.norm and y.numel():
            var, mean = torch.var_mean(y, dim=1, correction=0, keepdim=True)
            if stats is not None and rows > 1:
                _track(stats, k, mean[:, 0], var[:, 0] * (rows / (rows - 1)), ~dead[:, k].all(1))
            y = (y - mean) * torch.rsqrt(var + _EPSILON)
        y = y if gain is None else y * gain[k]
        y = y if shift is None else y + shift[k]
        h = h + torch.where(dead[:, k], 0, y * masks[:, k])
    return h if depth else h.clone()
