"""The dense stack's contenders: forward and backward, with gradients for the input, the masks and
every parameter."""

import functools
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastsb.functional as SF
from bench import workloads
from bench.workloads import relative_error
from fastsb.experiments import _eager

Draw = tuple[Tensor, list[int]]  # masks, and each sample's depth
Result = tuple[Tensor, tuple[Tensor, ...]]


_ACTIVATIONS = {"leaky_relu": F.leaky_relu_, "relu": F.relu_, "gelu": F.gelu, "silu": F.silu}


def draw(masks: Tensor) -> Draw:
    return masks.requires_grad_(), workloads.depths(masks)


class Stacks:
    """One input and one set of parameters, for masks of the given shape. `options` are the
    stack's `activation`, `layer_norm` and `norm`."""

    def __init__(self, rows: int, shape: torch.Size, **options: Any) -> None:
        activation = _ACTIVATIONS[options.get("activation", "leaky_relu")]
        self.options, self.kind = options, _eager.Kind(**options | {"activation": activation})
        samples, layers, width = shape
        self.h = torch.randn(rows, width, requires_grad=True)
        self.packed = [p.requires_grad_() for p in workloads.parameters(layers, width)]
        self.layers = _eager.unpack(*self.packed)
        self.grad = torch.randn(samples, rows, width)

    def ours(self, value: Draw, h: Tensor | None = None) -> Result:
        inputs = self.h if h is None else h, value[0], *self.packed
        out = SF.masked_residual_stack(*inputs, **self.options)
        return out, torch.autograd.grad(out, inputs, self.grad)

    def theirs(self, stack: _eager.Stack | None) -> Callable[[Draw], Result]:
        """Each contender gets the output's gradient in its own layout."""
        grad = self.grad.transpose(0, 1).contiguous() if stack else self.grad

        def run(value: Draw) -> Result:
            z, depths = value
            used = self.layers[: max(depths)]
            out = (
                stack(self.h, z, used) if stack else _eager.loop(self.h, z, used, depths, self.kind)
            )
            leaves = [self.h, z, *(p for layer in used for p in layer)]
            return out.transpose(0, 1) if stack else out, torch.autograd.grad(out, leaves, grad)

        return run

    def contenders(self, draws: Iterable[Draw]) -> dict[str, Callable[[Draw], Result]]:
        """One draw of each depth is verified, which also compiles everything before the timing."""
        batched = functools.partial(_eager.batched, kind=self.kind)
        rivals = {
            "loop": self.theirs(None),
            "batched": self.theirs(batched),
            "compiled": self.theirs(torch.compile(batched, fullgraph=True, dynamic=False)),
        }
        for depth, value in {max(value[1]): value for value in draws}.items():
            out, (dh, dz, *dparams) = self.ours(value)
            for rival in rivals.values():
                expected, (eh, ez, *eparams) = rival(value)
                assert relative_error(out, expected) < 1e-5
                pairs = [(dh, eh), (dz, ez * (value[0] != 0))]
                pairs += [(dparams[i][:depth], torch.stack(eparams[i::4])) for i in range(4)]
                # A pre-activation within rounding of LeakyReLU's kink moves a gradient this much.
                assert max(relative_error(*pair) for pair in pairs) < 1e-2
        return rivals | {"fastsb": self.ours}

    def work(self, draws: list[Draw]) -> dict[str, float]:
        """The mean live FLOPs, and the bytes that any kernel with our tape has to move."""
        rows = len(self.h)
        flops = statistics.mean(3 * workloads.live_flops(z, rows) for z, _ in draws)
        width = self.h.shape[1]
        activations = flops / (6 * rows * width)
        units = statistics.mean(int(z.ne(0).any(0).sum()) for z, _ in draws)
        # The ends and their gradients; the tape, out and back; W twice, and its gradient.
        floats = 2 * (self.h.numel() + self.grad.numel() + activations * rows) + 3 * units * width
        return {"flops": flops, "bytes": 4 * floats}
