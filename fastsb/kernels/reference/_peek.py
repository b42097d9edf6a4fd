"""Looking at values to skip work or to check them, where tracing and transforms allow it."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def known_to_hold(condition: Tensor) -> bool:
    """Whether every element is true, for every item of a vmap. False if values cannot be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if condition.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    condition = torch.func.debug_unwrap(condition)
    return not (condition.is_meta or is_fake(condition)) and bool(condition.all())
