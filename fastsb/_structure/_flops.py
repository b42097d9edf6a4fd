"""Counts the FLOPs of products, convolutions and attention: two for each multiply-add."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastsb import _compat
from fastsb._types import Option
from fastsb.nn import Inputs, call, count_rows, take_rows


class WithoutFastPaths(TorchFunctionMode):
    """A mode that does nothing.

    Under any mode, torch's transformer layers avoid their fused path, which the counter does not
    know.
    """

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Option = (), kwargs: Option = None
    ) -> object:
        return func(*args, **(kwargs or {}))


def _attention(
    query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object
) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@contextmanager
def counting_flops() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the count so far."""
    # This import is late because it loads Triton, which decides at that moment whether to use its
    # interpreter.
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False, custom_mapping={_compat.cpu_attention: _attention})
    with torch.no_grad(), WithoutFastPaths(), counter:
        yield counter.get_total_flops


def flop_rows(x: Inputs) -> Inputs:
    """Return just enough rows to show that the first axis of the model's tensors is that of the
    rows.
    """
    return take_rows(x, slice(3))


def count_flops(model: nn.Module, x: Inputs) -> int:
    """Return the FLOPs for one row of x. Weights that are zero count too."""
    with counting_flops() as total:
        call(model, x)
    return round(total() / count_rows(x))
