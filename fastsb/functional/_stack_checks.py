"""Argument checks of the masked residual operations."""

from typing import Any

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.kernels._types import StackOptions


def check_options(
    norm: bool, stats: Any, training: bool, cutoff: float | None, slope: float
) -> StackOptions:
    if stats is not None and not norm:
        raise ValueError(
            "running_stats belong to batch norm, got norm=False; pass one or the other"
        )
    return StackOptions(
        bool(norm),
        stats is not None and not training,
        -1.0 if cutoff is None else _checks.number("cutoff", cutoff, 0.0),
        _checks.number("negative_slope", slope),
    )


def check_units(
    weight: Tensor, values: tuple[Any, Any, Any], stats: Any, axes: str, shape: tuple[int, ...]
) -> None:
    """Bias, gain, shift and the running statistics: one value for each unit."""
    for name, value in zip(("bias", "gain", "shift"), values, strict=True):
        if value is not None:
            _checks.alike(name, value, "weight", weight)
            _checks.shape(name, value, axes, shape)
    if stats is None:
        return
    if not isinstance(stats, tuple | list) or len(stats) != 3:
        got = f"{len(stats)} items" if isinstance(stats, tuple | list) else type(stats).__name__
        raise TypeError(f"running_stats must be a tuple (mean, var, count), got {got}")
    mean, var, count = stats
    _checks.alike("running_stats mean", mean, "weight", weight)
    _checks.alike("running_stats var", var, "weight", weight)
    _checks.tensor("running_stats count", count)
    _checks.same_device("running_stats count", count, "weight", weight)
    if count.dtype is not torch.int64:
        raise TypeError(f"running_stats count must have dtype torch.int64, got {count.dtype}")
    for value in stats:
        _checks.shape("each of running_stats", value, axes, shape)
        if value.requires_grad or not value.is_contiguous():
            raise ValueError(
                "running_stats are updated in place, so they must be contiguous and must not "
                f"require grad; got strides {value.stride()}, requires_grad={value.requires_grad}"
            )


def check_input(h: Tensor, weight: Tensor, width: int) -> None:
    _checks.alike("h", h, "weight", weight)
    if h.dim() not in (2, 3) or h.shape[-1] != width:
        raise ValueError(
            f"h must have shape (B, M) or (S, B, M) with M = {width}, got {tuple(h.shape)}"
        )


def check_stack(h: Tensor, masks: Tensor, weight: Tensor) -> tuple[int, int]:
    """Returns the layers and the width."""
    _checks.floating("weight", weight)
    if weight.dim() != 3 or weight.shape[1] != weight.shape[2]:
        raise ValueError(
            f"weight must have shape (L, M, M), got {tuple(weight.shape)}; "
            "pack the layers' weights with torch.stack"
        )
    layers, width, _ = weight.shape
    check_input(h, weight, width)
    _checks.alike("masks", masks, "weight", weight)
    batch = h.shape[-2]
    if masks.shape[1:] != (layers, width) and masks.shape[1:] != (layers, batch, width):
        raise ValueError(
            f"masks must have shape (S, L, M) or (S, L, B, M) with L = {layers}, B = {batch} and "
            f"M = {width}, got {tuple(masks.shape)}"
        )
    if h.dim() == 3 and h.shape[0] != masks.shape[0]:
        raise ValueError(
            f"h must have as many samples as masks ({masks.shape[0]}), got shape {tuple(h.shape)}; "
            "pass h as (B, M) to share it between the samples"
        )
    return layers, width
