"""A model's inputs: a tensor, a tuple of positional arguments, or a mapping of keyword arguments.

Every tensor in them that has an axis has its rows on the first. A list or a tuple that is as long
as those tensors, and holds none itself, has a value for each row. Anything else is a constant,
as is a tensor that is marked as `Shared`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb._types import Option, Pytree
from fastsb.nn._modes import evaluating
from fastsb.nn._user_models import unwrapped

# This is any pytree of tensors. It also stands for targets, which have their rows in the same way.
Inputs = Pytree


class Shared:
    """Marks an input that has no rows, such as a graph, so that every call gets the whole of it.

    `fit`, `predict` and `sample` take it among a model's arguments. A sparse tensor needs no mark.
    The other inputs are cut into batches as usual, unless the rows depend on each other. That is
    so if all the inputs are shared, or if a shared matrix has a row and a column for each row, as
    an adjacency does. The model then always runs on all of its inputs, and rows are taken from its
    outputs. `fit` leaves out those whose class is -100.

    Args:
        value: A tensor or an array of any shape. A tuple or a mapping of them marks each.

    Examples:
        >>> class Diffusion(torch.nn.Linear):
        ...     def forward(self, x, adjacency):
        ...         return adjacency @ super().forward(x)
        >>> inputs = torch.randn(50, 8), fastsb.Shared(torch.eye(50))
        >>> fastsb.sample(Diffusion(8, 3), inputs, 4).shape
        torch.Size([4, 50, 3])
    """

    def __init__(self, value: Inputs) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Shared({type(self.value).__name__})"


class OutputRows(NamedTuple):
    """Stands for some rows of the output of a model that must run on all of its inputs."""

    numbers: Tensor
    inputs: Shared


def _is_sparse(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout is not torch.strided and not leaf.is_nested


def has_shared(x: Inputs) -> bool:
    if isinstance(x, Tensor):
        return _is_sparse(x)
    return any(isinstance(leaf, Shared) or _is_sparse(leaf) for leaf in _compat.tree_leaves(x))


def _without_marks(x: Inputs) -> Inputs:
    def unmarked(leaf: object) -> object:
        return _without_marks(leaf.value) if isinstance(leaf, Shared) else leaf

    return _compat.tree_map(unmarked, x)


def shared_tensors(x: Inputs) -> list[Tensor]:
    marked = [leaf for leaf in _compat.tree_leaves(x) if isinstance(leaf, Shared)]
    return [t for t in _compat.tree_leaves(_without_marks(marked)) if isinstance(t, Tensor)]


def as_marked_arguments(x: Inputs) -> Inputs:
    """Return a tuple or a dict in which each sparse or shared argument has its own mark."""
    if isinstance(x, Shared) and isinstance(x.value, Mapping):
        return {name: Shared(part) for name, part in x.value.items()}
    if isinstance(x, Shared) and isinstance(x.value, tuple):
        return tuple(map(Shared, x.value))
    x = dict(x) if isinstance(x, Mapping) else tuple(x) if isinstance(x, tuple | list) else (x,)
    return _compat.tree_map(lambda leaf: Shared(leaf) if _is_sparse(leaf) else leaf, x)


def _with_dependent_rows(x: Inputs, model: nn.Module) -> Inputs:
    """Return `OutputRows` if the inputs cannot be cut into rows, and otherwise `x` itself."""
    if row_tensors(x):
        rows = count_rows(x)
        if not any(tensor.shape[-2:] == (rows, rows) for tensor in shared_tensors(x)):
            return x
    with evaluating(model), torch.no_grad():
        outputs = row_tensors(call(model, x))
    if not outputs:
        raise TypeError("the model's output must hold a tensor with rows; return the predictions")
    return OutputRows(torch.arange(len(outputs[0]), device=outputs[0].device), Shared(x))


def has_rows(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def row_tensors(x: Inputs) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else [*filter(has_rows, _compat.tree_leaves(x))]


def count_rows(x: Inputs) -> int:
    return row_tensors(x)[0].shape[0]


def map_rows(function: Callable[..., Inputs], x: Inputs, *others: Inputs) -> Inputs:
    """Apply the function to each tensor with rows.

    `others` have the structure of x, and supply further arguments.
    """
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
    """Cut the inputs into parts of `size` rows. Inputs without any rows give one empty part."""
    return [take_rows(x, slice(i, i + size)) for i in range(0, max(count_rows(x), 1), size)]


def check_rows(name: str, x: Inputs) -> None:
    row_leaves = [(path, leaf) for path, leaf in _compat.named_leaves(name, x) if has_rows(leaf)]
    if not row_leaves:
        raise TypeError(
            f"{name} must hold a tensor with rows on its first axis, got a {type(x).__name__} with "
            "none; use torch.as_tensor, or a tokenizer's return_tensors='pt'"
        )
    for path, leaf in row_leaves:
        _checks.tensor(path, leaf)
        if len(leaf) != len(row_leaves[0][1]):
            raise ValueError(
                f"{path} must have the {len(row_leaves[0][1])} rows of {row_leaves[0][0]} on its "
                "first axis, "
                f"got shape {tuple(leaf.shape)}; wrap an input that has no rows in fastsb.Shared"
            )


def check_inputs(name: str, x: Inputs, model: nn.Module) -> Inputs:
    """Return `x` as a tensor, a plain tuple or a dict that `model` can be called with."""
    if isinstance(x, OutputRows):
        return x
    if is_shared := has_shared(x):
        x = as_marked_arguments(x)
    if not isinstance(x, tuple | list | Mapping):
        _checks.tensor(name, x)
        if x.dim() == 0:
            raise ValueError(f"{name} must have its rows on the first axis, got a scalar")
        return x
    x = dict(x) if isinstance(x, Mapping) else tuple(x)
    if row_tensors(x) or not is_shared:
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
    if is_shared:
        return _with_dependent_rows(x, model)
    return x[0] if isinstance(x, tuple) and len(x) == 1 and has_rows(x[0]) else x


def copy_inputs(x: Inputs) -> Inputs:
    if isinstance(x, Tensor):
        return x.clone()
    return _compat.tree_map(lambda part: part.clone() if isinstance(part, Tensor) else part, x)


def call(model: Callable[..., Inputs], x: Inputs, **more: Option) -> Inputs:
    """Call the model on a copy of the inputs, as its `forward` may change them in place."""
    if isinstance(x, OutputRows):
        axis, numbers = int(more.get("num_samples") is not None), x.numbers
        outputs = call(model, x.inputs.value, **more)
        return map_rows(lambda t: t.index_select(axis, numbers) if t.dim() > axis else t, outputs)
    x = copy_inputs(x if isinstance(x, Tensor) else _without_marks(x))
    if isinstance(x, dict):
        return model(**x, **more)
    return model(*x, **more) if isinstance(x, tuple) else model(x, **more)


def repeat_rows(x: Inputs, rows: int) -> Inputs:
    """Return `rows` rows on the CPU, starting over where `x` has fewer."""
    repeated = take_rows(x, torch.arange(rows) % count_rows(x))
    return map_rows(lambda tensor: tensor.cpu().contiguous(), repeated)
