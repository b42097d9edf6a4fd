"""The random factors of several dropout layers, as torch's own would draw them on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor


def dropout_factors(
    calls: Sequence[int], layers: Sequence[tuple[float, int]], generator: torch.Generator
) -> list[Tensor]:
    """Return each layer's factors, flattened and joined over the calls of a model.

    Args:
        calls: The number of rows in each call, which runs the layers in turn.
        layers: Each has its keep rate, and the number of its factors for one row.
        generator: The source of the random numbers.
    """
    factors: list[list[Tensor]] = [[] for _ in layers]
    for rows in calls:
        for parts, (keep_rate, count) in zip(factors, layers, strict=True):
            kept = torch.empty(rows * count, dtype=torch.float32, device="cpu")
            parts.append(kept.bernoulli_(keep_rate, generator=generator).div_(keep_rate))
    return [torch.cat(parts) for parts in factors]
