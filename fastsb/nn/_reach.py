"""Finds the objects that a user's code can get at, through attributes, closures and globals."""

import dis
import functools
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import cast

from torch import Tensor, nn

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fastsb"}
_MOST_ITEMS = 256  # A longer list holds data, and is judged by its start.
# Code that uses one of these names can find objects to which nothing refers it.
_LOOKUP_NAMES = {"globals", "eval", "exec", "modules", "import_module", "_getframe", "currentframe"}
_MOST_OBJECTS = 5000
# The constructor has run already. The other entry caches every class that `isinstance` was given.
_UNREAD_IN_CLASSES = "__init__", "_abc_impl"
_CONTAINERS = dict, list, set, CellType
_ASSIGNMENTS = dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_ATTR"]


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(code.co_names).union(*nested)


@functools.lru_cache(maxsize=1024)
def _names_assigned_in(code: CodeType) -> set[str]:
    nested = (_names_assigned_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return {s.argval for s in dis.get_instructions(code) if s.opcode in _ASSIGNMENTS}.union(*nested)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _named_values(namespace: Mapping[str, object], names: set[str]) -> list[object]:
    """Return the values of these names in a namespace, and in the modules among those values."""
    values: list[object] = []
    namespaces, seen = [namespace], set[ModuleType]()
    for scope in namespaces:
        for value in (scope[name] for name in names & scope.keys()):
            if not isinstance(value, ModuleType):
                values.append(value)
            elif value not in seen and not _is_library(value.__name__):
                seen.add(value)
                namespaces.append(vars(value))
    return values


def _referents(value: object) -> Iterable[object]:
    """Return the objects that the user's code can reach from `value` in one step."""
    if isinstance(value, FunctionType):
        held: list[object] = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if _is_library(value.__globals__.get("__name__")):
            return held
        names = _names_in(value.__code__)
        imported = {name: sys.modules[name] for name in names if name in sys.modules}
        return held + _named_values(value.__globals__, names) + _named_values(imported, names)
    if isinstance(value, type):
        bases = (base for base in value.__mro__ if not _is_library(base.__module__))
        items = (item for base in bases for item in vars(base).items())
        return [item for name, item in items if name not in _UNREAD_IN_CLASSES]
    if isinstance(value, weakref.ref):
        return [value()]
    if type(value) in (list, tuple):
        return cast(Sequence[object], value)[:_MOST_ITEMS]
    return () if isinstance(value, Tensor | ModuleType) else gc.get_referents(value)


def names_used_by(value: object) -> set[str]:
    """Return the globals and attributes that a function of the user's names. Others have none."""
    if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
        return _names_in(value.__code__)
    return set()


def reachable_from(root: object, avoiding: Iterable[object] = ()) -> Iterator[object]:
    """Yield each object that `root` leads to once, with the nearest first."""
    pending, seen = deque([root]), {id(value): value for value in avoiding}
    while pending:
        if id(value := pending.popleft()) not in seen:
            seen[id(value)] = value
            yield value
            pending.extend(_referents(value))


def _memory(tensor: Tensor) -> int:
    """Return the address that all views of a tensor share, or 0 if it has no plain storage."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def may_reach(root: object, model: nn.Module) -> bool:
    """Return False only if `root` is known to lead to no part of the model, to none of its memory,
    and to no Python state that the model's code reads, such as a global or a shared dict."""
    known = [*itertools.islice(reachable_from(model), _MOST_OBJECTS)]
    parts = {id(v) for v in (*model.modules(), *known) if isinstance(v, (nn.Module, *_CONTAINERS))}
    tensors = *model.parameters(), *model.buffers(), *(v for v in known if isinstance(v, Tensor))
    memory, names = {*map(_memory, tensors)}, set[str]().union(*map(names_used_by, known))

    def assigns_state(value: object) -> bool:
        if not (used := names_used_by(value)):
            return False
        assigned = _names_assigned_in(cast(FunctionType, value).__code__)
        return bool(assigned & names or ("setattr" in used and names))

    return any(
        count == _MOST_OBJECTS
        or id(value) in parts
        or type(value) in weakref.ProxyTypes
        or (isinstance(value, Tensor) and _memory(value) in memory)
        or not _LOOKUP_NAMES.isdisjoint(names_used_by(value))
        or assigns_state(value)
        for count, value in enumerate(reachable_from(root))
    )
