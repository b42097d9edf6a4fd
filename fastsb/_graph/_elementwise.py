"""Lowers torch's activations and arithmetic. Each rule has the signature of torch's function."""

import functools
import math
import numbers
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastsb._graph._builder import Builder, NoKernelError, Value
from fastsb.kernels import network as ops

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activate(net: Builder, input: object, function: str, a: object = 0, b: object = 0) -> Value:
    if not (isinstance(a, numbers.Real) and isinstance(b, numbers.Real)):
        raise NoKernelError("with a tensor for a constant")
    x = net.value(input)
    return net.emit(ops.Activate(net.read(x), function, float(a), float(b)), x)


def _plain(function: str, a: float = 0.0, b: float = 0.0) -> Callable[..., Value]:
    return lambda net, input, inplace=False: _activate(net, input, function, a, b)


relu, tanh, sigmoid = _plain("leaky_relu"), _plain("tanh"), _plain("sigmoid")


def leaky_relu(
    net: Builder, input: object, negative_slope: float = 0.01, inplace: bool = False
) -> Value:
    return _activate(net, input, "leaky_relu", negative_slope)


def rrelu(
    net: Builder,
    input: object,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Value:
    if training:
        raise NoKernelError("in training")
    return leaky_relu(net, input, (lower + upper) / 2)


def prelu(net: Builder, input: object, weight: Tensor) -> Value:
    x = net.rows(input)
    # torch takes the second axis for the units, and that is the rows' if there are samples.
    shapes = [(1,), (x.width,)] if len(x.lead) == 1 else [(1,)]
    return net.emit(ops.PReLU(net.read(x), net.tensor(weight, *shapes)), x)


def elu(net: Builder, input: object, alpha: float = 1.0, inplace: bool = False) -> Value:
    return _activate(net, input, "elu", alpha, 1)


def celu(net: Builder, input: object, alpha: float = 1.0, inplace: bool = False) -> Value:
    return _activate(net, input, "elu", alpha, 1 / alpha)


def selu(net: Builder, input: object, inplace: bool = False) -> Value:
    return mul(net, elu(net, input, _SELU_ALPHA), _SELU_SCALE)


def gelu(net: Builder, input: object, approximate: str = "none") -> Value:
    return _activate(net, input, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


def glu(net: Builder, input: object, dim: int = -1) -> Value:
    x = net.rows(input)
    if dim not in (-1, len(x.lead)) or x.width % 2:
        raise NoKernelError("along that axis")
    half = x.width // 2
    left, right = (Value(x.memory, x.lead, (half,), x.start + start) for start in (0, half))
    return mul(net, left, sigmoid(net, right))


def softplus(net: Builder, input: object, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return _activate(net, input, "softplus", beta, threshold)


def hardtanh(
    net: Builder, input: object, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Value:
    return _activate(net, input, "clamp", min_val, max_val)


def threshold(
    net: Builder, input: object, threshold: float, value: float, inplace: bool = False
) -> Value:
    if threshold != value:
        raise NoKernelError("with a jump")
    return hardtanh(net, input, threshold, math.inf)


def clamp(net: Builder, input: object, min: float | None = None, max: float | None = None) -> Value:
    """Unlike hardtanh, it passes the gradient at a limit, where a layer of zeros may start."""
    x = net.value(input)
    limits = [-math.inf if min is None else min, math.inf if max is None else max]
    if limits[0] > limits[1]:
        raise NoKernelError("with crossed limits")
    for side, outwards in enumerate((-1, 1)):
        if limits[side] == 0:  # The next number would be subnormal, which is slow.
            x = add(net, x, relu(net, mul(net, x, outwards)), alpha=-outwards)
            limits[side] = outwards * math.inf
        elif math.isfinite(limits[side]):
            limits[side] += outwards * abs(float(np.spacing(np.float32(limits[side]))))
    return hardtanh(net, x, limits[0], limits[1])


def _both_sides(net: Builder, input: object, gap: float, sign: int) -> Value:
    """Return relu(x - gap) + sign * relu(-x - gap)."""
    x = net.value(input)
    above, below = (relu(net, _activate(net, x, "affine", slope, -gap)) for slope in (1, -1))
    return add(net, above, below, alpha=sign)


def _constant(net: Builder, operand: object, other: object) -> float | Tensor | None:
    """Return a number, or a vector with a value for each of the other's units, or else None."""
    if isinstance(operand, numbers.Real):
        return float(operand)
    if not (isinstance(operand, Tensor) and isinstance(other, Value) and other.lead):
        return None
    if not operand.is_floating_point() or not operand.dim() + operand.requires_grad:
        operand = operand.to(net.like.dtype)
    shape = other.row_shape
    if operand.shape in (shape, (1, *shape)):
        return net.tensor(operand)
    if operand.requires_grad or operand.dim() > len(shape):
        return None
    return net.tensor(operand.expand(shape))


def add(net: Builder, input: object, other: object, *, alpha: float = 1) -> Value:
    if alpha == 1 and _constant(net, input, other) is not None:
        input, other = other, input
    shift = _constant(net, other, input)
    if isinstance(shift, float):
        x = net.value(input)
        return _activate(net, x, "affine", 1, alpha * shift) if shift else net.copy(x)
    if shift is not None and (alpha == 1 or not shift.requires_grad):
        x = net.value(input)
        return net.emit(ops.Scale(net.read(x), None, shift if alpha == 1 else alpha * shift), x)
    if _constant(net, input, other) is not None:
        return add(net, mul(net, other, alpha), input)
    left, right, result = net.broadcast(net.value(input), net.value(other))
    return net.emit(ops.Add(left, right, float(alpha)), result)


def sub(net: Builder, input: object, other: object, *, alpha: float = 1) -> Value:
    return add(net, input, other, alpha=-alpha)


def mul(net: Builder, input: object, other: object) -> Value:
    if _constant(net, input, other) is not None:
        input, other = other, input
    gain, x = _constant(net, other, input), net.value(input)
    if isinstance(gain, float):
        return _activate(net, x, "affine", gain)
    if gain is not None:
        return net.emit(ops.Scale(net.read(x), gain, None), x)
    left, right, result = net.broadcast(x, net.value(other))
    return net.emit(ops.Multiply(left, right), result)


def div(net: Builder, input: object, other: object) -> Value:
    if isinstance(other, Tensor) and not other.requires_grad:
        return mul(net, input, torch.reciprocal(other))
    if not isinstance(other, numbers.Real) or other == 0:
        raise NoKernelError("by a tensor that is computed or learned")
    return mul(net, input, 1 / other)


def power(net: Builder, input: object, exponent: object) -> Value:
    if not isinstance(exponent, numbers.Real) or exponent not in (2, 3, 4):
        raise NoKernelError("with that exponent")
    x = net.value(input)
    return functools.reduce(lambda product, _: mul(net, product, x), range(int(exponent) - 1), x)


ELEMENTWISE_RULES: dict[str, Callable[..., Value]] = {
    **{name: _plain(name) for name in ("silu", "mish", "log_sigmoid", "softsign", "exp")},
    **{name: _plain(name) for name in ("hardswish", "hardsigmoid", "tanh", "sigmoid")},
    **{rule.__name__: rule for rule in (leaky_relu, rrelu, prelu, elu, celu, selu, gelu, glu)},
    **{rule.__name__: rule for rule in (softplus, hardtanh, threshold, clamp, add, sub, mul, div)},
    "relu": relu,
    "relu6": _plain("clamp", 0, 6),
    "neg": _plain("affine", -1),
    "truediv": div,
    "pow": power,
    "clip": clamp,
    "clamp_min": lambda net, input, min: clamp(net, input, min=min),
    "clamp_max": lambda net, input, max: clamp(net, input, max=max),
    "square": lambda net, input: power(net, input, 2),
    "abs": lambda net, input: _both_sides(net, input, 0, 1),
    "softshrink": lambda net, input, lambd=0.5: _both_sides(net, input, lambd, -1),
    "tanhshrink": lambda net, input: sub(net, input, tanh(net, input)),
    "clone": lambda net, input: net.copy(net.value(input)),
}
