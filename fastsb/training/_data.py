"""Users' arrays as checked tensors, and their division into batches."""

import inspect
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb.nn import (
    Inputs,
    Shared,
    as_marked_arguments,
    check_inputs,
    check_rows,
    has_shared,
    row_tensors,
    shared_tensors,
    unwrapped,
)


def as_tensor(name: str, values: Inputs) -> Tensor:
    """Return the values as a tensor of real numbers with rows on its first axis."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold numbers, got dtype {array.dtype}; encode it first")
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if values.dim() == 0 or values.is_complex():
        raise ValueError(
            f"{name} must hold real numbers with rows on its first axis, got shape "
            f"{tuple(values.shape)} and dtype {values.dtype}"
        )
    return values.detach()


def check_finite(name: str, values: Tensor) -> Tensor:
    # The extremes show any NaN or infinity without a temporary as large as the data.
    if values.numel() and not all(math.isfinite(v.item()) for v in torch.aminmax(values)):
        where = tuple((~values.isfinite()).nonzero()[0].tolist())
        raise ValueError(
            f"{name} must be finite in {values.dtype}, got {values[where].item()} at index "
            f"{list(where)}; drop or fill that value"
        )
    return values


def _is_array(value: Inputs) -> bool:
    return isinstance(value, Tensor) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def _are_arguments(values: Inputs, model: nn.Module) -> bool:
    """Return whether the values are several arguments of `forward`.

    A tuple can also be the rows of one array, as a list is.
    """
    if isinstance(values, Mapping):
        return True
    if not isinstance(values, tuple) or not all(
        _is_array(part) or isinstance(part, Mapping | tuple | list) for part in values[:1]
    ):
        return False
    if not any(_is_array(part) or isinstance(part, Mapping) for part in values):
        return bool(row_tensors(values))
    if not all(map(_is_array, values)) or len({tuple(np.shape(part)) for part in values}) > 1:
        return True
    if len(values) == 1:
        return np.ndim(values[0]) > 1
    try:
        bound = inspect.signature(unwrapped(model).forward).bind_partial(*values)
    except TypeError:
        return False
    return "num_samples" not in bound.arguments


def as_tree(name: str, values: Inputs, like: Tensor) -> Inputs:
    """Convert arrays to tensors on the device of `like`.

    Floating-point ones also take its dtype.
    """

    def convert(value: Inputs, where: str) -> Inputs:
        if isinstance(value, Shared):
            return Shared(convert(value.value, where))
        if isinstance(value, Mapping):
            return {key: convert(part, f"{where}[{key!r}]") for key, part in value.items()}
        if isinstance(value, tuple | list) and (
            row_tensors(_compat.tree_map(as_array, value)) or has_shared(value)
        ):
            parts = [convert(part, f"{where}[{i}]") for i, part in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
        if not isinstance(value := as_array(value, where), Tensor):
            return value
        return value.detach().to(like.device, like.dtype if value.is_floating_point() else None)

    def as_array(value: Inputs, where: str = name) -> Inputs:
        if isinstance(value, Mapping):
            return _compat.tree_map(as_array, dict(value))
        plain = isinstance(value, Tensor) or not _is_array(value)
        return value if plain else as_tensor(where, value)

    tree = convert(values, name)
    if not has_shared(tree):
        check_rows(name, tree)
    return tree


def as_inputs(name: str, values: Inputs, model: nn.Module, *, may_share: bool = False) -> Inputs:
    """Return checked inputs on the model's device and in its dtype.

    Integers stay integers in a tuple or a mapping, and for a model with embeddings.
    """
    like = next(model.parameters(), None)
    if like is None:
        raise ValueError(f"model must have parameters, got {type(model).__name__} with none")
    # A list of numbers is one array, and may be too long to look through.
    is_shared = not isinstance(values, list) and has_shared(values)
    if is_shared and not may_share:
        raise TypeError(
            f"{name} must hold only dense tensors with rows, got a sparse or Shared one. Only fit, "
            "predict and sample take those, and not from a loader; keep it in the model as a buffer"
        )
    if is_shared or _are_arguments(values, model):
        x = as_tree(name, as_marked_arguments(values) if is_shared else values, like)
        x_checked = check_inputs(name, x, model)
        shared = [(f"a shared input of {name}", part) for part in shared_tensors(x)]
        for path, leaf in (*_compat.named_leaves(name, x), *shared):
            is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided
            if is_dense and leaf.is_floating_point():
                check_finite(path, leaf.clamp(min=0))  # An attention mask may hold -inf.
        return x_checked
    x = as_tensor(name, values)
    if x.is_floating_point():
        return check_finite(name, x.to(like.device, like.dtype))
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    return check_finite(name, x.to(like.device, x.dtype if embeds else like.dtype))


def count_batches(rows: int, batch_size: int) -> int:
    """Return the number of batches.

    They have nearly equal sizes, and none is a single row, which batch norm could not use.
    """
    return rows if batch_size == 1 else max(1, min(-(-rows // batch_size), rows // 2))
