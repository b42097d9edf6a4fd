"""Tells whether a module still runs the code that torch or fastsb gave it.

A fused kernel or a CUDA graph does a module's work without calling its methods. That is right only
if the user has not customised the module: by a hook, by a subclass, or by replacing a method on the
instance or on its class.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph._nodes import UnsupportedError
from fastsb._graph._snapshot import Snapshot

_PACKAGES = "torch.", "fastsb."
# A subclass may override these, since they play no part in what a call computes.
_HARMLESS_METHODS = {"__init__", "extra_repr", "reset_parameters"}


class _ClassVerdict(NamedTuple):
    """The cached verdict on a class holds until a namespace or `__call__` changes."""

    is_builtin: bool
    has_library_methods: bool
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
        if callable(member) or inspect.ismethoddescriptor(member)
        if not inspect.isclass(
            get_origin(member) or member
        )  # An alias such as tuple[int] is a type.
    }


@_compat.assume_constant_result
def _is_library_code(method: object) -> bool:
    """Return whether torch or fastsb defines the method.

    The function's globals decide, because `functools.wraps` copies its `__module__`.
    """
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
        has_library_methods=has_library_methods,
        method_names=names,
        namespaces=[vars(base) for base in bases],
        copies=[dict(vars(base)) for base in bases],
        call=kind.__call__,
    )


def _current_verdict(kind: type) -> _ClassVerdict:
    verdict = _judge(kind)
    if verdict.namespaces != verdict.copies or verdict.call is not kind.__call__:
        _judge.cache_clear()
        verdict = _judge(kind)
    return verdict


@_compat.assume_constant_result
def _builtin_method_names(kind: type) -> frozenset[str] | None:
    """Return the names of the class's methods, or None if any of them is the user's."""
    verdict = _current_verdict(kind)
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


def is_torch_code(function: object) -> bool:
    return _is_library_code(function) and function.__module__.startswith("torch.")


def library_class(kind: type) -> type[nn.Module]:
    """Return the class itself, or its nearest base, that torch or fastsb defines."""
    return next(base for base in kind.__mro__ if base.__module__.startswith(_PACKAGES))


def check_tensor(tensor: Tensor, name: str) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise UnsupportedError(f"{name} is a {type(tensor).__name__}, and not a plain tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError(f"{name} is sparse or nested")
    if _compat.has_gradient_hooks(tensor):
        raise UnsupportedError(f"{name} has a gradient hook")


def _check_module(module: nn.Module, path: str) -> None:
    """Raise UnsupportedError if a call of the module could run more than its class's `forward`."""
    kind = type(module)
    if _compat.eager_attributes(module) or isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(f"{path} is compiled")
    if _compat.has_hooks(module):
        direction = "forward" if any(_compat.forward_hooks(module)) else "backward"
        raise UnsupportedError(f"{path} has a {direction} hook")
    if "parametrizations" in _compat.children(module):
        raise UnsupportedError(f"{path} has a parametrisation")
    if not (_compat.is_called_plainly(kind) or kind in (nn.ParameterList, nn.ParameterDict)):
        raise UnsupportedError(f"{path} has a __call__ of its own")
    base = library_class(kind)
    verdict = _current_verdict(base)
    if not verdict.has_library_methods:
        raise UnsupportedError(f"a method of {base.__name__} has been replaced")
    if replaced := [
        n for n in verdict.method_names & vars(module).keys() if callable(vars(module)[n])
    ]:
        raise UnsupportedError(f"{path}.{min(replaced)} has been replaced")
    for name, tensor in _compat.own_tensors(module):
        check_tensor(tensor, f"{path}.{name}")


def _watch_module(module: nn.Module, snapshot: Snapshot) -> None:
    names = _current_verdict(library_class(type(module))).method_names
    snapshot.watch(lambda: type(module))
    snapshot.watch(lambda: len(names.intersection(vars(module))))
    for registry in _compat.registries(module):
        snapshot.watch_contents(registry.values())
    for hooks in _compat.hook_registries(module):
        snapshot.watch_contents(hooks.values())
    for _, tensor in _compat.own_tensors(module):
        snapshot.watch_tensor(tensor)


def check_modules(root: nn.Module, path: str, snapshot: Snapshot) -> None:
    """Raise UnsupportedError if a call of any part could run more than its class's `forward`.

    The snapshot will notice if a part is customised or exchanged later.
    """
    for part_path, part in root.named_modules(prefix=path):
        _check_module(part, part_path)
        _watch_module(part, snapshot)
    for kind in {base for part in root.modules() for base in type(part).__mro__[:-1]}:
        snapshot.watch_contents(vars(kind).values())


def overridden_methods(module: nn.Module) -> set[str]:
    """Return the methods of torch's or fastsb's class that the user's subclass has redefined."""
    names = _current_verdict(library_class(type(module))).method_names - _HARMLESS_METHODS
    bases = [
        base for base in type(module).__mro__[:-1] if not base.__module__.startswith(_PACKAGES)
    ]
    return {name for base in bases for name in vars(base) if name in names}


def check_builtin(module: nn.Module, path: str) -> None:
    """Raise UnsupportedError if the module, which a builtin one may call, has code of a user's."""
    has_forward = type(module).forward is not nn.Module.forward
    is_holder = not has_forward and library_class(type(module)) is type(module)
    if not (is_holder or is_builtin(module)):
        raise UnsupportedError(f"{path} has code of its own, inside a layer that is not traced")


def check_attributes(module: nn.Module, path: str) -> None:
    """Raise UnsupportedError if an attribute makes builtin code do more than compute its output."""
    for name, value in vars(module).items():
        if callable(value) and not _compat.is_tensor_function(value):
            raise UnsupportedError(f"{path}.{name} is a function that is not traced")
    if getattr(module, "max_norm", None) is not None:
        raise UnsupportedError(f"{path} changes its own weights, since it has a max_norm")


def _is_torchs_own(namespace: object, name: str, value: object) -> bool:
    """Return False if a function of torch's has been replaced, even by another one of torch's."""
    if not (inspect.isbuiltin(value) or inspect.ismethoddescriptor(value)):
        if not _is_library_code(value):
            return False
        if namespace is Tensor:  # The operators of `Tensor` are other names for its methods.
            return True
    return getattr(value, "__name__", "").replace("_", "") == name.replace("_", "")


_NAMESPACES = {"torch": torch, "torch.nn.functional": F, "torch.Tensor": Tensor}


@functools.cache
def _patched_function() -> tuple[str | None, list[dict[str, object]]]:
    """Return the name of a function that has been replaced, and the namespaces that were read."""
    copies = [dict(vars(namespace)) for namespace in _NAMESPACES.values()]
    for (prefix, namespace), members in zip(_NAMESPACES.items(), copies, strict=True):
        for name in _compat.operation_names(namespace) & members.keys():
            value = members[name]
            if callable(value) and not _is_torchs_own(namespace, name, value):
                return f"{prefix}.{name}", copies
    return None, copies


def check_surroundings(snapshot: Snapshot) -> None:
    """Raise UnsupportedError if something outside a model changes what its operations do."""
    if _patched_function()[1] != [vars(namespace) for namespace in _NAMESPACES.values()]:
        _patched_function.cache_clear()
    if name := _patched_function()[0]:
        raise UnsupportedError(f"{name} has been replaced")
    if not all(map(_is_library_code, _compat.module_call_methods(nn.Module))):
        raise UnsupportedError("a method of Module has been replaced")
    if _compat.has_global_hooks():
        raise UnsupportedError("a hook is registered for every module")
    snapshot.watch(_compat.has_global_hooks)
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise UnsupportedError("autocast is on")
    if _compat.operations_are_intercepted():
        raise UnsupportedError("a mode, a transform or a tracer intercepts torch's operations")
