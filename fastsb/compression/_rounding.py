"""Rounds weights to the fewest bits that their posterior, or the model's error, allows."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from fastsb._structure import affine_layers
from fastsb.io import MOST_PRECISION, choose_format, precision_for, quantise, set_format

_FIRST_PRECISION = 3  # A layer without a posterior starts with this many bits of fraction.
# Such a layer gets the bits of float16 if there are no rows to check the result on.
_UNCHECKED_PRECISION = 10


def layers_to_round(model: nn.Module, round_weights: bool | None) -> list[nn.Module]:
    """Return the layers whose weights are to be rounded.

    By default those are the layers that had a posterior.
    """
    layers = affine_layers(model) if round_weights is not False else []
    return [layer for layer in layers if round_weights or hasattr(layer, "variance")]


@torch.no_grad()
def rounded(model: nn.Module, round_weights: bool | None, extra: int | None) -> nn.Module:
    """Return a copy with each layer in the format that its variance asks for, and `extra` more
    bits. That is None if the copy will not be scored."""
    model = copy.deepcopy(model)
    for layer in layers_to_round(model, round_weights):
        weight = cast(Tensor, layer.weight)
        precision = _UNCHECKED_PRECISION if extra is None else _FIRST_PRECISION
        if hasattr(layer, "variance") and weight.any():
            precision = precision_for(float(cast(Tensor, layer.variance)[weight != 0].mean()))
        precision = min(precision + (extra or 0), MOST_PRECISION)
        form = choose_format(weight, precision, getattr(layer, "group", 1))
        weight.copy_(quantise(weight, form))
        set_format(layer, form)
    return model
