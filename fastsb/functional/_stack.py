"""The masked residual layer and the stack of them, dense and convolutional."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsb.functional._bfloat16 import is_faster_in_bfloat16, stack_in_bfloat16
from fastsb.functional._common import to_dtype_of
from fastsb.functional._stack_checks import check_layer, check_options, check_stack, check_units
from fastsb.functional._stack_op import run_stack
from fastsb.kernels.arguments import RunningStats, StackOptions

_HALVES = {torch.float16: 1, torch.bfloat16: 2}


def _stack(inputs: Sequence[Any], stats: RunningStats | None, options: StackOptions) -> Tensor:
    """Brings checked arguments to one dtype, and applies the rule for units never observed."""
    h, masks, weight, *units = inputs
    dtype = torch.float64 if weight.dtype is torch.float64 else torch.float32
    if weight.is_cuda and torch.is_autocast_enabled("cuda"):
        options = options._replace(half=_HALVES.get(torch.get_autocast_dtype("cuda"), 0))
    elif weight.dtype is not dtype:
        options = options._replace(half=_HALVES[weight.dtype])
    working: Any = stats
    if stats is not None and (options.fixed_stats or not stats[0].dtype is stats[1].dtype is dtype):
        # Copies: a later training step may update the statistics before this call's backward pass.
        working = stats[0].to(dtype, copy=True), stats[1].to(dtype, copy=True), stats[2]
        if options.fixed_stats:
            seen = stats[2] > 0
            masks = masks * (seen if masks.dim() == 3 else seen[:, None])
    if not masks.requires_grad:
        options = options._replace(saturated=True)
    inputs = h, masks, weight, *units
    if is_faster_in_bfloat16(inputs):
        out = stack_in_bfloat16(inputs, working, options)
    else:
        inputs = [t if t is None or t.dtype is dtype else t.to(dtype) for t in inputs]
        out = run_stack(inputs, working, options)
    if stats is not None and not options.fixed_stats and working[0] is not stats[0]:
        stats[0].copy_(working[0])
        stats[1].copy_(working[1])
    return to_dtype_of(out, weight)


def masked_residual_stack(
    h: Tensor,
    masks: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: bool = True,
    running_stats: RunningStats | None = None,
    training: bool = True,
    cutoff: float | None = 1e-4,
    negative_slope: float = 0.01,
) -> Tensor:
    """Runs h <- BatchNorm(LeakyReLU(W_k h + b_k)) z_k + h through L layers, for S samples.

    Only live units are computed, and only to each sample's depth.

    Args:
        h: (B, M), shared by the samples, or (S, B, M).
        masks: (S, L, M) for one mask per unit, or (S, L, B, M) for one per row and unit.
        weight: (L, M, M), each slice as in `nn.Linear`.
        bias: (L, M) or None.
        gain: (L, M) or None. Scales the activation, with or without `norm`.
        shift: (L, M) or None. Added after the gain.
        norm: Standardise each unit over the B rows, separately for each sample.
        running_stats: (mean, var, count), each (L, M), with count in int64 and zero at first.
            Without them `norm` always uses the batch.
        training: Use the batch's statistics and update the running ones, given two rows or more.
            Otherwise use the running ones; a unit whose count is zero then adds nothing.
        cutoff: A mask of this magnitude or less is exactly zero: it has no output and no gradient,
            and updates no statistics. None computes everything, as straight-through masks need.
        negative_slope: Of the LeakyReLU.

    Returns:
        (S, B, M).
    """
    shape = check_stack(h, masks, weight, images=False)
    options = check_options(norm, running_stats, training, cutoff, negative_slope)
    check_units(weight, (bias, gain, shift), running_stats, "(L, M)", shape)
    return _stack((h, masks, weight, bias, gain, shift), running_stats, options)


def masked_residual_conv_stack(
    h: Tensor,
    masks: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: bool = True,
    running_stats: RunningStats | None = None,
    training: bool = True,
    cutoff: float | None = 1e-4,
    negative_slope: float = 0.01,
) -> Tensor:
    """`masked_residual_stack` on images: a unit is a channel, and only live filters are convolved.

    `h` is (B, M, H, W) or (S, B, M, H, W), contiguous or channels-last, and the result
    (S, B, M, H, W) has the same layout. `weight` is (L, M, M, k, k) with k odd; images are padded
    with zeros to keep their size. A mask covers a whole channel, in every image or in one. Batch
    norm pools the images and the pixels.
    """
    shape = check_stack(h, masks, weight, images=True)
    options = check_options(norm, running_stats, training, cutoff, negative_slope)
    check_units(weight, (bias, gain, shift), running_stats, "(L, M)", shape)
    return _stack((h, masks, weight, bias, gain, shift), running_stats, options)


def sampled_stack(
    inputs: Sequence[Any], running_stats: RunningStats | None, *, pooled: bool, **settings: Any
) -> Tensor:
    """Either stack, under masks that a sampler drew. One that has rounded to 1 has no slope to
    speak of, so samples that agree in such masks share their work. With `pooled` the result is the
    mean over the pixels, (S, B, M). `settings` are the rest of `check_options`."""
    h, masks, weight, *units = inputs
    shape = check_stack(h, masks, weight, images=weight.dim() == 5)
    options = check_options(stats=running_stats, **settings)
    check_units(weight, units, running_stats, "(L, M)", shape)
    return _stack(inputs, running_stats, options._replace(saturated=True, pooled=pooled))


def _layer(inputs: Sequence[Any], stats: Any, options: StackOptions, images: bool) -> Tensor:
    h, mask, weight, *units = inputs
    masks = check_layer(h, mask, weight, images)
    check_units(weight, units, stats, "(M,)", (len(weight),))
    packed = [t if t is None else t[None] for t in (weight, *units)]
    out = _stack((h, masks, *packed), stats and tuple(t[None] for t in stats), options)
    return out if h.dim() == out.dim() or mask.dim() == 3 else out.squeeze(0)


def masked_residual_linear(
    h: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: bool = True,
    running_stats: RunningStats | None = None,
    training: bool = True,
    cutoff: float | None = 1e-4,
    negative_slope: float = 0.01,
) -> Tensor:
    """One layer of `masked_residual_stack`, whose parameters here have no layer axis.

    `h` is (B, M) or (S, B, M). `mask` is (M,), (S, 1, M) or (S, B, M); with two axes it is (B, M)
    for the first kind of `h` and (S, M) for the second. The result has a sample axis if `h` or
    `mask` has three axes.
    """
    options = check_options(norm, running_stats, training, cutoff, negative_slope)
    return _layer((h, mask, weight, bias, gain, shift), running_stats, options, images=False)


def masked_residual_conv2d(
    h: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: bool = True,
    running_stats: RunningStats | None = None,
    training: bool = True,
    cutoff: float | None = 1e-4,
    negative_slope: float = 0.01,
) -> Tensor:
    """One layer of `masked_residual_conv_stack`, with the masks of `masked_residual_linear`."""
    options = check_options(norm, running_stats, training, cutoff, negative_slope)
    return _layer((h, mask, weight, bias, gain, shift), running_stats, options, images=True)
