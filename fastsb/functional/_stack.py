"""The masked residual layer and the stack of them."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.functional._common import narrow, reference_gradients
from fastsb.functional._stack_checks import check_input, check_options, check_stack, check_units
from fastsb.kernels import cpu, reference
from fastsb.kernels._selection import use_cpu_kernels
from fastsb.kernels._types import RunningStats, StackOptions


class _Stack(torch.autograd.Function):
    """Saves the inputs and a tape: the pre-activations of the live units."""

    @staticmethod
    def forward(ctx: Any, stats: Any, options: StackOptions, *inputs: Tensor | None) -> Tensor:
        out, tape = cpu.stack_with_tape(inputs, stats, options)
        ctx.save_for_backward(tape, *inputs)
        ctx.stats, ctx.options = stats if options.fixed_stats else None, options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tape, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, None, *cpu.stack_backward(grad, tape, inputs, needs, ctx.options)

        def definition(*tensors: Any) -> Tensor:
            return reference.stack(tensors, ctx.stats, ctx.options)

        return None, None, *reference_gradients(definition, inputs, needs, grad)


def _run(inputs: Sequence[Any], stats: Any, options: StackOptions) -> Tensor:
    """Runs tensors of one dtype, float32 or float64, on a backend."""
    h = inputs[0]
    if not (inputs[1].shape[0] and use_cpu_kernels(*inputs, *(stats or ()))):
        kind = h.device.type
        with torch.autocast(kind, enabled=False) if _checks.autocasting(h) else nullcontext():
            return reference.stack(inputs, stats, options)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return _Stack.apply(stats, options, *inputs)
    return cpu.stack(inputs, stats, options)


def _stack(inputs: Sequence[Any], stats: RunningStats | None, options: StackOptions) -> Tensor:
    """Brings checked arguments to one dtype, and applies the rule for units never observed."""
    h, masks, weight, *units = inputs
    dtype = torch.float64 if weight.dtype is torch.float64 else torch.float32
    working: Any = stats
    if stats is not None and options.fixed_stats:
        # Copies: a later training step may update the statistics before this call's backward pass.
        working = stats[0].to(dtype, copy=True), stats[1].to(dtype, copy=True), stats[2]
        seen = stats[2] > 0
        masks = masks * (seen if masks.dim() == 3 else seen[:, None])
    elif stats is not None and not (stats[0].dtype is stats[1].dtype is dtype):
        working = stats[0].to(dtype), stats[1].to(dtype), stats[2]
    inputs = [
        t if t is None or t.dtype is dtype else t.to(dtype) for t in (h, masks, weight, *units)
    ]
    out = _run(inputs, working, options)
    if stats is not None and working is not stats and not options.fixed_stats:
        stats[0].copy_(working[0])
        stats[1].copy_(working[1])
    return narrow(out, weight)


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
    shape = check_stack(h, masks, weight)
    options = check_options(norm, running_stats, training, cutoff, negative_slope)
    check_units(weight, (bias, gain, shift), running_stats, "(L, M)", shape)
    return _stack((h, masks, weight, bias, gain, shift), running_stats, options)


def _as_stack_masks(mask: Tensor, h: Tensor) -> Tensor:
    batch, width = h.shape[-2:]
    samples = h.shape[0] if h.dim() == 3 else mask.shape[0] if mask.dim() == 3 else 1
    if mask.shape == (width,):
        return mask.expand(samples, 1, width)
    if mask.shape == (samples, 1, width):
        return mask
    if mask.shape == (samples, batch, width) or (h.dim() == 2 and mask.shape == h.shape):
        return mask.reshape(samples, 1, batch, width)
    if h.dim() == 3 and mask.shape == (samples, width):
        return mask[:, None]
    two_axes = "(S, M)" if h.dim() == 3 else "(B, M)"
    raise ValueError(
        f"mask must have shape (M,), {two_axes}, (S, 1, M) or (S, B, M) for h of shape "
        f"{tuple(h.shape)}, got {tuple(mask.shape)}; mask[:, None] gives one mask to each sample"
    )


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
    _checks.floating("weight", weight)
    if weight.dim() != 2 or weight.shape[0] != weight.shape[1]:
        raise ValueError(f"weight must have shape (M, M), got {tuple(weight.shape)}")
    check_input(h, weight, len(weight))
    _checks.alike("mask", mask, "weight", weight)
    options = check_options(norm, running_stats, training, cutoff, negative_slope)
    check_units(weight, (bias, gain, shift), running_stats, "(M,)", (len(weight),))
    packed = [t if t is None else t[None] for t in (weight, bias, gain, shift)]
    stats: Any = running_stats and tuple(t[None] for t in running_stats)
    out = _stack((h, _as_stack_masks(mask, h), *packed), stats, options)
    return out if 3 in (h.dim(), mask.dim()) else out.squeeze(0)
