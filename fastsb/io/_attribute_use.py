"""Which attributes a model's code reads and assigns, found from its bytecode without running it.

That tells a setting, which a call of the model reads, from a note such as a run's name, which it
does not read, and from state such as a counter or a cache, which it assigns.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import NamedTuple

from torch import nn

from fastsb._attributes import own_attributes

_MUTATING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}
_UNFOLLOWED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "fastsb"}


class _Assignments(NamedTuple):
    """The attributes that one function changes.

    Attributes:
        changed: The attributes that it assigns, or whose items it changes.
        accumulated: The attributes that it assigns with an operator such as `+=`.
        constants: The values of those that it assigns once, and to a literal.
    """

    changed: set[str]
    accumulated: set[str]
    constants: dict[str, object]


@functools.lru_cache(maxsize=4096)
def _assignments(code: CodeType) -> _Assignments:
    result = _Assignments(set(), set(), {})
    # The expressions `self.a`, `self.a.append` and `self.a[key]` start at the same place.
    loaded_at: dict[object, list[str]] = {}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        place = step.positions and (step.positions.lineno, step.positions.col_offset)
        loaded = loaded_at.setdefault(place, [])
        if step.opname == "STORE_ATTR":
            source = steps[index - 2]  # The step between them loads `self`.
            result.constants.pop(step.argval, None)
            if (
                source.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
                and step.argval not in result.changed
            ):
                result.constants[step.argval] = source.argval
            result.changed.add(step.argval)
            result.accumulated.update({step.argval} & {*loaded})
        elif step.opname == "STORE_SUBSCR":
            result.changed.update(loaded[-1:])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval in _MUTATING_METHODS:
                result.changed.update(loaded[-1:])
            loaded.append(step.argval)
    return result


def _functions_in(value: object) -> list[FunctionType]:
    """Return the Python functions behind a method or a property, with those that they decorate."""
    if isinstance(value, property):
        return _functions_in(value.fget)
    if isinstance(value, functools.cached_property | functools.partial):
        return _functions_in(value.func)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return _functions_in(value.__func__)
    if not isinstance(value, FunctionType):
        return []
    return [value, *_functions_in(vars(value).get("__wrapped__"))]


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    for base in kind.__mro__:
        if base is not nn.Module:
            for name, value in vars(base).items():
                yield from ((name, function) for function in _functions_in(value))


def _helpers(function: FunctionType, names: set[str]) -> Iterator[FunctionType]:
    """Yield the functions outside any class that the function refers to, except for those of
    libraries.
    """
    cells = [cell for cell in function.__closure__ or () if cell != CellType()]
    values = [function.__globals__.get(name) for name in names]
    values += [vars(part).get(name) for part in values if inspect.ismodule(part) for name in names]
    for value in (*values, *(cell.cell_contents for cell in cells)):
        for helper in _functions_in(value):
            if str(helper.__module__).partition(".")[0] not in _UNFOLLOWED_PACKAGES:
                yield helper


class AttributeUse:
    """Finds the attributes that a call of the model may read or change.

    Methods are followed by name through all of the model's classes, so the sets may be too large.

    Attributes:
        read: The names that the code mentions.
    """

    def __init__(self, model: nn.Module) -> None:
        self.read: set[str] = set()
        self._reached: set[CodeType] = set()
        by_name: dict[str, list[FunctionType]] = {}
        pending: list[FunctionType] = []
        for kind in {type(module) for module in model.modules()}:
            # A class without a `forward` is used through its other methods.
            has_forward = inspect.getattr_static(kind, "forward") is not nn.Module.forward
            for name, function in _methods(kind):
                by_name.setdefault(name, []).append(function)
                if name in ("forward", "__call__") or not (has_forward or name.startswith("_")):
                    pending.append(function)
        for module in model.modules():
            for name, value in own_attributes(module).items():
                (pending if name == "forward" else by_name.setdefault(name, [])).extend(
                    _functions_in(value)
                )
        by_name.pop("__init__", None)
        followed: set[FunctionType] = set()
        while pending:
            if (function := pending.pop()) in followed:
                continue
            followed.add(function)
            for code in _with_inner_code(function.__code__):
                # A string may be an argument of getattr.
                names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
                pending += [
                    method for name in names - self.read for method in by_name.get(name, ())
                ]
                pending += _helpers(function, names)
                self.read |= names
                self._reached.add(code)

    @functools.cached_property
    def changed(self) -> set[str]:
        """Return the names of the attributes that a call may change."""
        return {name for code in self._reached for name in _assignments(code).changed}

    def is_adjusted_in_use(self, module: nn.Module, name: str) -> bool:
        """Return True for an attribute that is state and no setting, such as a schedule's value.

        It is one that a method accumulates, that a method outside the forward pass assigns, or that
        still has the literal value which the constructor gives every instance.
        """
        methods = [(key, function.__code__) for key, function in _methods(type(module))]
        constructors = [code for key, code in methods if key == "__init__"]
        if name in self.changed:
            return any(name in _assignments(code).accumulated for code in self._reached)
        in_constructors = {word for code in constructors for word in code.co_names}
        for key, code in methods:
            builds = key.startswith("__") or (key.startswith("_") and key in in_constructors)
            if not builds and name in code.co_names and name in _assignments(code).changed:
                return True
        assigning = [uses for uses in map(_assignments, constructors) if name in uses.changed]
        return bool(assigning) and all(
            name in uses.constants and uses.constants[name] == getattr(module, name)
            for uses in assigning
        )
