"""A model's inputs: a tensor, a tuple of positional arguments, or a mapping of keyword arguments.

Every tensor in them that has an axis has its rows on the first. A list or a tuple that is as long
as those tensors, and holds none itself, has a value for each row. Anything else is a constant.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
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


def _is_row_list(value: object, x: Inputs, rows: int) -> bool:
    """Return whether `value`, a part of `x`, is a plain sequence with an item for each row."""
    if value is x or type(value) not in (list, tuple, range):
        return False
    assert isinstance(value, Sequence)
    # A long list is judged by its start, so that taking a batch does not read all of it.
    return len(value) == rows and not row_tensors([*value[:16]])


def row_lists(x: Inputs) -> list[Sequence[object]]:
    if isinstance(x, Tensor):
        return []
    is_list = functools.partial(_is_row_list, x=x, rows=count_rows(x))
    return [*filter(is_list, _compat.tree_leaves(x, is_leaf=is_list))]


def take_rows(x: Inputs, rows: Tensor | slice) -> Inputs:
    """Return the given rows of every tensor and list that has rows, beside the constants."""
    if isinstance(x, Tensor):
        return x[rows] if isinstance(rows, slice) else x.index_select(0, rows.to(x.device))
    is_list = functools.partial(_is_row_list, x=x, rows=count_rows(x))

    def take(part: Inputs) -> Inputs:
        if not is_list(part):
            return take_rows(part, rows) if has_rows(part) else part
        if isinstance(rows, slice):
            return part[rows]
        items = [part[row] for row in rows.tolist()]
        return tuple(items) if isinstance(part, tuple) else items

    return _compat.tree_map(take, x, is_leaf=is_list)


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


def copy_inputs(x: Inputs) -> Inputs:
    if isinstance(x, Tensor):
        return x.clone()
    return _compat.tree_map(lambda part: part.clone() if isinstance(part, Tensor) else part, x)


def call(model: Callable[..., Any], x: Inputs, **more: Any) -> Any:
    """Call the model on a copy of the inputs, as its `forward` may change them in place."""
    x = copy_inputs(x)
    if isinstance(x, dict):
        return model(**x, **more)
    return model(*x, **more) if isinstance(x, tuple) else model(x, **more)


def repeat_rows(x: Inputs, rows: int) -> Inputs:
    """Return so many rows on the CPU, starting over where `x` has fewer."""
    repeated = take_rows(x, torch.arange(rows) % count_rows(x))
    return map_rows(lambda tensor: tensor.cpu().contiguous(), repeated)
