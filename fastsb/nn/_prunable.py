"""What a module tells `compress`: the scores of its units, and its plain form at a threshold."""

from collections.abc import Iterator
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from fastsb.nn._plain import PlainLayers, Scale

Module = TypeVar("Module", bound=nn.Module)

UNPRUNED = -1.0  # This threshold keeps even the units whose score is zero.


class Prunable(nn.Module):
    """A module that has learned which of its units it needs.

    Whatever scores below a threshold is left out of its plain form. Without a threshold, that
    form computes what the module does in eval().
    """

    # If this is set, the plain form shares no tensor with this module.
    _plain_module_is_a_copy = False

    def _unit_scores(self) -> Tensor:
        """Return the scores, in any shape and order."""
        raise NotImplementedError

    def _plain_layers(self, threshold: float | None) -> Iterator[nn.Module]:
        """Yield new layers without a posterior, which run one after another.

        One whose weights had a posterior carries its `variance`, and the size of each `group` of
        rows that shared a gate.
        """
        raise NotImplementedError

    def _plain_module(self, threshold: float | None) -> nn.Module:
        """Return a module that takes the same call as this one does."""
        return PlainLayers([*self._plain_layers(threshold)], getattr(self, "_row_axes", 0))


class LayerChain(nn.Module):
    """A network whose own `forward` runs a list of layers one after another."""

    def _as_layers(self) -> list[nn.Module]:
        """Return the layers. Those that have parameters are the network's own, and not copies."""
        raise NotImplementedError


def is_kept(scores: Tensor, threshold: float | None) -> Tensor:
    return (scores >= (threshold or 0)) & ((scores > 0) | (threshold == UNPRUNED))


def set_affine(layer: Module, weight: Tensor, bias: Tensor | None) -> Module:
    """Give a linear or convolutional layer other parameters, of any size."""
    layer.register_parameter("weight", nn.Parameter(weight.detach().clone()))
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
    unit = "features" if weight.dim() == 2 else "channels"
    for name, size in zip((f"out_{unit}", f"in_{unit}"), weight.shape, strict=False):
        setattr(layer, name, size)
    return layer


def affine_layer(weight: Tensor, bias: Tensor | None, **geometry: object) -> nn.Module:
    if weight.dim() == 2:
        return set_affine(nn.Linear(1, 1, device="meta"), weight, bias)
    kind = nn.Conv1d if weight.dim() == 3 else nn.Conv2d
    layer = kind(1, 1, tuple(weight.shape[2:]), **geometry, device="meta")  # type: ignore[arg-type]
    return set_affine(layer, weight, bias)


def with_tensors(module: Module, **tensors: Tensor) -> Module:
    """Return the module, which then holds copies of `tensors` and is on their device."""
    for name, value in tensors.items():
        getattr(module, name).data = value.detach().clone()
    return module.to(next(iter(tensors.values())).device)


def scale_layer(gain: Tensor, shift: Tensor | None, dim: int) -> Scale:
    shift = torch.zeros_like(gain) if shift is None else shift
    return with_tensors(Scale(len(gain), dim), gain=gain, shift=shift)


class _WithScales(Protocol):
    weight: nn.Parameter
    relu: bool


def scaled_layers(
    layer: _WithScales, scales: Tensor, bias: Tensor | None, variance: Tensor | None, group: int
) -> Iterator[nn.Module]:
    """Yield the plain layers that compute a layer with scaled units.

    `scales` multiply a dense layer's weights, or a convolution's maps after any batch norm.
    """
    weight, norm = layer.weight, None
    if weight.dim() == 2:
        plain = affine_layer(weight * scales, bias)
    else:
        geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation")}
        bias = None if bias is None else bias * scales
        if getattr(layer, "norm", False):
            plain = affine_layer(weight * (scales != 0)[:, None, None, None], None, **geometry)
            stats = {name: getattr(layer, name) for name in ("gain", "running_mean", "running_var")}
            gain, shift = stats.pop("gain") * scales, 0 * scales if bias is None else bias
            norm = with_tensors(nn.BatchNorm2d(len(scales)), weight=gain, bias=shift, **stats)
        else:
            plain = affine_layer(weight * scales[:, None, None, None], bias, **geometry)
    if variance is not None:
        vars(plain).update(variance=variance, group=group)
    yield plain
    if norm is not None:
        yield norm
    if layer.relu:
        yield nn.ReLU()
