"""An SB-LWTA convolution, its competition and its max pooling as one operation on a CPU.

Elsewhere, and for shapes that the kernel does not suit, the layer runs those three in turn.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from fastsb import _compat
from fastsb.functional._common import on_cpu_kernels, reference_gradients
from fastsb.kernels import cpu, reference
from fastsb.kernels.arguments import Convolution, ConvOptions

# The kernel computes this many images side by side, and oneDNN this many filters.
_LANES = 16
# Each group of images keeps its own gradient of the weights, which only enough pixels repay.
_MOST_WEIGHTS_PER_PIXEL = 32
# With more values than this in an image and its feature maps, a group of images no longer fits in
# the cache.
_MOST_VALUES = 1 << 17
# All that is done to a value of a feature map besides convolving takes about as long as this many
# multiply-adds: in the kernel, and in separate passes.
_FUSED_PASSES, _SEPARATE_PASSES = 60, 170
# The kernel's products are this much slower than oneDNN's when no lane of either is empty.
_SLOWER_PRODUCTS = 1.15
# This many multiply-adds take less time than the Python calls that a fused chain saves on a layer.
_NEGLIGIBLE_WORK = 1 << 23


def _with_empty_lanes(count: int) -> float:
    """Return the factor by which whole vectors enlarge the work on `count` items."""
    return math.ceil(count / _LANES) * _LANES / count


def suits_convolution_kernel(
    shape: Sequence[int], filters: int, options: ConvOptions, in_chain: bool
) -> bool:
    """Return True if the kernel takes images of this shape, and should be faster than torch.

    A chain that is fused as a whole saves enough elsewhere to make up for slower products.
    """
    if not options.fits(shape):
        return False
    (images, channels, height, width), (down, across) = shape, options.filter
    pixels = down.positions(height) * across.positions(width)
    depth = channels * down.size * across.size
    slowness = _with_empty_lanes(images) * (1 if in_chain else _SLOWER_PRODUCTS)
    cost = (depth + _FUSED_PASSES) * slowness
    if channels * height * width + filters * pixels > _MOST_VALUES:
        return False
    # Adding up the lanes of a weight's gradient costs about as much as a pixel for each lane.
    if in_chain and cost * images * filters * (pixels + _LANES) <= _NEGLIGIBLE_WORK:
        return True
    is_cheaper = cost <= depth * _with_empty_lanes(filters) + _SEPARATE_PASSES
    return is_cheaper and depth <= _MOST_WEIGHTS_PER_PIXEL * pixels


def has_convolution_kernel(x: Tensor, weight: Tensor) -> bool:
    """Return True if a call made now would reach the kernel, whose products need wide vectors.

    A mode that watches torch's operations, as a FLOP counter does, gets torch's convolution.
    """
    is_wide = on_cpu_kernels(x, weight) and cpu.native.active_isa() != "baseline"
    return is_wide and not _compat.operations_are_intercepted()


class _Context(FunctionCtx):
    options: ConvOptions
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, args: Convolution, *_: Tensor | None) -> tuple[Tensor, Tensor]:
        out, kl, tape = cpu.convolution(args, taped=True)
        ctx.options = args.options
        ctx.save_for_backward(tape, *args[:-1])  # type: ignore[arg-type]
        return out, kl

    @staticmethod
    def backward(ctx: _Context, grad: Tensor, grad_kl: Tensor) -> tuple[Tensor | None, ...]:
        (tape, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        args = Convolution._make([*tensors, ctx.options])
        if not torch.is_grad_enabled():
            return None, *cpu.convolution_backward(args, grad, grad_kl, tape, needs)

        def definition(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
            # A weight here would add the KL's gradient again in the next backward pass.
            unweighted = args._replace(kl_weight=torch.zeros_like(args.kl_weight))
            return reference.convolution(Convolution._make([*inputs, *unweighted[3:]]))

        grads = grad, grad_kl + args.kl_weight
        return None, *reference_gradients(definition, args[:3], needs, grads)


_apply = _compat.direct_apply(_Convolution)


def convolution(args: Convolution) -> tuple[Tensor, Tensor]:
    """Return the output and the winners' KL for each image, for arguments that suit the kernel."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in args[:3]):
        return _apply(args, *args[:3])
    return cpu.convolution(args, taped=False)[:2]
