"""The negative ELBO of a classifier made of SB-LWTA layers, composed of their operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels._layout import convolves_channels_last
from fastsb.kernels.reference._competition import compete
from fastsb.kernels.reference._convolution import convolution
from fastsb.kernels.reference._gated import gated_kl, gated_weights, layer_kl
from fastsb.kernels.reference._relaxed import concrete
from fastsb.kernels.reference._unit_gates import unit_gates_kl, unit_sides


def _gate_logits(layer: arguments.ChainLayer) -> Tensor:
    """Return the gates' logits with a row for each block, which is empty if the layer has
    no gates.
    """
    mean, logits = layer.parameters.mean, layer.parameters.logits
    return mean.new_empty(len(mean), 0) if logits is None else logits.view(len(logits), -1)


def _apply(
    layer: arguments.ChainLayer, draw: arguments.LayerDraw, x: Tensor, channels_last: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the layer's output, and the KL of its winners if its units compete."""
    (mean, log_std, bias), logits = layer.parameters[:3], _gate_logits(layer)
    of_weights, of_units, of_winners = torch.tensor(draw[:3], device=x.device)
    temperature, unweighted = x.new_tensor([draw.temperature, 0])

    def gated(mean: Tensor, log_std: Tensor) -> Tensor:
        args = arguments.GatedWeights(mean, log_std, logits, temperature, of_weights, hard=False)
        return gated_weights(args)[0]

    weight, scalars = gated(mean, log_std), (temperature, unweighted, of_winners)
    if layer.convolution:
        bias = None if bias is None else gated(bias, torch.full_like(bias, -math.inf))
        options = layer.convolution._replace(channels_last=channels_last)
        h, kl = convolution(arguments.Convolution(x, weight, bias, *scalars, options))
        return h, kl if layer.competitors > 1 else None
    of_inputs = of_outputs = x.new_ones(())
    if (units := layer.parameters.unit_logits) is not None:
        relaxed = arguments.Relaxed(units, of_units, len(x), layer.unit_prior.temperature, False)
        of_inputs, of_outputs = unit_sides(concrete(relaxed), mean.shape[1], len(mean))
    h = F.linear(x.flatten(1) * of_inputs, weight, bias)
    if layer.competitors == 1:
        return (h.relu() if layer.relu else h) * of_outputs, None
    blocks = h.reshape(-1, layer.competitors, 1)
    won, kl = compete(arguments.Compete(blocks, *scalars, scaled=True, rows=len(x)))
    return won.view_as(h) * of_outputs, kl


def _kl(layer: arguments.ChainLayer, draw: arguments.LayerDraw, weight: float) -> Tensor:
    mean, log_std, _, _, log_a, log_b, units = layer.parameters
    posterior = mean, log_std, _gate_logits(layer)
    if log_a is None or log_b is None:
        (kl,) = gated_kl(arguments.GatedKL(*posterior, mean.new_zeros(2, len(mean)), False, weight))
    else:
        sticks = log_a, log_b, torch.tensor(draw.sticks_seed, device=mean.device)
        (kl,) = layer_kl(
            arguments.LayerKL(*posterior, *sticks, layer.weighted, layer.alpha, weight)
        )
    if units is None:
        return kl
    return kl + weight * unit_gates_kl(units, mean.shape[1], len(mean), layer.unit_prior)


def chain_loss(
    layers: list[arguments.ChainLayer], batch: arguments.ChainBatch
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy, whose gradient includes that of the winners' KL, and the weighted
    KL.
    """
    h, channels_last = batch.x, batch.x.dim() == 4 and convolves_channels_last(batch.x)
    kl = winners = h.new_zeros(())
    for layer, draw in zip(layers, batch.draws, strict=True):
        h, winner_kl = _apply(layer, draw, h, channels_last)
        if winner_kl is not None:
            winners = winners + draw.winner_kl_weight * winner_kl
            layer.winner_kl.copy_(winner_kl.detach())
        kl = kl + _kl(layer, draw, batch.kl_weight)
    return F.cross_entropy(h, batch.y) + (winners - winners.detach()), kl
