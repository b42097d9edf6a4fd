"""The stand-ins for tensors, and for whatever is computed from them, in a traced `forward`."""

import dis
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from fastsb._graph._nodes import Layout, Node, UnsupportedError

# These methods have effects, or results, that a graph cannot hold.
_UNTRACED_METHODS = {"backward", "retain_grad", "numpy", "tolist", "data_ptr", "untyped_storage"}
_TRACED_ATTRIBUTES = {"T", "mT", "data", "shape", "ndim", "dtype", "device", "values", "indices"}
_KNOWN_ATTRIBUTES = {"dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_nested"}
_KNOWN_METHODS = {"is_floating_point", "is_complex"}
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
_OTHER_OPERATORS = "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "getitem", "setitem"


class Recorder(Protocol):
    place: str  # This is the path of the module that is being traced.

    def record(
        self,
        name: str,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> "Symbol": ...

    def layout_of(self, value: Node | Tensor) -> Layout | None: ...

    def rows(self) -> "Symbol": ...


class Shape(tuple[object, ...]):
    """A `torch.Size` that has a symbol for the number of rows."""

    def __getitem__(self, index):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN204
        part = tuple.__getitem__(self, index)
        return _shape(part) if isinstance(index, slice) else part

    def numel(self) -> object:
        return math.prod(self)  # type: ignore[arg-type]


def _shape(sizes: Sequence[object]) -> Shape | torch.Size:
    whole = [size for size in sizes if isinstance(size, int)]
    return torch.Size(whole) if len(whole) == len(sizes) else Shape(sizes)


def unpack(sequence: Sequence[object], count: int) -> tuple[object, ...]:
    """Do what an assignment to `count` names does."""
    if len(sequence) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(sequence)}")
    return tuple(sequence)


class Symbol:
    """A stand-in for a tensor, which records what is done with it.

    It refuses to give Python anything that could vary.

    Attributes:
        _value: The node that computes it, or a tensor that the model holds.
        _state: The name of the model's tensor whose memory it may share.
    """

    __slots__ = "_recorder", "_state", "_value"
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to the reflected operators.

    def __init__(self, recorder: Recorder, value: Node | Tensor, state: str | None = None) -> None:
        self._recorder, self._value, self._state = recorder, value, state

    def __getattr__(self, name: str) -> object:
        recorder = self._recorder
        if name in ("shape", "ndim", "size", "dim", "numel", *_KNOWN_ATTRIBUTES, *_KNOWN_METHODS):
            layout = recorder.layout_of(self._value)
            if layout is not None:
                return self._known(name, layout)
        if name in _TRACED_ATTRIBUTES:
            return recorder.record("getattr", getattr, (self, name), {})
        method = getattr(Tensor, name, None)
        if not callable(method) or name in _UNTRACED_METHODS or name.startswith("_"):
            raise UnsupportedError(f"forward uses the attribute {name} of a tensor")
        return lambda *args, **kwargs: recorder.record(name, _method(name), (self, *args), kwargs)

    def _known(self, name: str, layout: Layout) -> object:
        if name in _KNOWN_ATTRIBUTES | _KNOWN_METHODS:
            return getattr(layout.like, name)
        if name in ("ndim", "dim"):
            return len(layout.shape) if name == "ndim" else lambda: len(layout.shape)
        shape = _shape([self._recorder.rows() if n is None else n for n in layout.shape])
        if name == "size":
            return lambda dim=None: shape if dim is None else shape[dim]
        return shape if name == "shape" else shape.numel

    def __iter__(self) -> Iterator[object]:
        """Unpack the symbol in an assignment such as `a, b = symbol`, which alone tells how many
        items there are.
        """
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[operation] != "UNPACK_SEQUENCE":
            raise UnsupportedError("forward loops over a tensor, or over what it computed from one")
        items = self._recorder.record("unpack", unpack, (self, count), {})
        return (
            self._recorder.record("getitem", operator.getitem, (items, i), {}) for i in range(count)
        )

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            f"the code of {self._recorder.place} depends on the values or the size of a batch"
        )

    __bool__ = __int__ = __float__ = __index__ = __len__ = __contains__ = __repr__ = _refuse

    def __eq__(self, other: object) -> object:  # type: ignore[override]
        if self is other and isinstance(self._value, Node) and self._value.name == "rows":
            return True
        return self._recorder.record("eq", operator.eq, (self, other), {})

    def __ne__(self, other: object) -> object:  # type: ignore[override]
        if self is other and isinstance(self._value, Node) and self._value.name == "rows":
            return False
        return self._recorder.record("ne", operator.ne, (self, other), {})

    __hash__ = _refuse


@functools.cache
def _method(name: str) -> Callable[..., object]:
    """Return a function that calls the method of this name.

    The receiver may turn out to be a `torch.Size` or a tuple, and not a tensor.
    """
    return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Symbol]:
    function = getattr(operator, f"__{name}__")

    def record(*operands: Symbol) -> Symbol:
        ordered = operands[::-1] if reflected else operands
        return operands[0]._recorder.record(name, function, ordered, {})

    return record


for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))

IN_PLACE_OPERATORS = frozenset({"setitem", *(f"i{name}" for name in _ARITHMETIC)})


def is_symbol(value: object) -> bool:
    """Return True if the caller is being traced, so that it can leave out a shortcut."""
    return type(value) is Symbol
