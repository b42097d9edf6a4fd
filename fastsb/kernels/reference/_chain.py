"""The negative ELBO of a classifier made of dense SB-LWTA layers, composed of their operations."""

import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.reference._competition import compete
from fastsb.kernels.reference._gated import gated_weights, layer_kl


def chain_loss(
    layers: list[arguments.ChainLayer], batch: arguments.ChainBatch
) -> tuple[Tensor, Tensor]:
    """The cross-entropy, whose gradient includes that of the winners' KL, and the weighted KL."""
    h, rows = batch.x, len(batch.x)
    kl = winners = h.new_zeros(())
    for layer, draw in zip(layers, batch.draws, strict=True):
        mean, log_std, logits, bias, log_a, log_b = layer.parameters
        of_weights, of_winners, of_sticks = batch.y.new_tensor(draw[:3])
        temperature, unweighted = h.new_tensor([draw.temperature, 0])
        gated = arguments.GatedWeights(mean, log_std, logits, temperature, of_weights, hard=False)
        h = F.linear(h, gated_weights(gated)[0], bias)
        if (competitors := len(mean) // len(logits)) > 1:
            blocks = h.reshape(-1, competitors, 1), temperature, unweighted, of_winners
            won, winner_kl = compete(arguments.Compete(*blocks, scaled=True, rows=rows))
            h, winners = won.view(rows, -1), winners + draw.winner_kl_weight * winner_kl
            layer.winner_kl.copy_(winner_kl.detach())
        h = h.relu() if layer.relu else h
        posterior = mean, log_std, logits, log_a, log_b, of_sticks
        divergence = arguments.LayerKL(*posterior, layer.weighted, layer.alpha, batch.kl_weight)
        kl = kl + layer_kl(divergence)[0]
    return F.cross_entropy(h, batch.y) + (winners - winners.detach()), kl
