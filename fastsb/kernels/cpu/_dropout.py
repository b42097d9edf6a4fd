"""Launches the kernel that draws torch's dropout factors, several times as fast as torch does."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb import _compat
from fastsb.kernels import reference
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import empty


def _on_kernel(
    calls: Sequence[int], layers: Sequence[tuple[float, int]], generator: torch.Generator
) -> list[Tensor]:
    if min(calls) < 0 or not all(0 < rate <= 1 and count >= 0 for rate, count in layers):
        raise ValueError(f"dropout needs keep rates in (0, 1] and sizes, got {layers} and {calls}")
    factors = [empty(sum(calls) * count) for _, count in layers]
    words, used = _compat.twister_state(generator)
    starts = [joined.data_ptr() for joined in factors]
    used = native.dropout_factors(words.ctypes.data, used, calls, layers, starts)
    _compat.set_twister_state(generator, words, used)
    return factors


@functools.cache
def _draws_as_torch_does() -> bool:
    """Return whether the kernel draws the same numbers as torch.

    Builds of torch differ in this, since some draw with MKL.
    """
    results = []
    for draw in (_on_kernel, reference.dropout_factors):
        generator = torch.Generator().manual_seed(0)
        results.append([*draw([400], [(0.5, 1)], generator), generator.get_state()])
    return all(map(torch.equal, *results))


def dropout_factors(
    calls: Sequence[int], layers: Sequence[tuple[float, int]], generator: torch.Generator
) -> list[Tensor]:
    """Return what the reference does, and leave the generator as it would."""
    draw = _on_kernel if _draws_as_torch_does() else reference.dropout_factors
    return draw(calls, layers, generator)
