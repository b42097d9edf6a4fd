"""Argument checks of the masked residual operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.kernels.arguments import ACTIVATIONS, RunningStats, StackOptions

# These describe the shapes of a weight and of a batch, indexed by the number of axes that a filter
# slides along.
_WEIGHT_AXES = "M, M)", "M, M, k) with k odd", "M, M, k, k) with k odd"
_BATCH_AXES = "B, M", "B, M, T", "B, M, H, W"


def check_activation(name: str) -> str:
    return _checks.choice("activation", name, ("relu", *ACTIVATIONS))


def check_options(
    stats: RunningStats | None,
    *,
    norm: bool,
    training: bool,
    cutoff: float | None,
    negative_slope: float,
    activation: str,
    layer_norm: bool,
    saturated: bool = False,
    pooled: bool = False,
) -> StackOptions:
    norm, training = _checks.boolean("norm", norm), _checks.boolean("training", training)
    if stats is not None and not norm:
        raise ValueError(
            "running_stats belong to batch norm, got norm=False; pass one or the other"
        )
    cutoff = -1.0 if cutoff is None else _checks.number("cutoff", cutoff, 0.0)
    slope, relu = _checks.number("negative_slope", negative_slope), activation == "relu"
    check_activation(activation)
    return StackOptions(
        norm=norm,
        fixed_stats=stats is not None and not training,
        cutoff=cutoff,
        slope=0.0 if relu else slope,
        saturated=saturated,
        pooled=pooled,
        activation=0 if relu else ACTIVATIONS.index(activation),
        layer_norm=_checks.boolean("layer_norm", layer_norm),
    )


def check_units(
    weight: Tensor,
    values: Sequence[Tensor | None],
    stats: RunningStats | None,
    axes: str,
    shape: tuple[int, ...],
) -> None:
    """Check that the bias, the gain, the shift and the running statistics have one value for each
    unit.
    """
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


def _check_weight(weight: Tensor, *, packed: bool, dims: int) -> int:
    """Check the weight, and return the width."""
    _checks.floating("weight", weight)
    shape = weight.shape[1:] if packed else weight.shape
    square = len(shape) == 2 + dims and shape[0] == shape[1]
    if not square or (dims and (shape[2] != shape[-1] or shape[2] % 2 == 0)):
        axes = "L, " * packed + _WEIGHT_AXES[dims]
        remedy = "; pack the layers' weights with torch.stack" * packed
        raise ValueError(f"weight must have shape ({axes}, got {tuple(weight.shape)}{remedy}")
    return shape[0]


def _check_input(h: Tensor, weight: Tensor, width: int, dims: int) -> torch.Size:
    """Check the input, and return its leading shape, (B,) or (S, B)."""
    _checks.alike("h", h, "weight", weight)
    axis = h.dim() - 1 - dims
    if axis not in (1, 2) or h.shape[axis] != width:
        row = _BATCH_AXES[dims]
        raise ValueError(
            f"h must have shape ({row}) or (S, {row}) with M = {width}, got {tuple(h.shape)}"
        )
    return h.shape[:axis]


def check_stack(h: Tensor, masks: Tensor, weight: Tensor, dims: int) -> tuple[int, int]:
    """Check a stack's arguments, and return the number of layers and the width."""
    width = _check_weight(weight, packed=True, dims=dims)
    layers, (*per_sample, batch) = weight.shape[0], _check_input(h, weight, width, dims)
    _checks.alike("masks", masks, "weight", weight)
    if masks.shape[1:] != ((layers, batch, width) if masks.dim() == 4 else (layers, width)):
        raise ValueError(
            f"masks must have shape (S, L, M) or (S, L, B, M) with L = {layers}, B = {batch} and "
            f"M = {width}, got {tuple(masks.shape)}"
        )
    if per_sample and per_sample[0] != masks.shape[0]:
        raise ValueError(
            f"h must have as many samples as masks ({masks.shape[0]}), got shape {tuple(h.shape)}; "
            "leave out its sample axis to share it between the samples"
        )
    return layers, width


def check_layer(h: Tensor, mask: Tensor, weight: Tensor, dims: int) -> Tensor:
    """Check one layer's arguments, and return its mask in the shape for a stack of one layer."""
    width = _check_weight(weight, packed=False, dims=dims)
    *per_sample, batch = _check_input(h, weight, width, dims)
    _checks.alike("mask", mask, "weight", weight)
    samples = per_sample[0] if per_sample else mask.shape[0] if mask.dim() == 3 else 1
    if mask.shape == (width,):
        return mask.expand(samples, 1, width)
    if mask.shape == (samples, 1, width):
        return mask
    if mask.shape == (samples, batch, width) or (not per_sample and mask.shape == (batch, width)):
        return mask.reshape(samples, 1, batch, width)
    if per_sample and mask.shape == (samples, width):
        return mask[:, None]
    two_axes = "(S, M)" if per_sample else "(B, M)"
    raise ValueError(
        f"mask must have shape (M,), {two_axes}, (S, 1, M) or (S, B, M) for h of shape "
        f"{tuple(h.shape)}, got {tuple(mask.shape)}; mask[:, None] gives one mask to each sample"
    )
