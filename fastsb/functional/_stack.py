"""The masked residual layer and the stack of them, dense and convolutional."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb._compat import known_to_hold
from fastsb._types import Option, Pytree
from fastsb.functional._bfloat16 import is_faster_in_bfloat16, stack_in_bfloat16
from fastsb.functional._common import to_dtype_of
from fastsb.functional._stack_checks import check_layer, check_options, check_stack, check_units
from fastsb.functional._stack_op import HALF_OPTIONS, run_stack
from fastsb.kernels.arguments import RunningStats, StackOptions


def _stack(inputs: Sequence[Pytree], stats: RunningStats | None, options: StackOptions) -> Tensor:
    """Bring checked arguments to one dtype and run the stack.

    In eval(), a unit that training never saw live adds nothing.
    """
    h, masks, weight, *units = inputs
    if weight.dim() == 4:  # A signal is treated as an image of one line.
        lines = h.unsqueeze(-2), masks, weight.unsqueeze(-2), *units
        return _stack(lines, stats, options).squeeze(-2)
    dtype = torch.float64 if weight.dtype is torch.float64 else torch.float32
    if weight.dtype is not dtype:
        options = options._replace(half=HALF_OPTIONS[weight.dtype])
    working = stats
    if stats is not None and (options.fixed_stats or not stats[0].dtype is stats[1].dtype is dtype):
        # The statistics are copied, since a later training step may update the statistics before
        # this call's backward pass.
        working = stats[0].to(dtype, copy=True), stats[1].to(dtype, copy=True), stats[2]
        if options.fixed_stats:
            seen = stats[2] > 0
            if masks.dim() == 3:
                masks = masks * seen
            elif not (seen.is_cpu and known_to_hold(seen)):  # Masks for each row are large.
                masks = masks * seen[:, None]
    if not (options.saturated or masks.requires_grad):
        options = options._replace(saturated=True)
    inputs = h, masks, weight, *units
    if is_faster_in_bfloat16(inputs):
        out = stack_in_bfloat16(inputs, working, options)
    else:
        inputs = [t if t is None or t.dtype is dtype else t.to(dtype) for t in inputs]
        out = run_stack(inputs, working, options)
    if stats and working and not options.fixed_stats and working[0] is not stats[0]:
        stats[0].copy_(working[0])
        stats[1].copy_(working[1])
    return to_dtype_of(out, weight)


def _checked_stack(
    inputs: Sequence[Pytree], stats: RunningStats | None, options: StackOptions, dims: int
) -> Tensor:
    """Check the arguments and run the stack.

    `dims` is the number of axes that a filter slides along.
    """
    h, masks, weight, *units = inputs
    check_units(weight, units, stats, "(L, M)", check_stack(h, masks, weight, dims))
    return _stack(inputs, stats, options)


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
    activation: str = "leaky_relu",
    layer_norm: bool = False,
) -> Tensor:
    """Runs h <- BatchNorm(activation(W_k h + b_k)) z_k + h through L layers, for S samples.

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
        activation: "leaky_relu", "relu", "gelu" or "silu".
        layer_norm: W_k reads h standardised over the units. A gain and a shift there would add
            nothing to W_k and b_k, so there are none.

    Returns:
        (S, B, M).

    Examples:
        >>> h, masks, weight = torch.randn(8, 4), torch.rand(5, 2, 4), torch.randn(2, 4, 4)
        >>> fastsb.functional.masked_residual_stack(h, masks, weight).shape
        torch.Size([5, 8, 4])
    """
    options = check_options(
        running_stats,
        norm=norm,
        training=training,
        cutoff=cutoff,
        negative_slope=negative_slope,
        activation=activation,
        layer_norm=layer_norm,
    )
    return _checked_stack((h, masks, weight, bias, gain, shift), running_stats, options, dims=0)


def masked_residual_conv1d_stack(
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
    activation: str = "leaky_relu",
    layer_norm: bool = False,
) -> Tensor:
    """`masked_residual_conv_stack` on signals, with a result of (S, B, M, T).

    Args:
        h: (B, M, T) or (S, B, M, T).
        weight: (L, M, M, k) with k odd.

    Examples:
        >>> h, masks, weight = torch.randn(8, 4, 50), torch.rand(5, 2, 4), torch.randn(2, 4, 4, 3)
        >>> fastsb.functional.masked_residual_conv1d_stack(h, masks, weight).shape
        torch.Size([5, 8, 4, 50])
    """
    options = check_options(
        running_stats,
        norm=norm,
        training=training,
        cutoff=cutoff,
        negative_slope=negative_slope,
        activation=activation,
        layer_norm=layer_norm,
    )
    return _checked_stack((h, masks, weight, bias, gain, shift), running_stats, options, dims=1)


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
    activation: str = "leaky_relu",
    layer_norm: bool = False,
) -> Tensor:
    """`masked_residual_stack` on images: a unit is a channel, and only live filters are convolved.

    Batch norm pools the images and the pixels, and layer norm the channels of each pixel.

    Args:
        h: (B, M, H, W) or (S, B, M, H, W), contiguous or channels-last. The result,
            (S, B, M, H, W), has the same layout.
        masks: (S, L, M) or (S, L, B, M). Each covers a whole channel, in every image or in one.
        weight: (L, M, M, k, k) with k odd. Images are padded with zeros to keep their size.

    Examples:
        >>> h, weight = torch.randn(8, 4, 7, 7), torch.randn(2, 4, 4, 3, 3)
        >>> fastsb.functional.masked_residual_conv_stack(h, torch.rand(5, 2, 4), weight).shape
        torch.Size([5, 8, 4, 7, 7])
    """
    options = check_options(
        running_stats,
        norm=norm,
        training=training,
        cutoff=cutoff,
        negative_slope=negative_slope,
        activation=activation,
        layer_norm=layer_norm,
    )
    return _checked_stack((h, masks, weight, bias, gain, shift), running_stats, options, dims=2)


def sampled_stack(
    inputs: Sequence[Pytree],
    running_stats: RunningStats | None,
    *,
    pooled: bool,
    **settings: Option,
) -> Tensor:
    """Run a stack of any kind under masks that a sampler drew.

    A mask that has rounded to 1 has a negligible slope, so samples that agree in such masks share
    their work. With `pooled` the result is the mean over the pixels, (S, B, M). `settings` are the
    remaining arguments of `check_options`.
    """
    options = check_options(running_stats, saturated=True, pooled=pooled, **settings)
    return _checked_stack(inputs, running_stats, options, dims=inputs[2].dim() - 3)


def _layer(
    inputs: Sequence[Pytree], stats: RunningStats | None, options: StackOptions, dims: int
) -> Tensor:
    h, mask, weight, *units = inputs
    masks = check_layer(h, mask, weight, dims)
    check_units(weight, units, stats, "(M,)", (len(weight),))
    packed = [t if t is None else t[None] for t in (weight, *units)]
    out = _stack(
        (h, masks, *packed), stats and (stats[0][None], stats[1][None], stats[2][None]), options
    )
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
    activation: str = "leaky_relu",
    layer_norm: bool = False,
) -> Tensor:
    """One layer of `masked_residual_stack`, whose parameters here have no layer axis.

    The result has a sample axis if `h` or `mask` has three axes.

    Args:
        h: (B, M) or (S, B, M).
        mask: (M,), (S, 1, M) or (S, B, M). With two axes it is (B, M) for the first kind of `h`,
            and (S, M) for the second.
        weight: (M, M).

    Examples:
        >>> h, mask, weight = torch.randn(8, 4), torch.rand(4), torch.randn(4, 4)
        >>> fastsb.functional.masked_residual_linear(h, mask, weight).shape
        torch.Size([8, 4])
    """
    options = check_options(
        running_stats,
        norm=norm,
        training=training,
        cutoff=cutoff,
        negative_slope=negative_slope,
        activation=activation,
        layer_norm=layer_norm,
    )
    return _layer((h, mask, weight, bias, gain, shift), running_stats, options, dims=0)


def masked_residual_conv1d(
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
    activation: str = "leaky_relu",
    layer_norm: bool = False,
) -> Tensor:
    """One layer of `masked_residual_conv1d_stack`, with the masks of `masked_residual_linear`.

    Args:
        h: (B, M, T) or (S, B, M, T).
        weight: (M, M, k) with k odd.

    Examples:
        >>> h, mask, weight = torch.randn(8, 4, 50), torch.rand(4), torch.randn(4, 4, 3)
        >>> fastsb.functional.masked_residual_conv1d(h, mask, weight).shape
        torch.Size([8, 4, 50])
    """
    options = check_options(
        running_stats,
        norm=norm,
        training=training,
        cutoff=cutoff,
        negative_slope=negative_slope,
        activation=activation,
        layer_norm=layer_norm,
    )
    return _layer((h, mask, weight, bias, gain, shift), running_stats, options, dims=1)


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
    activation: str = "leaky_relu",
    layer_norm: bool = False,
) -> Tensor:
    """One layer of `masked_residual_conv_stack`, with the masks of `masked_residual_linear`.

    Args:
        h: (B, M, H, W) or (S, B, M, H, W).
        weight: (M, M, k, k) with k odd.

    Examples:
        >>> h, mask, weight = torch.randn(8, 4, 7, 7), torch.rand(4), torch.randn(4, 4, 3, 3)
        >>> fastsb.functional.masked_residual_conv2d(h, mask, weight).shape
        torch.Size([8, 4, 7, 7])
    """
    options = check_options(
        running_stats,
        norm=norm,
        training=training,
        cutoff=cutoff,
        negative_slope=negative_slope,
        activation=activation,
        layer_norm=layer_norm,
    )
    return _layer((h, mask, weight, bias, gain, shift), running_stats, options, dims=2)
