"""Finds the random numbers that a model could draw apart from those of fastsb's layers."""

import itertools
import random

import numpy as np
import torch
from numpy.random import mtrand
from torch import nn

from fastsb import _compat
from fastsb._graph import is_builtin
from fastsb.nn._reach import names_used_by, reachable_from

_RANDOM_LAYERS = _compat.DropoutBase, nn.RReLU, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d
_GENERATOR_TYPES = torch.Generator, np.random.Generator, np.random.BitGenerator, random.Random
# Code that uses one of these names makes a generator as it runs, or asks the operating system.
_ENTROPY_NAMES = {"Generator", "Random", "RandomState", "SystemRandom", "default_rng", "urandom"}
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


def has_private_generator(model: nn.Module) -> bool:
    """Return True if the model's code makes a generator, or can reach one that is not global.

    The search goes through attributes, hooks, closures and the globals that functions name. It
    takes the nearest objects first, and stops before it has read a large data set.
    """
    shared = torch.default_generator, mtrand.get_bit_generator(), random.random.__self__  # type: ignore[attr-defined]
    return any(
        isinstance(value, _GENERATOR_TYPES) or names_used_by(value) & _ENTROPY_NAMES
        for value in itertools.islice(reachable_from(model, avoiding=shared), _MOST_OBJECTS)
    )
