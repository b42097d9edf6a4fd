"""The stack under bfloat16 autocast on a CPU with AMX, whose matrix units only oneDNN reaches.

It is made of torch's operations, with the savings that need no kernel: each sample stops at its own
depth, and samples whose masks have agreed so far share their state.
"""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb import _checks, _compat
from fastsb._types import Pytree
from fastsb.kernels import cpu, is_channels_last, kernels_for, reference
from fastsb.kernels.arguments import RunningStats, StackInputs, StackOptions

_HAS_AMX = _compat.has_amx()
# With fewer multiplications in a layer, torch's calls cost more than they save.
_MIN_MULTIPLICATIONS = 1 << 24


def is_faster_in_bfloat16(inputs: StackInputs) -> bool:
    h, masks, weight = inputs[:3]
    if not (_HAS_AMX and h.is_cpu and _checks.autocasting(h)) or torch.compiler.is_compiling():
        return False
    values = h.shape[1 - weight.dim() :].numel()
    return (
        torch.get_autocast_dtype("cpu") is torch.bfloat16
        and masks.dim() == 3
        and masks.numel() > 0
        and values * weight.shape[2:].numel() >= _MIN_MULTIPLICATIONS
        and values > weight.shape[1]  # Batch norm needs at least two values for each unit.
        and kernels_for(weight, h, masks) is cpu
    )


class _Walk:
    def __init__(
        self, inputs: StackInputs, stats: RunningStats | None, options: StackOptions
    ) -> None:
        _, masks, weight, *units = inputs
        self._stats, self._options, self._images = stats, options, weight.dim() == 5
        self.live = ~(masks.abs() <= options.cutoff)
        self._used = self.live.any(2).tolist()
        self.depth = max((k + 1 for k in range(len(weight)) if self.live[:, k].any()), default=1)
        self._masks = torch.where(self.live, masks, 0).float()
        self._mergeable = ((~self.live | (masks == 1)).all(2) & options.saturated).tolist()
        self._layers: list[Pytree] = [
            [None] * self.depth if t is None else t[: self.depth].unbind() for t in (weight, *units)
        ]
        self.moments = masks.new_zeros(2, *masks.shape, dtype=torch.float32)

    def _activate(self, h: Tensor, k: int, samples: list[int], z: Pytree) -> Tensor:
        """Return the layer's output times z, which is folded into the gain and the shift."""
        (weight, bias, gain, shift), options = (packed[k] for packed in self._layers), self._options
        if options.layer_norm:
            h = F.layer_norm(h.movedim(1, -1), h.shape[1:2]).movedim(-1, 1)
        y = F.conv2d(h, weight, bias, padding="same") if self._images else F.linear(h, weight, bias)
        if options.activation:
            y = reference.activate(y, options)
        else:
            y = F.leaky_relu(y, options.slope, inplace=options.slope > 0)
        gain, shift = z if gain is None else gain * z, 0 * z if shift is None else shift * z
        if not options.norm:
            return torch.addcmul(self._by_unit(shift), y, self._by_unit(gain))
        if self._stats is not None and options.fixed_stats:
            return F.batch_norm(y, self._stats[0][k], self._stats[1][k], gain, shift)
        mean, var = z.new_zeros(len(z)), z.new_zeros(len(z))
        y = F.batch_norm(y, mean, var, gain, shift, training=True, momentum=1.0)
        self.moments[0, samples, k], self.moments[1, samples, k] = mean, var
        return y

    def _by_unit(self, values: Tensor) -> Tensor:
        return (values[:, None, None] if self._images else values).bfloat16()

    def advance(self, h: Tensor, k: int, samples: list[int]) -> list[tuple[Tensor, list[int]]]:
        """Return the states after layer k, each with its samples."""
        if k and not any(self._used[s][k] for s in samples):
            return [(h, samples)]
        groups = defaultdict(list)
        for s in samples:
            groups[self.live[s, k].numpy().tobytes() if self._mergeable[s][k] else s].append(s)
        if len(groups) == 1:
            return [(h + self._activate(h, k, samples, self._masks[samples[0], k]), samples)]
        y = self._activate(h, k, samples, torch.ones_like(self._masks[0, k]))
        masks = (self._by_unit(self._masks[group[0], k]) for group in groups.values())
        return [
            (torch.addcmul(h, y, z), group) for z, group in zip(masks, groups.values(), strict=True)
        ]


def stack_in_bfloat16(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions
) -> Tensor:
    """Run the stack as `run_stack` does, with bfloat16 states, as a PyTorch model has under
    autocast.
    """
    walk, given, images = _Walk(inputs, stats, options), inputs[0], inputs[2].dim() == 5
    layout = torch.channels_last if images else torch.contiguous_format
    samples = [*range(len(inputs[1]))]
    roots = [(given, samples)]
    if given.dim() == inputs[2].dim():
        roots = [(h, [s]) for s, h in enumerate(given.unbind())]
    states = [(h.to(torch.bfloat16, memory_format=layout), group) for h, group in roots]
    for k in range(walk.depth):
        states = [after for h, group in states for after in walk.advance(h, k, group)]
        if stats is not None and not options.fixed_stats:
            mean, var = walk.moments[:, :, k]
            reference.track(stats, k, mean, var, walk.live[:, k])
    if options.pooled:
        states = [(h.mean((2, 3), dtype=torch.float32), group) for h, group in states]
    last = images and not options.pooled and is_channels_last(given)
    by_sample = {s: h.movedim(1, -1) if last else h for h, group in states for s in group}
    out = torch.stack([by_sample[s] for s in samples]).contiguous().float()
    return out.movedim(-1, 2) if last else out
