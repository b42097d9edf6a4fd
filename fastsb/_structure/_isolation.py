"""Copies of a user's modules and functions that can be run without any effect on the program.

A copied function has the original's code, and copies of everything that the code can reach: its
globals, closure, `self` and class. What cannot be copied, such as a logger, a file or `print`, is
replaced by an `Unknown`, which does nothing. This guards against accidents, not against malice.
"""

import argparse
import builtins
import collections
import enum
import functools
import inspect
import numbers
import sys
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure._unknown import Unknown
from fastsb._types import Untyped

Value = TypeVar("Value")

_IMMUTABLE = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, frozenset, enum.Enum),
    *(torch.dtype, torch.device, torch.Size, torch.memory_format),
)
_MAPPINGS = dict, collections.OrderedDict, collections.Counter
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fastsb", "_io"}
# Functions and classes from these modules act on nothing but their arguments.
_PURE_MODULES = {
    *("builtins", "math", "_operator", "itertools", "functools", "_functools", "collections"),
    *("torch.autograd.grad_mode", "torch.amp.autocast_mode", "torch.nn.parameter"),
}
_IMPURE_BUILTINS = {"print", "input", "breakpoint", "exec", "eval", "__import__"}
_PURE_CLASSES = Tensor, nn.Module, torch.autocast, SimpleNamespace, argparse.Namespace
# These attributes belong to one class object, or would run as a class or an instance comes and
# goes.
_NOT_COPIED = {"__dict__", "__weakref__", "__slots__", "__init_subclass__", "__del__", "__doc__"}


@functools.cache
def _tensor_functions() -> set[int]:
    groups = torch.overrides.get_overridable_functions().values()
    return {id(function) for group in groups for function in group}


def _origin(value: object) -> tuple[str, str]:
    """Return the module and the name of a function or a class, or else of the value's class."""
    if is_numpy_function(value):
        return "numpy", value.__name__  # type: ignore[attr-defined]
    named = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
    return str(named.__module__), named.__name__


def _is_from_library(value: object) -> bool:
    if isinstance(value, FunctionType):  # A library's decorator counts as what it decorates.
        innermost = inspect.unwrap(value)
        module = getattr(innermost, "__globals__", value.__globals__).get("__name__")
        return str(module).partition(".")[0] in _LIBRARIES
    return _origin(value)[0].partition(".")[0] in _LIBRARIES


def is_numpy_function(value: object) -> bool:
    return isinstance(value, np.ufunc | type(np.sum))


def _is_pure(value: object) -> bool:
    """Return True for a library's function or class that is safe to share with a copy."""
    module, name = _origin(value)
    if is_numpy_function(value):
        return not name.startswith("save")
    if isinstance(value, type) and issubclass(value, _PURE_CLASSES):
        return True
    if not isinstance(value, type | FunctionType | type(len)):
        return False
    if module in _PURE_MODULES:
        return name not in _IMPURE_BUILTINS
    return module.startswith("torch") and (
        name.startswith("is_") or id(value) in _tensor_functions()
    )


class _Namespace(dict[str, object]):
    """Stands for a Python module or its globals, and copies each name when it is first used."""

    def __init__(self, source: dict[str, object], isolation: "Isolation") -> None:
        self._source, self._isolation = source, isolation

    def __missing__(self, name: str) -> object:
        value = self._source[name] if name in self._source else vars(builtins)[name]
        return self.setdefault(name, self._isolation.copy(value))


class Isolation:
    """Makes copies that refer to each other as the originals do. Their modules run no hooks.

    Args:
        copy_tensor: Returns what stands for a tensor in the copies.
    """

    def __init__(self, copy_tensor: Callable[[Tensor], object]) -> None:
        self._copy_tensor = copy_tensor
        # Each original is kept beside its copy, so that no other object can take its id.
        self._copies: dict[int, tuple[object, Untyped]] = {}
        self._globals: dict[int, _Namespace] = {}

    def choose(self) -> bool:
        """Return the outcome of a condition on an `Unknown`."""
        raise ValueError("it depends on a value from outside the model")

    def copy(self, value: Value) -> Value:
        if id(value) not in self._copies:
            self._remember(value, self._new_copy(value))
        return self._copies[id(value)][1]

    def _remember(self, original: object, copy: Value) -> Value:
        self._copies[id(original)] = original, copy
        return copy

    def _new_copy(self, value: Untyped) -> object:
        kind = type(value)
        if issubclass(kind, _IMMUTABLE):
            return value
        if issubclass(kind, Tensor):
            return self._copy_tensor(value)
        if kind in (list, set, collections.deque, collections.defaultdict, *_MAPPINGS):
            return self._copy_container(value)
        if issubclass(kind, tuple):
            items = [*map(self.copy, value)]
            return kind._make(items) if hasattr(kind, "_make") else tuple(items)
        if issubclass(kind, ModuleType):
            stand_in = ModuleType(value.__name__)
            vars(stand_in)["__getattr__"] = lambda name: self.copy(getattr(value, name))
            return stand_in
        if (wrapper := self._copy_wrapper(value)) is not None:
            return wrapper
        if not _is_from_library(value):
            if kind is FunctionType:
                return self._copy_function(value)
            if issubclass(kind, type):
                return self._copy_class(value)
        elif _is_pure(value):
            return value
        is_users = not _is_from_library(kind) and kind.__new__ is object.__new__
        if issubclass(kind, _PURE_CLASSES) or (is_users and hasattr(value, "__dict__")):
            return self._copy_instance(value)
        return self._unknown_for(value)

    def _unknown_for(self, value: object) -> Unknown:
        return Unknown(self.choose, origin=".".join(_origin(value)))

    def _copy_container(self, value: Untyped) -> object:
        copy = self._remember(value, value.copy())
        copy.clear()
        if isinstance(copy, collections.defaultdict):
            copy.default_factory = self.copy(value.default_factory)
        if isinstance(copy, dict):
            copy.update({self.copy(key): self.copy(item) for key, item in [*value.items()]})
        else:
            (copy.update if isinstance(copy, set) else copy.extend)(map(self.copy, [*value]))
        return copy

    def _copy_wrapper(self, value: Untyped) -> object:
        """Return a copy of an object that only binds a function, or None for any other object."""
        kind = type(value)
        if kind is MethodType:
            owner, function = self.copy(value.__self__), value.__func__
            is_shared = isinstance(owner, nn.Module) and _is_from_library(function)
            return MethodType(function if is_shared else self.copy(function), owner)
        if kind is type(len) and not isinstance(value.__self__, ModuleType | type | None):
            # This is a bound method, such as a list's append.
            return getattr(self.copy(value.__self__), value.__name__)
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind is property:
            return property(self.copy(value.fget), self.copy(value.fset))
        if kind is functools.cached_property:
            return property(self.copy(value.func))
        return kind(self.copy(value.__func__)) if kind in (staticmethod, classmethod) else None

    def _copy_function(self, function: FunctionType) -> FunctionType:
        source = function.__globals__
        namespace = self._globals.setdefault(id(source), _Namespace(source, self))
        namespace["__builtins__"] = vars(builtins) | {"__import__": self._import}
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._remember(cell, CellType())
        copy = FunctionType(function.__code__, namespace, closure=tuple(map(self.copy, cells)))
        self._remember(function, copy)
        for cell in new_cells:
            if cell != CellType():  # A variable that is not yet assigned has an empty cell.
                self.copy(cell).cell_contents = self.copy(cell.cell_contents)
        copy.__defaults__ = self.copy(function.__defaults__)
        copy.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(copy).update(self.copy(vars(function)))
        return copy

    def _import(
        self, name: str, _globals: object, _locals: object, names: object, level: int
    ) -> object:
        """Take the place of an import statement. Importing a new module could have any effect."""
        if level or name not in sys.modules:
            return Unknown(self.choose)
        return self.copy(sys.modules[name if names else name.partition(".")[0]])

    def _copy_class(self, kind: type) -> type:
        bases = tuple(base for base in map(self.copy, kind.__bases__) if isinstance(base, type))
        if id(kind) in self._copies:  # A method of a base has referred to it.
            return self.copy(kind)
        copy = self._remember(kind, type(kind.__name__, bases, {"__module__": kind.__module__}))
        for name, value in [*vars(kind).items()]:
            if name not in _NOT_COPIED:
                setattr(copy, name, self.copy(value))
        return copy

    def _copy_instance(self, value: object) -> object:
        kind = self.copy(type(value))
        if id(value) in self._copies:  # Copying the value's class has already copied the value.
            return self.copy(value)
        copy = self._remember(value, kind.__new__(kind))
        state = vars(value)
        if isinstance(value, nn.Module):
            state = _compat.hookless_state(value)
        vars(copy).update({name: self.copy(item) for name, item in [*state.items()]})
        if isinstance(copy, nn.Module):
            _compat.bypass_hooks(copy)
        return copy


def without_values(tensor: Tensor) -> Tensor:
    """Return a tensor's stand-in for tracing. A parameter's has no values, which saves memory."""
    if isinstance(tensor, nn.Parameter):
        shape = () if nn.parameter.is_lazy(tensor) else tensor.shape
        return nn.Parameter(torch.empty(shape, dtype=tensor.dtype, device="meta"), False)
    return with_values(tensor)


def with_values(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return torch.empty(0, device="meta")
    copy = tensor.detach().clone()
    return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
