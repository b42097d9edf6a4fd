"""A model's inputs: a tensor, a tuple of positional arguments, or a mapping of keyword arguments.

Every tensor in them that has an axis has its rows on the first. Anything else is a constant.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb.nn._user_models import unwrapped

Inputs = Any  # also stands for targets, which have their rows in the same way


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def row_tensors(x: Inputs) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else [*filter(has_rows, _compat.tree_leaves(x))]


def count_rows(x: Inputs) -> int:
    return row_tensors(x)[0].shape[0]


def map_rows(function: Callable[..., Any], x: Inputs, *others: Inputs) -> Inputs:
    """`others` have the same structure, and their tensors are further arguments."""
    if isinstance(x, Tensor):
        return function(x, *others)
    return _compat.tree_map(lambda t, *rest: function(t, *rest) if has_rows(t) else t, x, *others)


def take_rows(x: Inputs, rows: Tensor | slice) -> Inputs:
    return map_rows(lambda t: t[rows], x)


def split_rows(x: Inputs, size: int) -> list[Inputs]:
    """No rows make one empty part."""
    return [take_rows(x, slice(i, i + size)) for i in range(0, max(count_rows(x), 1), size)]


def check_rows(name: str, x: Inputs) -> None:
    found = [(path, leaf) for path, leaf in _compat.named_leaves(name, x) if has_rows(leaf)]
    if not found:
        raise TypeError(
            f"{name} must hold a tensor with rows on its first axis, got a {type(x).__name__} with "
            "none; use torch.as_tensor, or a tokenizer's return_tensors='pt'"
        )
    for path, leaf in found:
        _checks.tensor(path, leaf)
        if len(leaf) != len(found[0][1]):
            raise ValueError(
                f"{path} must have the {len(found[0][1])} rows of {found[0][0]} on its first axis, "
                f"got shape {tuple(leaf.shape)}; expand a tensor that all rows share"
            )


def check_inputs(name: str, x: Any, model: nn.Module) -> Inputs:
    """`x` as a tensor, a plain tuple or a dict that `model` can be called with."""
    if not isinstance(x, tuple | list | Mapping):
        _checks.tensor(name, x)
        if x.dim() == 0:
            raise ValueError(f"{name} must have its rows on the first axis, got a scalar")
        return x
    x = dict(x) if isinstance(x, Mapping) else tuple(x)
    check_rows(name, x)
    signature = inspect.signature(unwrapped(model).forward)
    try:
        bound = signature.bind_partial(**x) if isinstance(x, dict) else signature.bind_partial(*x)
        if "num_samples" in bound.arguments:
            raise TypeError("one would be num_samples")
    except TypeError as error:
        raise TypeError(
            f"{name} must be arguments of forward({', '.join(signature.parameters)}), got a "
            f"{type(x).__name__} that is not ({error}); pass ({name},) to hand it over whole"
        ) from None
    return x[0] if isinstance(x, tuple) and len(x) == 1 and has_rows(x[0]) else x


def call(model: Callable[..., Any], x: Inputs, **more: Any) -> Any:
    if isinstance(x, dict):
        return model(**x, **more)
    return model(*x, **more) if isinstance(x, tuple) else model(x, **more)
