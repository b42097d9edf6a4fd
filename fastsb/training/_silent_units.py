"""Tames the units of a dense stack that no training row switches on.

Such a unit is a linear function of the training rows, at the small slope of its LeakyReLU, which
batch norm then scales up. A new row that crosses the kink gets a hundred times that slope, and a
wild prediction. The mirrored unit computes the same on the training rows, and flattens out there.
"""

from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.nn import (
    AdaptiveDepthMLP,
    Inputs,
    call,
    inference,
    is_unmodified,
    members_of,
    needs_num_samples,
)


def _is_exposed(stack: nn.Module) -> bool:
    if not (isinstance(stack, AdaptiveDepthMLP) and is_unmodified(stack, AdaptiveDepthMLP)):
        return False
    is_leaky = stack.activation == "leaky_relu" and 0 < stack.negative_slope < 1
    learns = all(p.requires_grad and p.dtype.itemsize >= 4 for p in stack.parameters())
    return is_leaky and learns and stack.norm and not stack.layer_norm


def _mirror(stack: AdaptiveDepthMLP, h: Tensor) -> None:
    masks, slope = stack._expected_masks(), stack.negative_slope
    if stack.mask_input:
        h, masks = h * masks[0, 0], masks[:, 1:]
    for layer in range(stack.sticks.depth() - stack.mask_input):
        earlier = masks * (torch.arange(masks.shape[1], device=h.device) < layer)[:, None]
        inputs = stack._run_layers(h, earlier)[0] if layer else h
        bias = None if stack.bias is None else stack.bias[layer]
        is_silent = (F.linear(inputs, stack.weight[layer], bias) < 0).all(0)
        factors, signs = torch.where(is_silent, -slope, 1.0), torch.where(is_silent, -1.0, 1.0)
        stack.weight[layer].mul_(factors[:, None])
        if bias is not None:
            bias.mul_(factors)
        stack.get_parameter("gain")[layer].mul_(signs)
        stack.get_buffer("running_mean")[layer].mul_(signs)


def _note(seen: list[Tensor], stack: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    seen += [h.reshape(-1, h.shape[-1]).clone() for h in arguments[:1]]


def mirror_silent_units(model: nn.Module, x: Inputs) -> None:
    """Mirror the units that were never active in training.

    `x` must hold all the rows that the model has trained on.
    """
    for network in members_of(model):
        inputs: dict[nn.Module, list[Tensor]] = {m: [] for m in network.modules() if _is_exposed(m)}
        if not inputs:
            continue

        with inference(network, None):
            with ExitStack() as hooks:
                for stack in inputs:
                    hooks.enter_context(
                        stack.register_forward_pre_hook(partial(_note, inputs[stack]))
                    )
                call(network, x, **({"num_samples": 1} if needs_num_samples(network) else {}))
            for stack, seen in inputs.items():
                if seen and isinstance(stack, AdaptiveDepthMLP):
                    _mirror(stack, torch.cat(seen).to(stack.weight.dtype))
