"""The faster of torch's two matrix libraries, for the plain PyTorch yardsticks.

`torch.mm` calls MKL, which on AMD's CPUs runs large products at less than half the rate of oneDNN.
oneDNN has a higher cost for each call, so the choice is measured once for each shape.
"""

import functools
import timeit

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb import _compat
from fastsb._types import AutogradContext

_FEWEST_MULTIPLICATIONS = 1 << 19  # A smaller product takes less time than oneDNN's set-up.
# A custom autograd Function is worth its overhead only if it saves more than this.
_SECONDS_OF_A_PYTHON_FUNCTION = 1e-5


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _compat.onednn_linear is None:
        return F.linear(x, weight, bias)
    return _compat.onednn_linear.default(x, weight, bias, "none", [], "")


# torch.compile accepts oneDNN's operator only with constant weights, so it gets an opaque one.
_OPERATOR = "fastsb_yardstick::onednn_product"
torch.library.define(_OPERATOR, "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl(_OPERATOR, "cpu", _onednn_product)
torch.library.register_fake(_OPERATOR, lambda x, weight, bias: x.new_empty(len(x), len(weight)))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool) -> Tensor:
    if not onednn:
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return torch.ops.fastsb_yardstick.onednn_product(x, weight, bias)
    return _onednn_product(x, weight, bias)


def _seconds_saved(x: Tensor, weight: Tensor) -> float:
    calls = [functools.partial(_product, x, weight, None, onednn) for onednn in (False, True)]
    turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(7)]
    usual, onednn = map(min, zip(*turns, strict=True))
    return usual - onednn


@functools.cache
def _measure(rows: int, inputs: int, outputs: int, threads: int) -> tuple[bool, ...]:
    """Time the products of this shape in both libraries.

    `threads` serves only as a key of the cache.
    """
    x, weight = torch.ones(rows, inputs), torch.ones(outputs, inputs)
    grad = torch.ones(rows, outputs)
    saved = [_seconds_saved(*pair) for pair in ((x, weight), (grad, weight.T), (grad.T, x.T))]
    return tuple(seconds > 0 and max(saved) > _SECONDS_OF_A_PYTHON_FUNCTION for seconds in saved)


@torch.compiler.assume_constant_result
def _onednn_is_faster(rows: int, inputs: int, outputs: int) -> tuple[bool, ...]:
    """Return whether oneDNN is the faster for the output, for the input's gradient and for the
    weight's gradient.
    """
    return _measure(rows, inputs, outputs, torch.get_num_threads())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        onednn: tuple[bool, ...],
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.onednn = onednn
        return _product(x, weight, bias, onednn[0])

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, weight.T, None, ctx.onednn[1]) if needs[0] else None,
            _product(grad.T, x.T, None, ctx.onednn[2]) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, with each of its three products in the faster library."""
    is_large = x.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
    if is_large and x.is_cpu and x.dtype is torch.float32:
        outputs, inputs = weight.shape
        onednn = _onednn_is_faster(x.numel() // inputs, inputs, outputs)
        if any(onednn):
            if x.dim() == 2:
                return _Linear.apply(x, weight, bias, onednn)
            return _Linear.apply(x.flatten(0, -2), weight, bias, onednn).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)
