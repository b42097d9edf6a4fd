"""Runs a model once, and records the graph of torch's operations that it computes."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fastsb import _compat
from fastsb._structure._flops import WithoutFastPaths, counting_flops
from fastsb.nn import Inputs, call, row_outputs, row_tensors


@dataclass(eq=False)
class Value:
    """A tensor, as it was at one moment of the run.

    Attributes:
        real_dims: The axes that are longer than one, and are not just expanded.
        operation: The operation that made the value, or None for one that existed before.
        owner: The path of a module and a name, if it is a parameter or a buffer.
        integers: Its contents if they are integers or booleans, which may be used as an index.
    """

    shape: torch.Size
    real_dims: frozenset[int]
    operation: "Operation | None" = None
    owner: tuple[str, str] | None = None
    integers: Tensor | None = None
    is_float_input: bool = False
    is_view: bool = False


@dataclass(eq=False)
class Operation:
    """One of torch's operations in a recorded call.

    Attributes:
        args, kwargs: The arguments, with a `Value` in place of each tensor.
        path: The path of the innermost module that was running.
    """

    function: _compat.Operator
    args: Sequence[object]
    kwargs: Mapping[str, object]
    operands: list[Value]
    path: str
    number: int
    flops: int
    results: list[Value] = field(default_factory=list)

    @functools.cached_property
    def name(self) -> str:
        """Return the operation's name, which is the same for its in-place form."""
        return self.function.overloadpacket.__name__.strip("_")

    @property
    def is_in_place(self) -> bool:
        return self.function.overloadpacket.__name__.endswith("_")

    def argument(self, name: str) -> object:
        """Return None if the operation has no such argument."""
        return _compat.operator_argument(self.function, self.args, self.kwargs, name)


@dataclass
class Call:
    """One call of a module.

    Attributes:
        state, output: Its first argument and its first result, if those are tensors.
        has_one_argument: Whether an `nn.Identity` could take the same call.
        operations: The numbers of those that ran within it.
    """

    state: Value | None
    has_one_argument: bool
    operations: range
    output: Value | None = None


@dataclass
class Recording:
    """The operations and the module calls of one call of a model.

    Attributes:
        calls: The calls by the module's path, in the order of each module's first call.
        constants: The tensors that no operation made and no module owns, such as the inputs.
    """

    operations: list[Operation] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    constants: dict[Value, Tensor] = field(default_factory=dict)

    def live_operations(self) -> Iterator[Operation]:
        """Yield the operations that the outputs may depend on, in their order."""
        pending = [value.operation for value in self.outputs]
        pending += [op for op in self.operations if op.is_in_place and op.operands[0].is_view]
        live: set[Operation] = set()
        while pending:
            if (operation := pending.pop()) is not None and operation not in live:
                live.add(operation)
                pending += [value.operation for value in operation.operands]
        return filter(live.__contains__, self.operations)

    def flops(self, numbers: range | None = None) -> int:
        chosen = (
            self.operations if numbers is None else self.operations[numbers.start : numbers.stop]
        )
        return sum(operation.flops for operation in chosen)


def _describe(tensor: Tensor, operation: Operation | None) -> Value:
    strides = tensor.stride() if tensor.layout is torch.strided else [1] * tensor.dim()
    real = frozenset(d for d, size in enumerate(tensor.shape) if size > 1 and strides[d])
    integers = None if tensor.is_floating_point() or tensor.is_complex() else tensor
    return Value(tensor.shape, real, operation, integers=integers)


class _Recorder(_compat.DispatchMode):
    def __init__(self, model: nn.Module, total_flops: Callable[[], int]) -> None:
        super().__init__()
        self.recording, self._total_flops = Recording(), total_flops
        self.running: list[tuple[str, Call]] = []
        self._values, self._counted = WeakIdKeyDictionary(), 0
        for path, module in reversed([*model.named_modules()]):
            for name, tensor in _compat.own_tensors(module):
                self._values[tensor] = _describe(tensor, None)
                self._values[tensor].owner = path, name

    def value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = _describe(tensor, None)
            self.recording.constants[self._values[tensor]] = tensor
        return self._values[tensor]

    def __torch_dispatch__(
        self,
        func: _compat.Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result, operands = func(*args, **kwargs or {}), list[Value]()

        def replaced(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            operands.append(value := self.value_of(leaf))
            value.is_view = _compat.is_view(leaf)
            return value

        args, kwargs = _compat.tree_map(replaced, (args, kwargs or {}))
        operations, before = self.recording.operations, self._counted
        self._counted, path = self._total_flops(), self.running[-1][0] if self.running else ""
        flops = self._counted - before
        operations.append(
            op := Operation(func, args, kwargs, operands, path, len(operations), flops)
        )
        for tensor in _compat.tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._values[tensor] = _describe(tensor, op)
                op.results.append(self._values[tensor])
        return result

    def _first_value(self, values: object) -> Value | None:
        first = values[0] if isinstance(values, tuple) and values else values
        return self.value_of(first) if isinstance(first, Tensor) else None

    def enter(
        self, path: str, _: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        start, state = (
            len(self.recording.operations),
            self._first_value(args or (*kwargs.values(),)),
        )
        started_call = Call(state, len(args) == 1 and not kwargs, range(start, start))
        self.recording.calls.setdefault(path, []).append(started_call)
        self.running.append((path, started_call))

    def leave(self, _module: nn.Module, _args: object, output: object) -> None:
        ended_call = self.running.pop()[1]
        ended_call.operations = range(ended_call.operations.start, len(self.recording.operations))
        ended_call.output = self._first_value(output)


class _Finished(BaseException):
    """Ends a recording early.

    It does not derive from Exception, so a `try` in the user's code cannot hide it.
    """


def _finish(*_: object) -> None:
    raise _Finished


def record(model: nn.Module, example: Inputs, *, until: str | None = None) -> Recording:
    """Raise ValueError, with the module that failed, if the model does not take the example.

    With `until`, the run ends as the module at that path starts, and no FLOPs are counted.
    """
    with ExitStack() as context:
        context.enter_context(torch.no_grad())
        context.enter_context(WithoutFastPaths())
        recorder = _Recorder(
            model, context.enter_context(counting_flops()) if until is None else int
        )
        for path, module in model.named_modules():
            entering = functools.partial(recorder.enter, path)
            context.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
            context.enter_context(module.register_forward_hook(recorder.leave))
        if until is not None:
            context.enter_context(model.get_submodule(until).register_forward_pre_hook(_finish))
        for tensor in row_tensors(example):
            recorder.value_of(tensor).is_float_input = tensor.is_floating_point()
        try:
            with recorder:
                output = call(model, example)
        except _Finished:
            return recorder.recording
        except Exception as error:  # The user's code can fail in any way.
            path = recorder.running[-1][0] if recorder.running else ""
            raise ValueError(
                f"the model must run on the example, and the "
                f"{type(model.get_submodule(path)).__name__} at {path or 'the top'} raises "
                f"{error!r}; pass a batch of inputs that the model takes on the CPU"
            ) from error
    recorder.recording.outputs = [*map(recorder.value_of, row_tensors(row_outputs(output)))]
    return recorder.recording
