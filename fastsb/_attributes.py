"""The plain attributes of a module as JSON, which checkpoints and model files both record."""

import dis
import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping

import numpy as np
from torch import nn

Plain = None | bool | int | float | str | list["Plain"] | dict[str, "Plain"]

# These attributes say how a module is being used, and not what it computes.
_MODES = {"training", "inplace"}
_TORCH_BOOKKEEPING = frozenset(vars(nn.Module()))
_MAX_NESTING = 4
_NAMING_OPERATIONS = {"LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "LOAD_ATTR", "LOAD_METHOD"}


class NotPlainError(TypeError):
    """The value is a tensor, a module or another object that JSON cannot describe."""


def is_from(module: nn.Module, *packages: str) -> bool:
    return type(module).__module__.startswith(packages)


def own_attributes(holder: object) -> dict[str, object]:
    """Return the instance attributes, without a module's tensors, children, hooks and modes."""
    skipped = _TORCH_BOOKKEEPING | _MODES
    return {name: value for name, value in vars(holder).items() if name not in skipped}


def function_name(function: Callable[..., object]) -> str:
    """Return the function's name.

    A lambda has none, so it is known by the words and numbers in its code.
    """
    if isinstance(function, functools.partial):
        return function_name(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    words = [
        step.argrepr if step.opname == "BINARY_OP" else str(step.argval)
        for step in dis.get_instructions(function.__code__)
        if (step.opname == "BINARY_OP" and step.argrepr != "[]")
        or (step.opname in _NAMING_OPERATIONS and isinstance(step.argval, str | int | float))
    ]
    return f"lambda({' '.join(words)})"


def _plain_function(function: Callable[..., object]) -> Plain:
    """Describe a function by its name, and by the numbers and text that were bound to it."""
    bound: list[object] = []
    if isinstance(function, functools.partial):
        bound = [*function.args, *(function.keywords[key] for key in sorted(function.keywords))]
    elif inspect.isfunction(function) and function.__name__ == "<lambda>":
        bound = [
            *inspect.getclosurevars(function).nonlocals.values(),
            *(function.__defaults__ or ()),
        ]
    values = [as_plain(value) for value in bound if isinstance(value, int | float | str)]
    return [function_name(function), *values] if values else function_name(function)


def as_plain(value: object, depth: int = 0) -> Plain:
    """Return numbers, text, functions and collections of them as JSON, or raise NotPlainError."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if inspect.isroutine(value) or isinstance(value, functools.partial | type):
        return _plain_function(value)
    if depth < _MAX_NESTING:
        if isinstance(value, set | frozenset):
            return sorted((as_plain(item, depth + 1) for item in value), key=repr)
        if isinstance(value, tuple | list | range):
            return [as_plain(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {str(as_plain(key)): as_plain(item, depth + 1) for key, item in value.items()}
    raise NotPlainError(type(value).__name__)
