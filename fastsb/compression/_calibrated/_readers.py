"""The layers that read removable units, each as a regression of its outputs on its inputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure import Operation, Recording, Value
from fastsb.compression._groups import Group
from fastsb.compression._hooks import channel_dim

_KEEPING_VALUES = {"view", "unsafe_view", "clone", "detach", "alias", "to_copy"}


class Reader(NamedTuple):
    """A layer that reads the units of a group.

    Attributes:
        input_axis: The axis of its weight that runs over the inputs.
        runs_once: Whether the layer runs once in a call. Only such a layer is refitted.
        norm: The path of a batch norm that follows it directly.
        scales: The module's path and the name of each vector that then multiplies its channels.
        skip: If the result is added to another value, the paths of the modules that take that value
            as their first argument, and so show it.
    """

    path: str
    input_axis: int
    runs_once: bool
    norm: str | None
    scales: tuple[tuple[str, str], ...]
    skip: tuple[tuple[str, str], ...]


def _describe(model: nn.Module, recording: Recording, path: str, input_axis: int) -> Reader:
    """Follow the layer's output to the residual sum that it is a part of, if there is one."""
    calls, users = recording.calls[path], dict[Value, list[Operation]]()
    for operation in recording.operations[calls[0].operations.stop :]:
        for operand in operation.operands:
            users.setdefault(operand, []).append(operation)
    value, norm, scales = cast(Value, calls[0].output), None, list[tuple[str, str]]()
    shape, skip = value.shape, list[tuple[str, str]]()
    while (
        len(consumers := [op for op in users.get(value, []) if op.results[0].shape == shape]) == 1
    ):
        op, layer = consumers[0], model.get_submodule(consumers[0].path)
        other = next((operand for operand in op.operands if operand is not value), None)
        is_last = channel_dim(model.get_submodule(path)) == -1
        if op.name == "add" and other is not None and other.shape == shape and not op.kwargs:
            for where, (call, *repeats) in recording.calls.items():
                is_early = not repeats and call.operations.start <= calls[0].operations.start
                skip += [(where, "state")] * (is_early and call.state is other)
                is_done = is_early and call.operations.stop <= calls[0].operations.start
                skip += [(where, "output")] * (is_done and call.output is other)
            break
        if "batch_norm" in op.name and isinstance(layer, _compat.NormBase) and not (norm or scales):
            if layer.running_var is None or (is_last and len(shape) > 2):
                break
            norm = op.path
        elif op.name == "mul" and other and other.owner and is_last and other.shape == shape[-1:]:
            scales.append(other.owner)
        elif op.name not in _KEEPING_VALUES:
            break
        value = op.results[0]
    return Reader(path, input_axis, len(calls) == 1, norm, tuple(scales), tuple(skip))


def _input_axis(model: nn.Module, recording: Recording, path: str) -> int:
    """Return the axis of a layer's weight that runs over its inputs.

    A dense layer has its inputs first if it multiplies by its weight without transposing it.
    """
    layer, numbers = model.get_submodule(path), recording.calls[path][0].operations
    if cast(Tensor, layer.weight).dim() > 2:
        return int(not layer.transposed)
    operations = recording.operations[numbers.start : numbers.stop]
    return int(
        any(op.name in ("t", "transpose", "permute") and op.operands[0].owner for op in operations)
    )


def find_readers(model: nn.Module, recording: Recording, groups: Sequence[Group]) -> list[Reader]:
    """Return the layers that read the groups' units, in the order in which they run."""
    read = {path for group in groups for path in group.reads}
    paths = (path for path in recording.calls if path in read)
    return [_describe(model, recording, p, _input_axis(model, recording, p)) for p in paths]


def gain(model: nn.Module, reader: Reader) -> Tensor | float:
    """Return the factor on each of the reader's channels on its way to the residual sum."""
    result: Tensor | float = 1.0
    if reader.norm is not None:
        norm = cast(_compat.NormBase, model.get_submodule(reader.norm))
        result = (cast(Tensor, norm.running_var) + norm.eps).rsqrt() * (
            norm.weight if norm.affine else 1
        )
    for path, name in reader.scales:
        result = result * getattr(model.get_submodule(path), name)
    return result


def by_position(layer: nn.Module, values: Tensor) -> Tensor:
    """Turn a layer's input or output into (positions, channels)."""
    return (
        values.movedim(channel_dim(layer), -1).flatten(0, -2) if values.dim() > 1 else values[None]
    )


class Regression:
    """A reader's weights as matrices (groups, outputs, inputs), and its inputs as their rows.

    A convolution has a row for each output position, with all the taps of its filters. A
    transposed one has a row for each input position, and an output for each tap. The last input is
    a constant 1 if the layer, or the batch norm after it, has a bias.
    """

    def __init__(self, layer: nn.Module, reader: Reader, norm: nn.Module | None) -> None:
        self.layer, self._axis, self._norm = layer, reader.input_axis, norm
        self.groups, weight = getattr(layer, "groups", 1), cast(Tensor, layer.weight)
        self.is_transposed = weight.dim() > 2 and not reader.input_axis
        self.taps = 1 if self.is_transposed else math.prod(weight.shape[2:])
        has_shift = getattr(layer, "bias", None) is not None or norm is not None
        self.has_constant = has_shift and not self.is_transposed

    def matrices(self) -> Tensor:
        weight = cast(Tensor, self.layer.weight).detach().flatten(1).unflatten(0, (self.groups, -1))
        weight = weight if self._axis else weight.mT
        if not self.has_constant:
            return weight.contiguous()
        bias = getattr(self.layer, "bias", None)
        bias = (
            weight.new_zeros(weight.shape[:2])
            if bias is None
            else bias.detach().view(weight.shape[:2])
        )
        return torch.cat([weight, bias[..., None]], 2)

    def assign(self, matrices: Tensor) -> None:
        """Give the layer new tensors, as it may share its present ones with the original."""
        layer = self.layer
        if self.has_constant:
            matrices, shift = matrices[..., :-1], matrices[..., -1].flatten()
            if getattr(layer, "bias", None) is not None:
                layer.bias = nn.Parameter(shift.clone(), cast(Tensor, layer.bias).requires_grad)
            else:
                norm = cast(_compat.NormBase, self._norm)
                norm.running_mean = cast(Tensor, norm.running_mean) - shift
        old = cast(Tensor, layer.weight)
        new = torch.empty_like(old).copy_(
            (matrices if self._axis else matrices.mT).reshape(old.shape)
        )
        layer.weight = nn.Parameter(new, old.requires_grad)

    def _patches(self, x: Tensor, positions: Tensor) -> Tensor:
        layer = cast(nn.Conv2d, self.layer)
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x = F.pad(x if x.dim() == layer.weight.dim() else x[None], _compat.padding_of(layer), mode)
        for axis, (size, stride, gap) in enumerate(
            zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 2
        ):
            x = x.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
        x = x.movedim(1, count := layer.weight.dim() - 1)
        return x[torch.unravel_index(positions, x.shape[:count])].flatten(1)

    def rows(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return the rows (groups, positions, inputs) for the layer's input x."""
        is_convolution = cast(Tensor, self.layer.weight).dim() > 2 and not self.is_transposed
        rows = (
            self._patches(x, positions) if is_convolution else by_position(self.layer, x)[positions]
        )
        rows = rows.unflatten(1, (self.groups, -1)).transpose(0, 1)
        return F.pad(rows, (0, 1), value=1.0) if self.has_constant else rows

    def grouped(self, outputs: Tensor) -> Tensor:
        """Turn (positions, channels) into (groups, positions, outputs)."""
        return outputs.unflatten(1, (self.groups, -1)).transpose(0, 1)


def regression(model: nn.Module, reader: Reader) -> Regression:
    norm = None if reader.norm is None else model.get_submodule(reader.norm)
    return Regression(model.get_submodule(reader.path), reader, norm)
