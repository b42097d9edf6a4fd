"""The blocks of an `AdaptiveDepth`: making them, and calling one."""

import inspect
from collections.abc import Iterable

from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Option, Options


def are_given(blocks: object) -> bool:
    return isinstance(blocks, list | tuple | nn.ModuleList | nn.Sequential)


def _checked(name: str, blocks: Iterable[nn.Module]) -> nn.ModuleList:
    blocks = list(blocks)
    for block in blocks:
        _checks.module(name, block)
    return nn.ModuleList(blocks)


def make_blocks(make_block: Option, features: int, count: int) -> nn.ModuleList:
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


def call_block(block: nn.Module, h: Tensor, arguments: Options) -> Tensor:
    """Call a block and check its output.

    If that is a tuple, such as a state with attention weights, its first item is used.
    """
    y = block(h, **arguments)
    y = y[0] if isinstance(y, tuple) and y else y
    _checks.floating("a block's output", y)
    _checks.shape("a block's output", y, "that of its input", h.shape)
    _checks.same_device("a block's output", y, "its input", h)
    return y
