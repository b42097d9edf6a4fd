"""The negative ELBO of a classifier made of SB-LWTA layers, composed of their operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels._layout import convolves_channels_last
from fastsb.kernels.reference._competition import compete
from fastsb.kernels.reference._convolution import convolution
from fastsb.kernels.reference._gated import gated_weights, layer_kl


def _apply(
    layer: arguments.ChainLayer, draw: arguments.LayerDraw, x: Tensor, channels_last: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the layer's output, and the KL of its winners if its units compete."""
    mean, log_std, logits, bias = layer.parameters[:4]
    competitors, logits = len(mean) // len(logits), logits.view(len(logits), -1)
    of_weights, of_winners = torch.tensor(draw[:2], device=x.device)
    temperature, unweighted = x.new_tensor([draw.temperature, 0])

    def gated(mean: Tensor, log_std: Tensor) -> Tensor:
        args = arguments.GatedWeights(mean, log_std, logits, temperature, of_weights, hard=False)
        return gated_weights(args)[0]

    weight, scalars = gated(mean, log_std), (temperature, unweighted, of_winners)
    if layer.convolution:
        bias = None if bias is None else gated(bias, torch.full_like(bias, -math.inf))
        options = layer.convolution._replace(channels_last=channels_last)
        h, kl = convolution(arguments.Convolution(x, weight, bias, *scalars, options))
        return h, kl if competitors > 1 else None
    h = F.linear(x.flatten(1), weight, bias)
    if competitors == 1:
        return h.relu() if layer.relu else h, None
    blocks = h.reshape(-1, competitors, 1)
    won, kl = compete(arguments.Compete(blocks, *scalars, scaled=True, rows=len(x)))
    return won.view_as(h), kl


def chain_loss(
    layers: list[arguments.ChainLayer], batch: arguments.ChainBatch
) -> tuple[Tensor, Tensor]:
    """The cross-entropy, whose gradient includes that of the winners' KL, and the weighted KL."""
    h, channels_last = batch.x, batch.x.dim() == 4 and convolves_channels_last(batch.x)
    kl = winners = h.new_zeros(())
    for layer, draw in zip(layers, batch.draws, strict=True):
        h, winner_kl = _apply(layer, draw, h, channels_last)
        if winner_kl is not None:
            winners = winners + draw.winner_kl_weight * winner_kl
            layer.winner_kl.copy_(winner_kl.detach())
        mean, log_std, logits, _, log_a, log_b = layer.parameters
        gates, seed = logits.view(len(logits), -1), batch.y.new_tensor(draw.sticks_seed)
        posterior = mean, log_std, gates, log_a, log_b, seed
        divergence = arguments.LayerKL(*posterior, layer.weighted, layer.alpha, batch.kl_weight)
        kl = kl + layer_kl(divergence)[0]
    return F.cross_entropy(h, batch.y) + (winners - winners.detach()), kl
