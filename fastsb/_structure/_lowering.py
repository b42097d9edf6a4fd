"""Puts plain layers in place of fastsb's, without the units that score below a threshold."""

import copy

import torch
from torch import nn

from fastsb import _compat
from fastsb._structure._chain import is_layer, layers_of
from fastsb.nn import LayerChain, PlainLayers, Prunable, copy_of, find_variational, unwrapped


@torch.no_grad()
def lower(model: nn.Module, threshold: float | None) -> list[nn.Module]:
    """Return new layers in eval(), which compute what `model` does if there is no threshold."""
    layers: list[nn.Module] = []
    for layer in layers_of(model):
        if isinstance(layer, Prunable):
            layers += layer._plain_layers(threshold)
        elif not isinstance(layer, nn.Identity):
            layers.append(copy.deepcopy(layer))
    return [layer.eval() for layer in layers]


def _has_plain_form(network: LayerChain) -> bool:
    return all(getattr(part, "_has_plain_form", True) for part in network.children())


@torch.no_grad()
def lower_within(model: nn.Module, threshold: float | None) -> nn.Module:
    """Return a copy of a model of any graph, with plain modules in place of fastsb's."""
    done: dict[nn.Module, nn.Module] = {}

    def replaced(module: nn.Module) -> nn.Module:
        if module in done:
            return done[module]
        new, inner = module, unwrapped(module)
        if is_layer(inner) and isinstance(inner, LayerChain) and _has_plain_form(inner):
            new = PlainLayers(lower(inner, threshold), 0)
        elif is_layer(inner) and isinstance(inner, Prunable):
            new = inner._plain_module(threshold)
        for name, child in _compat.children(new).items():
            if (replacement := replaced(child)) is not child:
                setattr(new, name, replacement)
        return done.setdefault(module, new)

    # A converted model copies what it needs, which leaves out its second set of weights.
    copies_itself = isinstance(model, Prunable) and model._plain_module_is_a_copy
    return replaced(model if copies_itself else copy_of(model)).eval()


@torch.no_grad()
def thresholds(model: nn.Module) -> list[float]:
    """Return a threshold for each distinct plain form of the model, in rising order."""
    scores = [module._unit_scores() for module in find_variational(model, Prunable)]
    return (
        torch.cat([s.flatten().float().cpu() for s in scores or [torch.zeros(1)]]).unique().tolist()
    )
