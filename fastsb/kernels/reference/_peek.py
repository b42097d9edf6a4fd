"""Looking at values to skip work or to check them, where tracing and transforms allow it."""

import torch
from torch import Tensor

from fastsb import _compat


def readable_values(tensor: Tensor) -> Tensor | None:
    """The plain tensor, with further axes under vmap; None where its values cannot be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    tensor = torch.func.debug_unwrap(tensor)
    return None if tensor.is_meta or _compat.is_fake(tensor) else tensor


def known_to_hold(condition: Tensor) -> bool:
    values = readable_values(condition)
    return values is not None and bool(values.all())
