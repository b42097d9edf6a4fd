"""Lowers torch's layers, and its functions that rearrange units.

Each rule in `LAYER_RULES` has the signature of torch's function.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fastsb._graph._builder import Builder, NoKernelError, Transposed, Value
from fastsb._graph._elementwise import add, clamp, div, exp, mul, power, sqrt, sub
from fastsb._graph._nodes import map_leaves
from fastsb.kernels import network as ops

ROWS = object()  # This marker stands for the number of rows.
# These methods always return a view, and never a copy.
_VIEWS = {"view", "view_as", "unflatten", "squeeze", "unsqueeze"}
RESHAPES = {
    *_VIEWS,
    *("reshape", "reshape_as", "flatten", "contiguous"),
    *("to", "type", "type_as", "as_tensor", "float", "double", "cpu"),
}
# Each of these functions cuts a tensor along an axis, which is the argument at this position.
CUTS = {"chunk": 2, "split": 2, "tensor_split": 2, "unbind": 1, "narrow": 1, "select": 1}
# This number is a prime, so no reshaping that mixes the rows can keep it as a length.
_TRIAL_ROWS = 1009


def _transpose(weight: object) -> object:
    return weight.matrix if isinstance(weight, Transposed) else Transposed(weight)


def linear(net: Builder, input: object, weight: object, bias: Tensor | None = None) -> Value:
    x, is_transposed = net.rows(input), isinstance(weight, Transposed)
    matrix = net.tensor(_transpose(weight) if is_transposed else weight)
    outputs, inputs = matrix.shape[:: -1 if is_transposed else 1]
    if inputs != x.width:
        raise NoKernelError(f"with a tensor of shape {tuple(matrix.shape)}")
    bias = None if bias is None else net.tensor(bias, (outputs,))
    return net.emit(ops.Linear(net.read(x), matrix, bias, is_transposed), x, (outputs,))


def matmul(net: Builder, input: object, other: object) -> Value:
    return linear(net, input, _transpose(other))


def _normalise(
    net: Builder, x: Value, gain: object, shift: object, eps: float, **options: int
) -> Value:
    affine = net.per_unit(gain, x), net.per_unit(shift, x)
    return net.emit(ops.LayerNorm(net.read(x), *affine, eps, **options), x)  # type: ignore[arg-type]


def _over_units(net: Builder, input: object, normalized_shape: Sequence[int]) -> Value:
    if tuple(normalized_shape) != (x := net.rows(input)).row_shape:
        raise NoKernelError("over more than the units")
    return x


def layer_norm(
    net: Builder,
    input: object,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Value:
    return _normalise(net, _over_units(net, input, normalized_shape), weight, bias, eps)


def rms_norm(
    net: Builder,
    input: object,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Value:
    x = _over_units(net, input, normalized_shape)
    eps = torch.finfo(net.like.dtype).eps if eps is None else eps
    return _normalise(net, x, weight, None, eps, centred=False)


def _without_samples(net: Builder, input: object) -> Value:
    if len((x := net.rows(input)).lead) > 1:
        raise NoKernelError("on a tensor with an axis of samples")
    return x


def group_norm(
    net: Builder,
    input: object,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Value:
    return _normalise(net, _without_samples(net, input), weight, bias, eps, groups=num_groups)


def batch_norm(net: Builder, norm: nn.BatchNorm1d, input: object) -> Value:
    x, stats = _without_samples(net, input), None
    if norm.running_mean is not None and (norm.track_running_stats or not norm.training):
        mean, variance = (net.tensor(t, (x.width,)) for t in (norm.running_mean, norm.running_var))
        stats = mean, variance, norm.get_buffer("num_batches_tracked")
    affine = net.per_unit(norm.weight, x), net.per_unit(norm.bias, x)
    fixed = stats is not None and not norm.training
    return net.emit(ops.BatchNorm(net.read(x), *affine, stats, norm.eps, norm.momentum, fixed), x)


def dropout(
    net: Builder, input: object, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    if not (isinstance(input, Value) and input.lead and 0 <= p < 1):
        raise NoKernelError("on parameters, or with p=1")
    if not (training and p):
        return input
    return net.emit(ops.Dropout(net.read(input), p, per_sample=len(input.lead) > 1), input)


def cat(net: Builder, tensors: Sequence[object], dim: int = 0) -> Value:
    parts = [net.along_units(part, dim) for part in tensors]
    if any(part.lead != parts[0].lead for part in parts):
        raise NoKernelError("on tensors of these shapes")
    width = sum(part.width for part in parts)
    return net.emit(ops.Join(tuple(map(net.read, parts))), parts[0], (width,))


def log_softmax(net: Builder, input: object, dim: int, *, _stacklevel: int = 3) -> Value:
    x = net.along_units(input, dim)
    return net.emit(ops.LogSoftmax(net.read(x)), x)


def softmax(net: Builder, input: object, dim: int, *, _stacklevel: int = 3) -> Value:
    return exp(net, log_softmax(net, input, dim))


def softmin(net: Builder, input: object, dim: int, *, _stacklevel: int = 3) -> Value:
    return softmax(net, mul(net, input, -1), dim)


@dataclass(frozen=True)
class Stacked:
    """The result of `torch.stack`, which can only be summed or averaged along its new axis."""

    parts: list[Value]
    axis: int


def stack(net: Builder, tensors: Sequence[object], dim: int = 0) -> Stacked:
    parts = [net.copy(net.rows(part)) for part in tensors]
    return Stacked(parts, dim % (len(parts[0].shape) + 1))


def total(net: Builder, input: object, dim: object = None, keepdim: bool = False) -> Value:
    if isinstance(input, Stacked):
        if keepdim or dim not in (input.axis, input.axis - len(input.parts[0].shape) - 1):
            raise NoKernelError("along any axis but the stacked one")
        return functools.reduce(functools.partial(add, net), input.parts)
    x = net.along_units(input, dim)
    return net.mix(x, torch.ones(1, x.width, device="cpu"), (1,) if keepdim else ())


def mean(net: Builder, input: object, dim: object = None, keepdim: bool = False) -> Value:
    count = len(input.parts) if isinstance(input, Stacked) else net.value(input).width
    return div(net, total(net, input, dim, keepdim), count)


def var(
    net: Builder,
    input: object,
    dim: object = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    squares = power(net, sub(net, input, mean(net, input, dim, keepdim=True)), 2)
    degrees = squares.width - (unbiased if correction is None else correction)
    return div(net, total(net, squares, dim, keepdim), max(degrees, 0))


def _root(net: Builder, squares: Value) -> Value:
    """Take a square root whose gradient at zero is zero.

    torch gives a norm or a deviation of zero no gradient, whereas that of `sqrt` is infinite there.
    """
    return sqrt(net, clamp(net, squares, min=torch.finfo(torch.float32).tiny))


def std(net: Builder, *args: object, **kwargs: object) -> Value:
    return _root(net, LAYER_RULES["var"](net, *args, **kwargs))


def norm(
    net: Builder, input: object, p: object = 2, dim: object = None, keepdim: bool = False
) -> Value:
    if p not in (2, "fro"):
        raise NoKernelError("unless p=2")
    return _root(net, total(net, power(net, input, 2), dim, keepdim))


def normalize(net: Builder, input: object, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Value:
    return div(net, input, clamp(net, norm(net, input, p, dim, keepdim=True), min=eps))


def full_like(net: Builder, input: object, fill_value: float) -> Value:
    x = net.value(input)
    column = torch.full((x.width, 1), fill_value, dtype=net.like.dtype, device="cpu")
    return replace(net.mix(net.one(), column, x.row_shape), lead=x.lead)


LAYER_RULES: dict[str, Callable[..., Value]] = {
    **{rule.__name__: rule for rule in (linear, layer_norm, rms_norm, group_norm, dropout)},
    **{rule.__name__: rule for rule in (log_softmax, softmax, softmin)},
    **{rule.__name__: rule for rule in (mean, var, std, norm, normalize)},
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    **dict.fromkeys(("matmul", "mm"), matmul),
    "hstack": lambda net, tensors: cat(net, tensors, 1),
    "sum": total,
    "full_like": full_like,
    "zeros_like": lambda net, input: full_like(net, input, 0),
    "ones_like": lambda net, input: full_like(net, input, 1),
}


def _with_rows(operand: object) -> Value:
    if not (isinstance(operand, Value) and operand.lead):
        raise NoKernelError("on a parameter")
    return operand


def reshape(
    net: Builder,
    name: str,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Value:
    """Lower a reshaping, which must keep each row's values as they are.

    The call is tried on memory that is never touched, to find the new shape.
    """

    def trial(leaf: object) -> object:
        if isinstance(leaf, Value):
            return net.like.new_empty([_TRIAL_ROWS if n is None else n for n in leaf.shape])
        return _TRIAL_ROWS if leaf is ROWS else leaf

    x, lead = _with_rows(args[0]), len(_with_rows(args[0]).lead)
    operands = map_leaves([*args], trial)
    result = function(*operands, **map_leaves({**kwargs}, trial))
    if not isinstance(result, Tensor) or result.shape[:lead] != (*x.lead[:-1], _TRIAL_ROWS):
        raise NoKernelError("that moves the rows")
    if result.dtype is not net.like.dtype or result.device != net.like.device:
        raise NoKernelError("to another dtype or device")
    sets_strides = name == "contiguous" or "memory_format" in kwargs
    if name not in _VIEWS and (sets_strides or result is not operands[0]):
        x.memory.is_writable = False  # Whether the result is a copy may depend on the strides.
    return replace(x, row_shape=tuple(result.shape[lead:]))


def as_row(net: Builder, vector: Tensor, view: object) -> Value:
    """Lower the reshaping of a vector to (1, units), which is the only one allowed for a
    parameter.
    """
    if vector.dim() == 1 and isinstance(view, Tensor) and view.is_set_to(vector[None]):
        return replace(net.value(vector), row_shape=tuple(view.shape))
    raise NoKernelError("on a parameter")


def _unit_numbers(x: Value) -> Tensor:
    return torch.arange(x.width, device="cpu").view((1,) * len(x.lead) + x.row_shape)


def _picked(net: Builder, x: Value, numbers: Tensor) -> Value:
    """Return the units of x that have these numbers, as a view if they lie side by side."""
    units, row_shape = numbers.flatten().tolist(), tuple(numbers.shape[len(x.lead) :])
    if units and units == [*range(units[0], units[0] + math.prod(row_shape))]:
        return Value(x.memory, x.lead, row_shape, x.start + units[0])
    picked = net.mix(x, numbers.reshape(-1, 1) == _unit_numbers(x).flatten(), row_shape)
    x.memory.is_writable = picked.memory.is_writable = False
    return picked


def cut(
    net: Builder,
    name: str,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    x, position = net.value(args[0]), CUTS[name]
    axis = args[position] if len(args) > position else kwargs.get("dim", 0)
    if not isinstance(axis, int) or axis % len(x.shape) < len(x.lead):
        raise NoKernelError("along the rows")
    pieces = function(_unit_numbers(x), *args[1:], **kwargs)
    return map_leaves(pieces, lambda numbers: _picked(net, x, torch.as_tensor(numbers)))


def index(net: Builder, operand: object, key: object) -> Value:
    x, keys = net.value(operand), [*key] if type(key) is tuple else [key]
    used = sum(key is not None and key is not ... for key in keys)
    skipped = [slice(None)] * (len(x.shape) - used)
    keys = [part for key in keys for part in (skipped if key is ... else [key])]
    keeps_rows = all(type(key) is slice and key == slice(None) for key in keys[: len(x.lead)])
    is_copy = any(isinstance(key, list | Tensor) for key in keys)
    has_mask = any(isinstance(key, Tensor) and key.dtype is torch.bool for key in keys)
    if not keeps_rows or has_mask or (is_copy and len(keys) > len(x.lead) + 1):
        raise NoKernelError("of anything but the units")
    picked = _picked(net, x, _unit_numbers(x)[tuple(keys)])  # type: ignore[index]
    return net.copy(picked) if is_copy else picked
