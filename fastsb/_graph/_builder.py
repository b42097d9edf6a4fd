"""Builds the kernels' list of operations, with torch's rules for views and for broadcasting."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastsb._graph._nodes import UnsupportedError
from fastsb.kernels import network as ops
from fastsb.kernels.network import Operation


class NoKernelError(UnsupportedError):
    """A call cannot be lowered. The message, which may be empty, says what is special about it."""


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share.

    Attributes:
        number: The value that the memory holds at present. An operation in place changes it.
        is_writable: This is False if torch may have copied what looks like a view here.
    """

    number: int
    width: int
    is_writable: bool = True


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the traced model, which is a run of the units of some memory.

    Attributes:
        lead: Its first axes: (samples, None), (None,) for the rows alone, or () if it is computed
            from parameters alone.
        row_shape: Its other axes.
    """

    memory: Memory
    lead: tuple[int | None, ...]
    row_shape: tuple[int, ...]
    start: int = 0

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.lead + self.row_shape


@dataclass(frozen=True)
class Transposed:
    """The transpose of a weight matrix."""

    matrix: object


class Builder:
    """Collects the kernel's operations while a graph is lowered.

    Args:
        like: A tensor with the dtype and the device of all values.

        Attributes:
            constants: The tensors whose present values the operations may have built in.
    """

    def __init__(self, like: Tensor, inputs: int) -> None:
        self.like, self.inputs = like, inputs
        self.operations: list[Operation] = []
        self.constants: set[Tensor] = set()

    def emit(
        self, operation: Operation, like: Value, row_shape: tuple[int, ...] | None = None
    ) -> Value:
        """Return the operation's result, which has the shape of `like` but for any `row_shape`."""
        row_shape = like.row_shape if row_shape is None else row_shape
        if not (width := math.prod(row_shape)):
            raise NoKernelError("without any units")
        return Value(Memory(self._append(operation), width), like.lead, row_shape)

    def _append(self, operation: Operation) -> int:
        self.operations.append(operation)
        return len(self.operations)

    def _units(self, memory: Memory, start: int, stop: int) -> int:
        if stop - start == memory.width:
            return memory.number
        return self._append(ops.Units(memory.number, start, stop))

    def read(self, value: Value) -> int:
        """Return the number of a value that holds what the tensor does now."""
        return self._units(value.memory, value.start, value.start + value.width)

    def copy(self, value: Value) -> Value:
        return Value(Memory(self.read(value), value.width), value.lead, value.row_shape)

    def write(self, target: Value, result: Value) -> Value:
        """Overwrite the target, as an operation in place does."""
        memory, stop = target.memory, target.start + target.width
        if not memory.is_writable or result.shape != target.shape:
            raise NoKernelError("in place on a tensor that others may share")
        parts = [self._units(memory, 0, target.start)] if target.start else []
        parts.append(self.read(result))
        parts += [self._units(memory, stop, memory.width)] if stop < memory.width else []
        memory.number = parts[0] if len(parts) == 1 else self._append(ops.Join(tuple(parts)))
        return target

    def tensor(self, tensor: object, *shapes: tuple[int, ...]) -> Tensor:
        """Check that the argument is one of the model's tensors, with one of the given shapes if
        there are any.
        """
        if not isinstance(tensor, Tensor):
            raise NoKernelError("with computed weights")
        if tensor.dtype is not self.like.dtype or tensor.device != self.like.device:
            raise NoKernelError(f"with a tensor of {tensor.dtype} on {tensor.device}")
        if (shapes and tensor.shape not in shapes) or not tensor.is_leaf:
            raise NoKernelError(f"with a tensor of shape {tuple(tensor.shape)}")
        if tensor.requires_grad or tensor.is_contiguous():
            return tensor
        self.constants.add(tensor)
        return tensor.contiguous()

    def per_unit(self, tensor: object, value: Value) -> Tensor | None:
        return None if tensor is None else self.tensor(tensor, (value.width,))

    def value(self, operand: object) -> Value:
        """Return the operand as a `Value`.

        A vector of the model's becomes a linear layer on a constant input of 1.
        """
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Tensor):
            raise NoKernelError("on anything but rows, vectors of parameters and constants")
        tensor = self.tensor(operand)
        width = tensor.numel()
        if tensor.shape not in ((), (width,), (1, width)):
            raise NoKernelError(f"on a tensor of shape {tuple(tensor.shape)}")
        one = self.one()
        return self.emit(ops.Linear(self.read(one), tensor, None), one, tuple(tensor.shape))

    def one(self) -> Value:
        first_unit = Value(Memory(0, self.inputs), (), (1,))
        return self.emit(ops.Activate(self.read(first_unit), "affine", 0.0, 1.0), first_unit)

    def rows(self, operand: object) -> Value:
        """Check that the operand has rows, and one axis of units."""
        if not (isinstance(operand, Value) and operand.lead and len(operand.row_shape) == 1):
            raise NoKernelError("on anything but rows of units")
        return operand

    def along_units(self, operand: object, dim: object) -> Value:
        """Check that the operand has one axis of units, and that `dim` names that axis."""
        x = self.value(operand)
        axes = [*dim] if isinstance(dim, tuple | list) else [dim]
        if len(x.row_shape) != 1 or isinstance(dim, bool) or axes not in ([-1], [len(x.lead)]):
            raise NoKernelError("along any axis but that of the units")
        return x

    def mix(self, value: Value, weights: Tensor, row_shape: tuple[int, ...]) -> Value:
        """Apply a constant matrix (outputs, units), which may pick, repeat or add up units."""
        linear = ops.Linear(self.read(value), weights.to(self.like).contiguous(), None)
        return self.emit(linear, value, row_shape)

    def broadcast(self, left: Value, right: Value) -> tuple[int, int, Value]:
        """Return the numbers of both at one width, and a value with the shape of their result."""
        if left.lead or right.lead:  # A parameter of shape (1, units) then acts as a vector.
            left, right = (
                v if v.lead else replace(v, row_shape=v.row_shape[-1:]) for v in (left, right)
            )
        wide = max(left, right, key=lambda value: (value.width, len(value.lead) > 0))
        lead = max(left.lead, right.lead, key=len)
        row_shape = (left if left.lead else right).row_shape if wide.width == 1 else wide.row_shape
        numbers = []
        for value in (left, right):
            is_vector = len(value.row_shape) <= 1 and len(row_shape) == 1
            has_rank = len(value.row_shape) == len(row_shape) or not (value.lead or value.row_shape)
            if not has_rank or (value.row_shape != row_shape and value.width > 1 and not is_vector):
                raise NoKernelError("on tensors of these shapes")
            if value.width == 1 < wide.width:
                value = self.mix(value, torch.ones(wide.width, 1, device="cpu"), row_shape)
            elif value.width != wide.width or lead[len(lead) - len(value.lead) :] != value.lead:
                raise NoKernelError("on tensors of these shapes")
            numbers.append(self.read(value))
        return numbers[0], numbers[1], Value(wide.memory, lead, row_shape)

    def finish(self, output: Value) -> list[Operation]:
        """Return the operations that lead to the output, which the last of them makes."""
        last = self.read(output) or self._append(ops.Activate(0, "affine", 1.0, 0.0))
        needed = {last}
        for number in range(len(self.operations), 0, -1):
            operation = self.operations[number - 1]
            if number in needed:
                needed.update(ops.sources_of(operation))
            elif isinstance(operation, ops.Stack | ops.Blocks | ops.Dropout | ops.BatchNorm):
                raise UnsupportedError("forward runs a layer whose result the loss does not use")
        numbers = {old: new for new, old in enumerate(sorted({0, *needed}))}
        return [_renumbered(self.operations[old - 1], numbers) for old in numbers if old]


def _renumbered(operation: Operation, numbers: dict[int, int]) -> Operation:
    """Return the operation with new numbers for its sources, which are its first fields."""
    sources = tuple(numbers[source] for source in ops.sources_of(operation))
    if isinstance(operation, ops.Join):
        return ops.Join(sources)
    return type(operation)(*sources, *operation[len(sources) :])  # type: ignore[arg-type]
