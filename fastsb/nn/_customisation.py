"""Tells whether a module still runs the code that torch or fastsb gave it.

A fused kernel or a CUDA graph does a module's work without calling its methods. That is right only
if the user has not customised the module: by a hook, by a subclass, or by replacing a method on the
instance or on its class.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from fastsb import _compat

_PACKAGES = "torch.", "fastsb."
# A subclass may override these, since they play no part in what a call computes.
_HARMLESS_METHODS = {"__init__", "extra_repr", "reset_parameters"}


class _ClassVerdict(NamedTuple):
    """The cached verdict on a class holds until a namespace or `__call__` changes."""

    is_builtin: bool
    method_names: frozenset[str]
    namespaces: list[Mapping[str, object]]
    copies: list[dict[str, object]]
    call: object


def _methods(kind: type) -> dict[str, object]:
    """Return the functions in the class's own namespace, with the getters of its properties."""
    members = {
        name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        for name, member in vars(kind).items()
    }
    return {
        name: member
        for name, member in members.items()
        if (callable(member) or inspect.ismethoddescriptor(member)) and not inspect.isclass(member)
    }


@_compat.assume_constant_result
def _is_library_code(method: object) -> bool:
    """Judge by a function's globals, because `functools.wraps` copies its `__module__`."""
    return inspect.isfunction(method) and all(
        getattr(function, "__globals__", {}).get("__name__", "").startswith(_PACKAGES)
        for function in (method, inspect.unwrap(method))
    )


@functools.lru_cache(maxsize=256)
def _judge(kind: type) -> _ClassVerdict:
    # nn.Module itself is left out, since other libraries add methods to it that no call runs.
    bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    library_bases = [base for base in (*bases, nn.Module) if base.__module__.startswith(_PACKAGES)]
    names = frozenset(name for base in library_bases for name in _methods(base))
    has_library_methods = _is_library_code(kind.__call__) and all(
        _is_library_code(method)
        for base in bases
        for name, method in _methods(base).items()
        if name in names - _HARMLESS_METHODS
    )
    home = getattr(inspect.getattr_static(kind, "forward"), "__module__", None) or ""
    return _ClassVerdict(
        is_builtin=has_library_methods and home.startswith(("torch.nn.modules.", "fastsb.")),
        method_names=names,
        namespaces=[vars(base) for base in bases],
        copies=[dict(vars(base)) for base in bases],
        call=kind.__call__,
    )


@_compat.assume_constant_result
def _builtin_method_names(kind: type) -> frozenset[str] | None:
    """Return the names of the class's methods, or None if any of them is the user's."""
    verdict = _judge(kind)
    if verdict.namespaces != verdict.copies or verdict.call is not kind.__call__:
        _judge.cache_clear()
        verdict = _judge(kind)
    return verdict.method_names if verdict.is_builtin else None


def is_builtin(module: nn.Module) -> bool:
    """Return True if the module itself, apart from its children, runs only library code."""
    names = _builtin_method_names(type(module))
    return names is not None and names.isdisjoint(vars(module)) and not _compat.has_hooks(module)


def is_unmodified(module: nn.Module | None, kind: type) -> bool:
    """Return True if the type is exactly `kind`, and the module is builtin and not compiled."""
    if module is None or type(module) is not kind:
        return False
    return is_builtin(module) and not _compat.eager_attributes(module)


def keeps_method(module: nn.Module, kind: type, name: str) -> bool:
    """Return True if the module's method `name` is the one that fastsb defines for `kind`.

    A shortcut may then compute the method's result without calling it. The answer is False if a
    subclass overrides the method, or if it was replaced on the instance or on a class.
    """
    method = getattr(type(module), name)
    return name not in vars(module) and method is getattr(kind, name) and _is_library_code(method)
