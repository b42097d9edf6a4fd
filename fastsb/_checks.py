"""Argument checks. Each error says what was expected, what arrived and what to do."""

import math
import numbers
from collections.abc import Collection
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class InvalidSticksError(ValueError):
    """The parameters of a Beta distribution are not positive and finite."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        name, values = ("b", b) if bool(((a > 0) & a.isfinite()).all()) else ("a", a)
        bad = values[~((values > 0) & values.isfinite())][0].item()
        super().__init__(
            f"{name} must be positive and finite, got {bad}; "
            "learn its logarithm, and lower the learning rate if training diverged"
        )


def integer(name: str, value: object, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if not minimum <= value <= maximum:
        bound = f"at least {minimum}" if value < minimum else f"at most {maximum}"
        raise ValueError(f"{name} must be {bound}, got {value}")
    return value


def boolean(name: str, value: object) -> bool:
    """Return the value as a bool. NumPy's and torch's booleans, 0, 1 and None are accepted too."""
    if type(value) is bool:
        return value
    plain = value
    if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
        plain = value.item()
    if plain is not None and not (isinstance(plain, int | float) and plain in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(plain)


def progress(value: object) -> bool | str | None:
    """Return whether to show a progress bar, or its label. None means only on a terminal."""
    return value if value is None or isinstance(value, str) else boolean("progress", value)


def seed(value: object) -> int:
    """Return the user's seed, or draw one from torch's generator if it is None."""
    if value is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return integer("seed", value, 0, 2**63 - 1)


def number(name: str, value: object, minimum: float = -math.inf, below: float = math.inf) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        value = float(value)
    if not (minimum <= value < below and value > -math.inf):
        bounds = f" and at least {minimum:g}" if minimum > -math.inf else ""
        bounds += f" and below {below:g}" if below < math.inf else ""
        raise ValueError(f"{name} must be finite{bounds}, got {value}")
    return value


def positive(name: str, value: object) -> float:
    value = number(name, value)
    if not 1e-30 <= value <= 1e30:  # The kernels take both the value and its inverse as float32.
        raise ValueError(f"{name} must be positive (1e-30 to 1e30), got {value}")
    return value


def share(name: str, value: object) -> float | None:
    """Return a number above 0 and at most 1, or None if the value is None."""
    if value is None:
        return None
    if not 0 < (value := number(name, value)) <= 1:
        raise ValueError(f"{name} must be a share above 0 and at most 1, got {value}")
    return value


def share_of_run(name: str, value: object) -> float:
    if (value := number(name, value, 0.0)) > 1:
        raise ValueError(f"{name} must be a share of the run, 0 to 1, got {value}")
    return value


def positive_pair(name: str, value: object) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of positive numbers, got {value!r}")
    return positive(f"{name}[0]", value[0]), positive(f"{name}[1]", value[1])


def xy_pair(name: str, value: object) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (x, y), got {type(value).__name__}")


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def floating_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")


def installed(package: str, extra: str, purpose: str) -> ModuleType:
    """Import a package that one of fastsb's extras brings."""
    try:
        return import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the package {error.name}; pip install 'fastsb[{extra}]'"
        ) from error


def module(name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}")


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(value).__name__}; use torch.as_tensor"
        )
    if value.layout is not torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {kind}; make it dense first")
    return value


def floating(name: str, value: object) -> Tensor:
    value = tensor(name, value)
    if value.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must have a floating-point dtype, got {value.dtype}; call .float() on it"
        )
    return value


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if not (value.is_cpu and other.is_cpu) and value.device != other.device:
        raise ValueError(
            f"{name} must be on the device of {other_name} ({other.device}), got {value.device}; "
            "move it with .to()"
        )


def alike(name: str, value: object, other_name: str, other: Tensor) -> None:
    """Check that the value is a floating-point tensor with the device and the dtype of `other`.

    Under autocast the dtypes may differ.
    """
    if isinstance(value, Tensor) and value.is_cpu and other.is_cpu:  # This is the common case.
        dtype, dense = value.dtype, value.layout is torch.strided and not value.is_nested
        if dtype is other.dtype and dense and dtype in _FLOATS:
            return
    value = floating(name, value)
    same_device(name, value, other_name, other)
    if value.dtype is not other.dtype and not autocasting(other):
        raise TypeError(
            f"{name} must have the dtype of {other_name} ({other.dtype}), got {value.dtype}; "
            "convert it with .to()"
        )


def shape(name: str, value: Tensor, axes: str, expected: tuple[int, ...]) -> None:
    if value.shape != expected:
        raise ValueError(
            f"{name} must have shape {axes} = {tuple(expected)}, got {tuple(value.shape)}"
        )


def autocasting(value: Tensor) -> bool:
    kind = "cpu" if value.is_cpu else value.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)
