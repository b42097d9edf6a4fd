"""Users' arrays as checked tensors, and their division into batches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def as_tensor(name: str, values: Any) -> Tensor:
    """A tensor of finite numbers with rows on its first axis."""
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
    if values.numel() and not all(bool(v.isfinite()) for v in torch.aminmax(values)):
        where = tuple((~values.isfinite()).nonzero()[0].tolist())
        raise ValueError(
            f"{name} must be finite in {values.dtype}, got {values[where].item()} at index "
            f"{list(where)}; drop or fill that value"
        )
    return values


def as_inputs(name: str, values: Any, model: nn.Module) -> Tensor:
    """On the model's device in its dtype. Integers stay integers for a model with embeddings."""
    x, like = as_tensor(name, values), next(model.parameters(), None)
    if like is None:
        raise ValueError(f"model must have parameters, got {type(model).__name__} with none")
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    dtype = x.dtype if embeds and not x.is_floating_point() else like.dtype
    return check_finite(name, x.to(like.device, dtype))


def count_batches(rows: int, batch_size: int) -> int:
    """Batches are of nearly equal size, and never a lone row that batch norm could not use."""
    return rows if batch_size == 1 else max(1, min(-(-rows // batch_size), rows // 2))
