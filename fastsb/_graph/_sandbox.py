"""Runs a user's Python code so that it can change nothing and observe nothing that varies.

A function runs as a copy, whose globals, closure and arguments have all been admitted to the
sandbox. Immutable values and pure builtins are admitted as they are. Lists, dicts and sets are
copied, and compared at the end. Any other object is seen through a `View`, which admits the
attributes that are read from it, and refuses every write and every call that is not known to be
pure. Nothing outside is patched, so other threads and debuggers are not disturbed.

This guards against accidents, not against malice.
"""

import builtins
import dis
import functools
import itertools
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import NamedTuple, NoReturn, cast

import numpy as np
import torch

from fastsb._graph._nodes import UnsupportedError
from fastsb._graph._snapshot import Snapshot, are_identical, contents

CONSTANT_TYPES = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
    | {np.bool_, np.int32, np.int64, np.float32, np.float64}
)
# These functions act on nothing but their arguments, which are inside the sandbox.
_PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, frozenset, getattr, hasattr),
    *(int, iter, list, map, max, min, next, pow, range, reversed, round, set, setattr, slice),
    *(sorted, str, sum, tuple, zip, functools.reduce, torch.device, torch.finfo, torch.Size),
    *(itertools.chain, itertools.islice, itertools.pairwise, itertools.zip_longest),
    *(np.float32, np.float64),
    *(f for f in (vars(math) | vars(operator)).values() if isinstance(f, BuiltinFunctionType)),
)
_PURE_IDS = frozenset(map(id, _PURE))
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}
_MAX_COPIED_ITEMS = 1024
_MISSING = object()
_PLAIN_GETTERS = object.__getattribute__, SimpleNamespace.__getattribute__, tuple.__getattribute__
# A handler could hide an error that only a stand-in raises, or catch one that only real data raise.
_HANDLER = dis.opmap["PUSH_EXC_INFO"]
_GLOBAL_WRITES = dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"]


class _Viewed(NamedTuple):
    sandbox: "Sandbox"
    value: object
    label: str  # The label names the value in an error message.


class _Super(NamedTuple):
    """The result of `super()`."""

    kind: type
    instance: object


_FIELD_TYPES = MemberDescriptorType, type(vars(_Super)["kind"])  # Slots and named tuples have them.


class View:
    """A read-only view of an object outside the sandbox."""

    def __init__(self, viewed: _Viewed) -> None:
        object.__setattr__(self, "viewed", viewed)

    def __getattribute__(self, name: str) -> object:
        sandbox, value, label = _viewed(self)
        return sandbox.attribute(value, label, name)

    def __setattr__(self, name: str, _: object = None) -> NoReturn:
        raise UnsupportedError(f"forward changes {_viewed(self).label}.{name}")

    __delattr__ = __setattr__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        sandbox, value, label = _viewed(self)
        return sandbox.call(value, label, args, kwargs)

    def __bool__(self) -> bool:
        kind = type(unwrap(self))
        if hasattr(kind, "__bool__"):
            return bool(_call_special(self, "__bool__"))
        return not hasattr(kind, "__len__") or bool(_call_special(self, "__len__"))

    def __eq__(self, other: object) -> bool:
        is_identity = type(unwrap(self)).__eq__ is object.__eq__
        return self is other if is_identity else bool(_call_special(self, "__eq__", other))

    def __hash__(self) -> int:
        _, value, label = _viewed(self)
        # A view would not match a key that is only equal to the original.
        if type(value).__eq__ is not object.__eq__:
            raise UnsupportedError(f"forward uses {label} as a key")
        return id(self)

    def __or__(self, other: object) -> object:
        if not isinstance(unwrap(self), type):
            return _call_special(self, "__or__", other)
        # `isinstance` takes this tuple in place of a union.
        return (self, *other) if type(other) is tuple else (self, other)

    __ror__ = __or__


def _viewed(view: View) -> _Viewed:
    return object.__getattribute__(view, "viewed")


def unwrap(value: object) -> object:
    return _viewed(value).value if type(value) is View else value


def _call_special(view: View, name: str, *args: object) -> object:
    sandbox, value, label = _viewed(view)
    method = _class_attribute(type(value).__mro__, name)
    if not isinstance(method, FunctionType):
        raise UnsupportedError(f"forward uses {label}, which may change between calls")
    return sandbox.call(MethodType(method, value), label, args, {})


def _forward_special(name: str) -> Callable[..., object]:
    return lambda view, *args: _call_special(view, name, *args)


_COLLECTION_METHODS = "len", "iter", "next", "getitem", "setitem", "contains"
for _name in (*_COLLECTION_METHODS, "repr", "str", "float", "index"):
    setattr(View, f"__{_name}__", _forward_special(f"__{_name}__"))


def _class_attribute(classes: Sequence[type], name: str) -> object:
    for kind in classes:
        if name in vars(kind):
            return vars(kind)[name]
    return _MISSING


def _is_plain_named_tuple(kind: type) -> bool:
    """Return whether the class is a named tuple without methods of the user's, which would run
    outside the sandbox.
    """
    fields = getattr(kind, "_fields", None)
    if kind.__bases__ != (tuple,) or fields is None:
        return False
    return vars(kind).keys() - {*fields} <= vars(_Super).keys() - {*_Super._fields}


@functools.lru_cache(maxsize=1024)
def _forbidden_statement(code: CodeType) -> str | None:
    """Describe the first statement that the sandbox cannot allow, in nested functions too."""
    operations = code.co_code[::2]
    if _HANDLER in operations:
        return f"{code.co_qualname} has a try or with statement, which cannot be traced"
    if any(write in operations for write in _GLOBAL_WRITES):
        name = next(s.argval for s in dis.get_instructions(code) if s.opcode in _GLOBAL_WRITES)
        return f"{code.co_qualname} changes the global {name}"
    nested = (_forbidden_statement(part) for part in code.co_consts if isinstance(part, CodeType))
    return next(filter(None, nested), None)


class _Globals(dict[str, object]):
    """Admits a function's globals and builtins as it reads them."""

    sandbox: "Sandbox"
    originals: Mapping[str, object]

    def __missing__(self, name: str) -> object:
        namespace = self.originals if name in self.originals else vars(builtins)
        return self.sandbox.read(namespace, name, name)


class Sandbox:
    """Runs a user's code so that it cannot change anything outside.

    A subclass may admit further values and calls. Call `check_unchanged` after the code.

    Attributes:
        snapshot: A record of the values that the code has read.
    """

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        # The originals are kept, so that no other object can take their ids.
        self._admitted: dict[int, tuple[object, object]] = {}
        self._functions: dict[FunctionType, FunctionType] = {}
        self._copies: list[tuple[str, object, list[object]]] = []
        replacements: dict[object, object] = {
            len: self.length,
            isinstance: self._is_instance,
            torch.is_tensor: lambda value: issubclass(self.type_of(value), torch.Tensor),
            callable: lambda value: callable(unwrap(value)),
            super: self._super,
        }
        for builtin, replacement in replacements.items():
            self._admitted[id(builtin)] = builtin, replacement

    def admit(self, value: object, label: str) -> object:
        """Return what stands for a value inside the sandbox."""
        if type(value) in CONSTANT_TYPES or id(value) in _PURE_IDS:
            return value
        if id(value) not in self._admitted:
            self._admitted[id(value)] = value, self.stand_in(value, label)
        return self._admitted[id(value)][1]

    def read(self, namespace: Mapping[str, object], name: str, label: str) -> object:
        self.snapshot.watch(lambda: namespace.get(name))
        return self.admit(namespace[name], label)

    def stand_in(self, value: object, label: str) -> object:
        kind, items = type(value), cast(Collection[object], value)
        if kind is np.ufunc:
            return value
        if kind not in (tuple, frozenset, list, set, dict, OrderedDict):
            return View(_Viewed(self, value, label))
        if len(items) > _MAX_COPIED_ITEMS:
            return View(_Viewed(self, value, label))
        if isinstance(value, dict):
            pairs = [(key, value[key]) for key in value]
            admitted: list[object] = [
                (self.admit(key, label), self.admit(item, f"{label}[{key!r}]"))
                for key, item in pairs
            ]
        else:
            admitted = [self.admit(item, f"{label}[{i}]") for i, item in enumerate(items)]
        copy = cast(Callable[[object], object], kind)(admitted)
        self.snapshot.watch_contents(items)
        self._copies.append((label, copy, contents(copy)))
        return copy

    def check_unchanged(self) -> None:
        for label, copy, before in self._copies:
            if not are_identical(contents(copy), before):
                raise UnsupportedError(f"forward changes {label}")

    def attribute(self, value: object, label: str, name: str) -> object:
        """Look up an attribute as Python would, but run any getter inside the sandbox."""
        path = f"{label}.{name}"
        if isinstance(value, ModuleType):
            if name not in vars(value):
                raise UnsupportedError(f"forward uses {path}")
            return self.read(vars(value), name, path)
        if isinstance(value, type):
            self.snapshot.watch(lambda: _class_attribute(value.__mro__, name))
            member = value.__name__ if name == "__name__" else _class_attribute(value.__mro__, name)
            return self._bound(member, None, value, path)
        if isinstance(value, _Super):
            classes = type(value.instance).__mro__
            member = _class_attribute(classes[classes.index(value.kind) + 1 :], name)
            return self._bound(member, value.instance, classes[0], path)
        kind = type(value)
        if name == "__class__":
            return self.admit(kind, kind.__name__)
        if kind.__getattribute__ not in _PLAIN_GETTERS:
            raise UnsupportedError(f"forward uses {path}")
        member = _class_attribute(kind.__mro__, name)
        if not hasattr(type(member), "__set__") and name in getattr(value, "__dict__", ()):
            return self.read(vars(value), name, path)
        # The instance may yet get an attribute of that name, or the class another value for it.
        self.snapshot.watch(lambda: name in getattr(value, "__dict__", ()))
        if member is not _MISSING:
            self.snapshot.watch(lambda: _class_attribute(kind.__mro__, name))
            return self._bound(member, value, kind, path)
        fallback = _class_attribute(kind.__mro__, "__getattr__")
        if not isinstance(fallback, FunctionType):
            raise AttributeError(f"{label} has no attribute {name!r}")
        return self.call(MethodType(fallback, value), path, (name,), {})

    def _bound(self, member: object, instance: object, kind: type, label: str) -> object:
        if isinstance(member, staticmethod):
            member = member.__func__
        elif isinstance(member, classmethod):
            member = MethodType(member.__func__, kind)
        elif instance is None and isinstance(member, FunctionType):
            pass
        elif isinstance(member, FunctionType):
            member = MethodType(member, instance)
        elif instance is not None and isinstance(member, property) and member.fget:
            return self.call(MethodType(member.fget, instance), label, (), {})
        elif instance is not None and isinstance(member, _FIELD_TYPES):
            self.snapshot.watch(functools.partial(member.__get__, instance))
            member = member.__get__(instance)
        elif member is _MISSING or hasattr(type(member), "__get__"):
            raise UnsupportedError(f"forward uses {label}")
        return self.admit(member, label)

    def call(
        self, target: object, label: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Call something from outside the sandbox, on arguments from inside."""
        if isinstance(target, MethodType):
            owner = self.admit(target.__self__, label.rpartition(".")[0] or label)
            return self.call(target.__func__, label, (owner, *args), kwargs)
        if isinstance(target, FunctionType) and self.may_enter(target):
            return self._copy_function(target)(*args, **kwargs)
        if type(target) is functools.partial:
            parts = self.admit((target.func, target.args, target.keywords), label)
            function, first, keywords = cast(tuple[Callable[..., object], tuple, dict], parts)
            return function(*first, *args, **{**keywords, **kwargs})
        if target is type and len(args) == 1:
            kind = self.type_of(args[0])
            return self.admit(kind, kind.__name__)
        if isinstance(target, type) and _is_plain_named_tuple(target):
            return target(*args, **kwargs)
        if isinstance(target, type) and issubclass(target, BaseException):
            raise UnsupportedError(f"forward raises {target.__name__}")
        method = _class_attribute(type(target).__mro__, "__call__")
        if isinstance(method, FunctionType):
            return self.call(MethodType(method, target), f"{label}.__call__", args, kwargs)
        if isinstance(target, FunctionType) and hasattr(target, "__wrapped__"):
            wrapper = target.__globals__.get("__name__")
            raise UnsupportedError(
                f"forward calls {label}, whose decorator from {wrapper} cannot be traced"
            )
        if isinstance(target, FunctionType) and target.__name__ == "forward":
            raise UnsupportedError(f"{target.__qualname__} cannot be traced")
        raise UnsupportedError(f"forward calls {label}, which cannot be traced")

    def may_enter(self, function: FunctionType) -> bool:
        """Return whether the sandbox should run this function.

        Any function could run safely there. A library's function is refused so that the error names
        the call that the user wrote.
        """
        return str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES

    def _copy_function(self, function: FunctionType) -> FunctionType:
        if function in self._functions:
            return self._functions[function]
        code = function.__code__
        if reason := _forbidden_statement(code):
            raise UnsupportedError(reason)
        namespace = _Globals(__builtins__={"__import__": self._import})
        namespace.sandbox, namespace.originals = self, function.__globals__
        closure = tuple(map(self._copy_cell, function.__closure__ or (), code.co_freevars))
        label = f"a default argument of {code.co_qualname}"
        defaults = tuple(self.admit(value, label) for value in function.__defaults__ or ())
        copy = self._functions[function] = FunctionType(code, namespace, None, defaults, closure)
        if keywords := function.__kwdefaults__:
            copy.__kwdefaults__ = {name: self.admit(keywords[name], name) for name in keywords}
        return copy

    def _copy_cell(self, cell: CellType, name: str) -> CellType:
        copy = CellType(self.admit(cell.cell_contents, name))
        self.snapshot.watch(lambda: cell.cell_contents)
        self._copies.append((name, copy, contents(copy)))
        return copy

    def _import(
        self, name: str, _globals: object, _locals: object, members: object, level: int
    ) -> object:
        if level or name not in sys.modules:
            raise UnsupportedError(f"forward imports {name or 'a module'}")
        name = name if members else name.partition(".")[0]
        return self.admit(sys.modules[name], name)

    def _super(self, *args: object) -> View:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        kind, instance = map(unwrap, args)
        return View(_Viewed(self, _Super(cast(type, kind), instance), "super()"))

    def type_of(self, value: object) -> type:
        return type(unwrap(value))

    def length(self, value: object) -> object:
        return len(cast(Collection[object], value))

    def _is_instance(self, value: object, kinds: object) -> bool:
        if type(kinds) is tuple:
            return any(self._is_instance(value, kind) for kind in kinds)
        return issubclass(self.type_of(value), cast(type, unwrap(kinds)))
