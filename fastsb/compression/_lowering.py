"""Turns fastsb's layers into plain ones, without whatever scores below a threshold.

A gate's score is its probability. A stack's layer scores its keep rate, and each unit a share of
that by the size of its output. A compression baseline's scales have scores of their own.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb.compression._chain import is_layer, layers_of
from fastsb.compression._plain import (
    Affine,
    KeptBlocks,
    PlainLayers,
    Residual,
    Scale,
    Select,
    Spread,
    Standardise,
    Winners,
)
from fastsb.models import MLP, ConvNet, SequentialNetwork
from fastsb.models.baselines import ScaledLayer
from fastsb.nn import AdaptiveDepth, GatedLayer, PackedStack, ResidualLayers, unwrapped

_EPSILON = 1e-5  # of the stacks' batch norm
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}
_WHOLE = GatedLayer, ScaledLayer, PackedStack, MLP, ConvNet, SequentialNetwork
UNPRUNED = -1.0  # the threshold that keeps even what has a score of zero


def set_affine(layer: Any, weight: Tensor, bias: Tensor | None) -> Affine:
    """Gives a linear or convolutional layer other parameters, of any size."""
    layer.weight = nn.Parameter(weight.detach().clone())
    layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    unit = "features" if weight.dim() == 2 else "channels"
    for name, size in zip((f"out_{unit}", f"in_{unit}"), weight.shape, strict=False):
        setattr(layer, name, size)
    return layer


def _affine(weight: Tensor, bias: Tensor | None, **geometry: Any) -> Any:
    if weight.dim() == 2:
        return set_affine(nn.Linear(1, 1, device="meta"), weight, bias)
    kernel: Any = tuple(weight.shape[2:])
    kind = nn.Conv1d if weight.dim() == 3 else nn.Conv2d
    return set_affine(kind(1, 1, kernel, **geometry, device="meta"), weight, bias)


def with_tensors(module: Any, **tensors: Tensor) -> Any:
    """The module, holding copies of `tensors` and on their device."""
    for name, value in tensors.items():
        getattr(module, name).data = value.detach().clone()
    return module.to(next(iter(tensors.values())).device)


def select(index: Tensor, dim: int) -> Select:
    return with_tensors(Select(len(index), dim), index=index)


def _lower_scaled(
    layer: Any, p: Tensor, variance: Tensor | None, group: int
) -> Iterator[nn.Module]:
    """`p` multiplies a dense layer's weights, or a convolution's maps after any batch norm."""
    norm = None
    if layer.weight.dim() == 2:
        plain = _affine(layer.weight * p, getattr(layer, "_expected_bias", lambda: layer.bias)())
    else:
        geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
        bias = None if layer.bias is None else layer.bias * p
        if layer.norm:
            plain = _affine(layer.weight * (p != 0)[:, None, None, None], None, **geometry)
            stats = {"running_mean": layer.running_mean, "running_var": layer.running_var}
            shift = torch.zeros_like(p) if bias is None else bias
            norm = with_tensors(nn.BatchNorm2d(len(p)), weight=layer.gain * p, bias=shift, **stats)
        else:
            plain = _affine(layer.weight * p[:, None, None, None], bias, **geometry)
    if variance is not None:
        plain.variance, plain.group = variance, group
    yield plain
    if norm is not None:
        yield norm
    if layer.relu:
        yield nn.ReLU()


def _lower_gated(layer: GatedLayer, threshold: float | None) -> Iterator[nn.Module]:
    p = layer.keep_probabilities()
    p = torch.where(p < (layer.threshold if threshold is None else threshold), 0, p)
    yield from _lower_scaled(layer, p, (2 * layer.log_std).exp(), layer.competitors)
    if layer.competitors > 1:
        yield Winners(layer.competitors, layer._axis, layer.pooled)


def _per_layer(units: ResidualLayers, name: str) -> Any:
    value = getattr(units, name)
    return value if value is None or units.packed else value[None]


def _unit_scores(units: ResidualLayers) -> tuple[Tensor, Tensor]:
    """Each layer's keep rate (L,), and each unit's score (L, M)."""
    if units.norm:
        size = torch.hypot(_per_layer(units, "gain"), _per_layer(units, "shift"))
        size = size * (_per_layer(units, "running_count") > 0)
    else:
        size = _per_layer(units, "weight").flatten(2).norm(dim=2)
        size = size if units.bias is None else torch.hypot(size, _per_layer(units, "bias"))
    rates = torch.ones_like(size[:, 0])
    if isinstance(units, PackedStack):
        rates = _keep_rates(units)[int(units.mask_input) :].to(size.dtype)
    return rates, rates[:, None] * size / size.amax(1, keepdim=True).clamp(min=1e-30)


def _kept(scores: Tensor, threshold: float | None) -> Tensor:
    return (scores >= (threshold or 0)) & ((scores > 0) | (threshold == UNPRUNED))


def _scale(gain: Tensor, shift: Tensor, dim: int) -> Scale:
    return with_tensors(Scale(len(gain), dim), gain=gain, shift=shift)


def _lower_residual(units: ResidualLayers, threshold: float | None) -> Iterator[nn.Module]:
    weights, biases = _per_layer(units, "weight"), _per_layer(units, "bias")
    dim, width = 2 - weights.dim(), weights.shape[1]
    if isinstance(units, PackedStack) and units.mask_input:
        first = _keep_rates(units)[0].to(weights.dtype).expand(width)
        yield _scale(first, torch.zeros_like(first), dim)
    for k, (rate, scores) in enumerate(zip(*_unit_scores(units), strict=True)):
        kept = _kept(scores, threshold)
        if not kept.any():
            continue
        gain, shift = rate.expand(width), torch.zeros_like(scores)
        if units.norm:
            names = "gain", "shift", "running_mean", "running_var"
            own_gain, own_shift, mean, var = (_per_layer(units, name)[k] for name in names)
            gain = rate * own_gain * (var + _EPSILON).rsqrt() * (scores > 0)
            shift = rate * own_shift * (scores > 0) - mean * gain
        bias = None if biases is None else biases[k][kept]
        kind = _ACTIVATIONS.get(units.activation)
        branch: list[nn.Module] = [Standardise(dim)] * units.layer_norm
        branch.append(_affine(weights[k][kept], bias, padding=weights.shape[-1] // 2))
        branch.append(kind() if kind else nn.LeakyReLU(units.negative_slope))
        branch.append(_scale(gain[kept], shift[kept], dim))
        if not kept.all():
            source = torch.where(kept, kept.cumsum(0) - 1, kept.sum())
            branch.append(with_tensors(Spread(width, dim), source=source))
        yield Residual(branch)


def _keep_rates(stack: Any) -> Tensor:
    rates = stack.sticks.keep_rates()
    if isinstance(stack, AdaptiveDepth):
        rates = torch.where(rates < stack.min_keep_rate * stack.sticks.max_keep_rate, 0, rates)
    return rates if stack.cutoff is None else torch.where(rates <= stack.cutoff, 0, rates)


def _kept_blocks(stack: AdaptiveDepth, threshold: float | None) -> KeptBlocks:
    """With the stack's own modules. Keep rates only fall, so those that are left are the first."""
    rates = _keep_rates(stack)
    kept = rates[_kept(rates, threshold)].tolist()
    return KeptBlocks([*stack.blocks][: len(kept)], kept, bool(stack.adds_residual))


def _lower_blocks(stack: AdaptiveDepth, threshold: float | None) -> Iterator[nn.Module]:
    if stack.adds_residual:
        yield copy.deepcopy(_kept_blocks(stack, threshold))
        return
    rates = _keep_rates(stack)
    for block, rate, kept in zip(stack.blocks, rates, _kept(rates, threshold), strict=True):
        if kept:
            gain = rate.expand(stack.features)
            scale = _scale(gain, torch.zeros_like(gain), stack.feature_dim)
            yield Residual([copy.deepcopy(block), scale])


@torch.no_grad()
def lower(model: nn.Module, threshold: float | None) -> list[nn.Module]:
    """New layers in eval(). With no threshold they compute what `model` does in eval().

    A layer that had a posterior carries its `variance`, and the `group` of rows that share gates.
    """
    layers: list[nn.Module] = []
    for layer in layers_of(model):
        if isinstance(layer, GatedLayer):
            layers += _lower_gated(layer, threshold)
        elif isinstance(layer, ScaledLayer):
            scales = layer.expected_scales(threshold)
            layers += _lower_scaled(layer, scales, layer.weight_variance(), 1)
        elif isinstance(layer, ResidualLayers):
            layers += _lower_residual(layer, threshold)
        elif isinstance(layer, AdaptiveDepth):
            layers += _lower_blocks(layer, threshold)
        elif not isinstance(layer, nn.Identity):
            layers.append(copy.deepcopy(layer))
    return [layer.eval() for layer in layers]


@torch.no_grad()
def lower_within(model: nn.Module, threshold: float | None) -> nn.Module:
    """As `lower` for any graph: a copy of the model, with plain modules in place of fastsb's."""
    done: dict[nn.Module, nn.Module] = {}

    def replaced(module: nn.Module) -> nn.Module:
        if module in done:
            return done[module]
        new, inner = module, unwrapped(module)
        if is_layer(inner) and isinstance(inner, _WHOLE):
            new = PlainLayers(lower(inner, threshold), getattr(inner, "_row_axes", 0))
        else:
            if is_layer(inner) and isinstance(inner, AdaptiveDepth):
                new = _kept_blocks(inner, threshold)
            for name, child in _compat.children(new).items():
                setattr(new, name, replaced(child))
        return done.setdefault(module, new)

    return replaced(copy.deepcopy(model)).eval()


@torch.no_grad()
def thresholds(model: nn.Module) -> list[float]:
    """In rising order, one for each distinct model that `lower` can give."""
    scores = [torch.zeros(1)]
    for layer in model.modules():
        if isinstance(layer, GatedLayer) and layer.gates:
            scores.append(layer.keep_probabilities())
        elif isinstance(layer, ScaledLayer):
            scores.append(layer.scales.scores())
        elif isinstance(layer, ResidualLayers):
            scores.append(_unit_scores(layer)[1])
        elif isinstance(layer, AdaptiveDepth):
            scores.append(_keep_rates(layer))
    return torch.cat([values.flatten().float().cpu() for values in scores]).unique().tolist()
