"""Lowers torch's activations and arithmetic. Each rule has the signature of torch's function."""

import math
import numbers
from collections.abc import Callable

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
exp, sqrt, reciprocal = _plain("exp"), _plain("sqrt"), _plain("reciprocal")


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
    if (x := net.along_units(input, dim)).width % 2:
        raise NoKernelError("on an odd number of units")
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
    return _activate(net, input, "threshold", threshold, value)


def clamp(net: Builder, input: object, min: float | None = None, max: float | None = None) -> Value:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    clipped = _activate(net, input, "clip", low, high)
    if low > high:
        raise NoKernelError("with crossed limits")
    return clipped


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
    if operand.requires_grad or operand.dim() > len(shape) or operand.numel() > other.width:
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
    return mul(net, input, 1 / other if isinstance(other, numbers.Real) else reciprocal(net, other))


def power(net: Builder, input: object, exponent: object) -> Value:
    if not isinstance(exponent, numbers.Real) or abs(float(exponent)) not in (0.5, 1, 2, 3, 4):
        raise NoKernelError("with that exponent")
    x, size = net.value(input), abs(float(exponent))
    result = sqrt(net, x) if size == 0.5 else net.copy(x)
    for _ in range(int(size) - 1):
        result = mul(net, result, x)
    return reciprocal(net, result) if exponent < 0 else result


ELEMENTWISE_RULES: dict[str, Callable[..., Value]] = {
    **{name: _plain(name) for name in ("silu", "mish", "log_sigmoid", "softsign", "tanh", "exp")},
    **{name: _plain(name) for name in ("hardswish", "hardsigmoid", "log", "sqrt", "reciprocal")},
    **{rule.__name__: rule for rule in (leaky_relu, rrelu, prelu, elu, celu, selu, gelu, glu)},
    **{rule.__name__: rule for rule in (softplus, hardtanh, threshold, add)},
    **dict.fromkeys(("sigmoid", "special_expit"), sigmoid),
    **dict.fromkeys(("sub", "subtract"), sub),
    **dict.fromkeys(("mul", "multiply"), mul),
    **dict.fromkeys(("div", "divide", "truediv", "true_divide"), div),
    **dict.fromkeys(("neg", "negative"), _plain("affine", -1)),
    **dict.fromkeys(("clamp", "clip"), clamp),
    "relu": relu,
    "relu6": _plain("clamp", 0, 6),
    "pow": power,
    "clamp_min": lambda net, input, min: clamp(net, input, min=min),
    "clamp_max": lambda net, input, max: clamp(net, input, max=max),
    "square": lambda net, input: power(net, input, 2),
    "rsqrt": lambda net, input: power(net, input, -0.5),
    "abs": lambda net, input: _both_sides(net, input, 0, 1),
    "hardshrink": lambda net, input, lambd=0.5: _activate(net, input, "hardshrink", lambd),
    "softshrink": lambda net, input, lambd=0.5: _both_sides(net, input, lambd, -1),
    "tanhshrink": lambda net, input: sub(net, input, tanh(net, input)),
    "clone": lambda net, input: net.copy(net.value(input)),
}
