"""Inputs to try a model on, when the caller has given none."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


def _row_shapes(layer: nn.Module) -> list[tuple[int, ...]]:
    if features := getattr(layer, "in_features", None) or getattr(layer, "features", None):
        return [(features,)]
    if channels := getattr(layer, "in_channels", None) or getattr(layer, "channels", None):
        axes = 1 if isinstance(layer, nn.Conv1d) else 2
        return [(channels, *[side] * axes) for side in (8, 28, 32)]
    if features := getattr(layer, "num_features", None):
        return [(features,), (features, 8, 8)]
    return []


def plausible_inputs(model: nn.Module) -> Iterator[Tensor]:
    """Random batches that the first layer with a known width takes. The model may take none."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    generator = torch.Generator().manual_seed(0)
    if not like.is_meta:
        for shape in next(filter(None, map(_row_shapes, model.modules())), []):
            yield torch.randn(3, *shape, generator=generator, device="cpu").to(like)
