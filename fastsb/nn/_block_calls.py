"""The blocks of an `AdaptiveDepth`: making them, calling one, and whether it adds a residual."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb.functional import at_least_float32

# torch's, and the base class of every layer in Hugging Face's transformers.
_WITH_RESIDUAL = {
    "TransformerEncoderLayer",
    "TransformerDecoderLayer",
    "GradientCheckpointingLayer",
}
_LEAST_CORRELATION, _LEAST_VALUES = 0.7, 64


def are_given(blocks: Any) -> bool:
    return isinstance(blocks, list | tuple | nn.ModuleList | nn.Sequential)


def _checked(name: str, blocks: Iterable[Any]) -> nn.ModuleList:
    blocks = list(blocks)
    for block in blocks:
        _checks.module(name, block)
    return nn.ModuleList(blocks)


def make_blocks(make_block: Any, features: int, count: int) -> nn.ModuleList:
    if are_given(make_block):
        return _checked("each block", make_block)
    if isinstance(make_block, nn.Module) or not callable(make_block):
        raise TypeError(
            f"make_block must be a function that returns a new block, or a list of blocks, got "
            f"{type(make_block).__name__}; pass lambda: YourBlock(...)"
        )
    try:
        inspect.signature(make_block).bind()
        arguments = []
    except TypeError:
        arguments = [features]
    return _checked("the result of make_block", (make_block(*arguments) for _ in range(count)))


def is_known_to_add_residual(block: nn.Module) -> bool:
    return any(kind.__name__ in _WITH_RESIDUAL for kind in type(block).__mro__)


def call_block(block: nn.Module, h: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Of a tuple, such as a state with its attention weights, the first item counts."""
    y = block(h, **arguments)
    y = y[0] if isinstance(y, tuple) and y else y
    _checks.floating("a block's output", y)
    _checks.shape("a block's output", y, "that of its input", h.shape)
    _checks.same_device("a block's output", y, "its input", h)
    return y


@torch.no_grad()
def follows_input(y: Tensor, h: Tensor) -> bool:
    """As the output of a block with a residual does, and that of a new branch does not."""
    if _compat.readable_values(y) is None or _compat.in_func_transform():
        return False
    pair = at_least_float32(torch.stack([y.flatten(), h.flatten().to(y.dtype)]))
    return y.numel() >= _LEAST_VALUES and bool(torch.corrcoef(pair)[0, 1] > _LEAST_CORRELATION)
