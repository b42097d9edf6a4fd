"""Finds the random numbers that a model could draw apart from those of fastsb's layers."""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import is_builtin

_RANDOM_LAYERS = _compat.DropoutBase, nn.RReLU, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d
_GENERATOR_TYPES = torch.Generator, np.random.Generator, np.random.BitGenerator, random.Random
# Code that uses one of these names makes a generator as it runs, or asks the operating system.
_ENTROPY_NAMES = {"Generator", "Random", "RandomState", "SystemRandom", "default_rng", "urandom"}
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fastsb"}
_MOST_OBJECTS = 50_000


def runs_user_code(module: nn.Module) -> bool:
    """Return True if the module itself runs code that may draw from any generator."""
    known = is_builtin(module) and type(module).__module__.startswith(("torch.", "fastsb."))
    return not known or bool(_compat.eager_attributes(module))


def may_draw_from_torch(module: nn.Module) -> bool:
    is_random = isinstance(module, _RANDOM_LAYERS) or hasattr(module, "dropout")
    return is_random or runs_user_code(module)


def global_random_state(device: torch.device, *, beyond_torch: bool) -> list[object]:
    """Return a value that changes whenever a global generator is drawn from.

    It covers torch's generators for the CPU and `device`, and if asked, NumPy's and Python's.
    """
    states: list[object] = [torch.get_rng_state().numpy().tobytes()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
    if beyond_torch:
        leaves = _compat.tree_leaves(np.random.get_state(legacy=False))
        states += [random.getstate(), *(np.asarray(leaf).tobytes() for leaf in leaves)]
    return states


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(code.co_names).union(*nested)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _named_values(namespace: dict[str, object], names: set[str]) -> list[object]:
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
        return held + _named_values(value.__globals__, _names_in(value.__code__))
    if isinstance(value, type):
        bases = (base for base in value.__mro__ if not _is_library(base.__module__))
        return [item for base in bases for name, item in vars(base).items() if name != "__init__"]
    return () if isinstance(value, Tensor | ModuleType) else gc.get_referents(value)


def has_private_generator(model: nn.Module) -> bool:
    """Return True if the model's code makes a generator, or can reach one that is not global.

    The search goes through attributes, hooks, closures and the globals that functions name. It
    takes the nearest objects first, and stops before it has read a large data set.
    """
    shared = torch.default_generator, mtrand.get_bit_generator(), random.random.__self__  # type: ignore[attr-defined]
    pending, seen = deque[object]([model]), {id(generator): generator for generator in shared}
    while pending and len(seen) < _MOST_OBJECTS:
        if id(value := pending.popleft()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, _GENERATOR_TYPES):
            return True
        if (
            isinstance(value, FunctionType)
            and not _is_library(value.__globals__.get("__name__"))
            and _names_in(value.__code__) & _ENTROPY_NAMES
        ):
            return True
        pending.extend(_referents(value))
    return False
