"""Removes dead blocks, filters and inputs from the tensors of plain layers, without changing the
outputs.

A block is dead if the next layer reads none of it. A block without weights gives a constant, which
moves into the next layer's bias, and the block is then dead too.
"""

from itertools import pairwise
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fusion

from fastsb._structure._removal import axes_of_side, keep_entries
from fastsb._types import AnyModule
from fastsb.nn import ResponseNorm, Select, Winners, set_affine, with_tensors

_VECTOR_WIDTH = 16  # The widest vector holds this many floats.

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Dropout)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Dropout2d)
# These modules may stand between two layers. Each keeps the channels apart, or mixes them in a
# known way.
_TRANSPARENT_LAYERS = (*_ELEMENTWISE, *_POOLS, *_NORMS, Winners, ResponseNorm, nn.Flatten)


def _inputs(layers: list[nn.Module], row: Tensor) -> list[Tensor]:
    """Return the input of each layer, followed by the output of the last."""
    values = [row]
    for layer in layers:
        values.append(layer(values[-1].clone()))
    return values


def _is_affine(layer: nn.Module | None) -> TypeGuard[nn.Linear | nn.Conv2d]:
    return type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)


def _keep(layer: nn.Module, side: str, kept: Tensor) -> None:
    """Keep some of a layer's "in" or "out" channels, with the variances of their weights."""
    if isinstance(layer, ResponseNorm):
        keep_entries(layer, {("positions", 0): kept, ("channels", 0): kept})
    elif isinstance(layer, (nn.Linear, nn.Conv2d, *_NORMS)):
        axes = axes_of_side(layer, side, kept)
        if hasattr(layer, "variance"):
            axes["variance", int(side == "in")] = kept
        keep_entries(layer, axes)


def _absorb(second: nn.Linear | nn.Conv2d, constant: Tensor, arriving: Tensor) -> None:
    """Move the constant channels of `arriving` (channels, pixels) into the bias, where that is
    exact.
    """
    weight = second.weight.reshape(len(second.weight), len(constant), -1)
    if isinstance(second, nn.Conv2d):
        padded = second.padding not in ((0, 0), "valid") and second.padding_mode == "zeros"
        constant = constant & (arriving == (0 if padded else arriving[:, :1])).all(1)
        arriving = arriving[:, :1]
    shift = (weight * arriving)[:, constant].sum((1, 2))
    bias = second.bias
    if shift.any():
        bias = shift if bias is None else bias + shift
    set_affine(second, (weight * ~constant[:, None]).reshape(second.weight.shape), bias)


def _prune_pair(layers: list[AnyModule], inputs: list[Tensor]) -> bool:
    """Drop the dead blocks between layers[0] and layers[-1], and return whether there were any."""
    first, *between, second = layers
    channels, block = len(first.weight), 1
    mixed = torch.zeros(channels, dtype=torch.bool, device=first.weight.device)
    empty = ~first.weight.flatten(1).any(1)
    for layer, h in zip(between, inputs[1:], strict=False):
        if isinstance(layer, Winners):
            block *= layer.competitors
            empty = empty.view(-1, block).all(1).repeat_interleave(block)
        # Only a channel of zeros has no effect on its neighbours.
        elif isinstance(layer, ResponseNorm):
            mixed |= ~empty | h.reshape(channels, -1).any(1)
    _absorb(second, empty & ~mixed, inputs[-1].reshape(channels, -1))
    read = second.weight.reshape(len(second.weight), channels, -1).any(2).any(0) | mixed
    live = read.view(-1, block).any(1)
    live[0] |= ~live.any()  # One channel stays, since torch and ONNX refuse some empty tensors.
    kept = live.repeat_interleave(block)
    if kept.all():
        return False
    for layer in (first, *between):
        _keep(layer, "out", kept)
    _keep(second, "in", kept.repeat_interleave(second.weight.shape[1] // channels))
    return True


def _is_pair(layers: list[AnyModule], inputs: list[Tensor]) -> bool:
    """Return whether the first layer's units stay on axis 1, in order, all the way to the last
    layer.
    """
    first, *between, second = layers
    if inputs[0].dim() != first.weight.dim() or inputs[-1].dim() != second.weight.dim():
        return False
    for layer, h in zip(between, inputs[1:], strict=False):
        if type(layer) not in _TRANSPARENT_LAYERS or h.dim() not in (2, 4):
            return False
        if isinstance(layer, nn.Flatten) and layer.start_dim % h.dim() == 0:
            return False
        if isinstance(layer, (*_NORMS, Winners)) and h.shape[1] != len(first.weight):
            return False
    return True


def _by_position(layer: nn.Module, h: Tensor) -> nn.Module:
    if type(layer) is not nn.LocalResponseNorm or h.dim() != 4:
        return layer
    norm = ResponseNorm(h.shape[1], layer.size, layer.alpha, layer.beta, layer.k)
    return with_tensors(norm, positions=torch.arange(h.shape[1], device=h.device)).eval()


def _with_flatten(layers: list[nn.Module], row: Tensor) -> list[nn.Module]:
    """Replace a traced `view(-1, n)` by nn.Flatten() where each row has n values."""
    if not any(type(layer) is nn.Unflatten for layer in layers):
        return layers
    layers, inputs = list(layers), _inputs(layers, row)
    for i in reversed(range(len(layers) - 1)):
        first, second, h = layers[i], layers[i + 1], inputs[i]
        whole = type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (0, -1)
        rows = type(second) is nn.Unflatten and second.unflattened_size == (-1, h.numel())
        if whole and rows and h.dim() > 1 and len(h) == 1:
            layers[i : i + 2] = [nn.Flatten().eval()]
    return layers


@torch.no_grad()
def shrink(layers: list[nn.Module], row: Tensor) -> list[nn.Module]:
    """Return the layers without their dead parts.

    They must be in eval(), and are changed in place. `row` is a batch of one input.
    """
    layers = _with_flatten(layers, row)
    inputs = _inputs(layers, row)
    layers = [_by_position(layer, h) for layer, h in zip(layers, inputs, strict=False)]
    affine = [i for i, layer in enumerate(layers) if _is_affine(layer)]
    spans = [slice(i, j + 1) for i, j in pairwise(affine)]
    spans = [span for span in spans if _is_pair(layers[span], inputs[span])]
    changed = True
    while changed:
        changed = False
        for span in spans:
            if _prune_pair(layers[span], inputs[span]):
                changed, inputs = True, _inputs(layers, row)
    result: list[nn.Module] = []
    for layer in layers:
        if type(layer) is nn.Linear:
            read = layer.weight.any(0)
            read[0] |= ~read.any()
            if not read.all():
                _keep(layer, "in", read)
                index = read.nonzero()[:, 0]
                result.append(with_tensors(Select(len(index), -1), index=index).eval())
        result.append(layer)
    return result


@torch.no_grad()
def for_inference(layers: list[nn.Module], row: Tensor) -> list[nn.Module]:
    """Drop dropout, and fold each batch norm into an affine layer right before it."""
    result: list[nn.Module] = []
    for layer, h in zip(layers, _inputs(layers, row), strict=False):
        before = result[-1] if result else None
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            continue
        if not (
            isinstance(norm := layer, _NORMS)
            and norm.running_mean is not None
            and norm.running_var is not None
            and _is_affine(before)
            and h.dim() == before.weight.dim()
        ):
            result.append(layer)
            continue
        ones = torch.ones_like(norm.running_var)
        gain, shift = (norm.weight, norm.bias) if norm.affine else (ones, 0 * ones)
        moments = norm.running_mean, norm.running_var, norm.eps
        set_affine(
            before, *fusion.fuse_conv_bn_weights(before.weight, before.bias, *moments, gain, shift)
        )
        if isinstance(variance := getattr(before, "variance", None), Tensor):
            factors = gain.square() / (norm.running_var + norm.eps)
            before.variance = variance * factors.view(-1, *[1] * (h.dim() - 1))
    return result


@torch.no_grad()
def pad_channels(layers: list[AnyModule], row: Tensor) -> list[nn.Module]:
    """Give pooled convolutions zero filters, up to a multiple of the widest vector.

    onnxruntime computes whole vectors of channels anyway. With any other number it reorders the
    maps before it pools them, and may take a slower path for the next convolution.
    """
    inputs = _inputs(layers, row)
    for i, j in pairwise(i for i, layer in enumerate(layers) if _is_affine(layer)):
        first, *between, second = layers[i : j + 1]
        selects = bool(between) and type(between[-1]) is Select
        between = between[: len(between) - selects]
        kinds = {*map(type, between)}
        pooled = nn.MaxPool2d in kinds and kinds <= {nn.ReLU, nn.MaxPool2d, nn.Flatten}
        if not (pooled and _is_pair([first, *between, second], inputs[i : j + 1 - selects])):
            continue
        extra = -(channels := len(first.weight)) % _VECTOR_WIDTH
        bias = None if first.bias is None else F.pad(first.bias, (0, extra))
        set_affine(first, F.pad(first.weight, (0, 0) * 3 + (0, extra)), bias)
        # A selection needs no change, since its indices skip the new maps, which come last.
        if not selects:
            more = extra * second.weight.shape[1] // channels
            padding = (0, 0) * (second.weight.dim() - 2) + (0, more)
            set_affine(second, F.pad(second.weight, padding), second.bias)
    return layers
