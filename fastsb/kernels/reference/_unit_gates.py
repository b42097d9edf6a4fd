"""Gates on the whole inputs and blocks of a dense SB-LWTA layer.

The last axis of their logits and draws holds the inputs' gates, and then any gates of the blocks.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments


def unit_sides(gates: Tensor, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Return the factors of the inputs (..., inputs) and of the outputs (..., outputs)."""
    blocks = gates[..., inputs:]
    if not blocks.shape[-1]:
        return gates, gates.new_ones(*gates.shape[:-1], outputs)
    return gates[..., :inputs], blocks.repeat_interleave(outputs // blocks.shape[-1], -1)


def unit_gates_kl(logits: Tensor, inputs: int, outputs: int, prior: arguments.UnitPrior) -> Tensor:
    """Return the KL from the prior, up to the prior's normalising constant."""
    p = logits.sigmoid()
    open_inputs, open_outputs = (side.sum() for side in unit_sides(p, inputs, outputs))
    entropy = (F.softplus(logits) - p * logits).sum()
    cost = prior.cost * open_inputs * open_outputs
    if prior.pair_cost:
        cost = cost + prior.pair_cost * open_outputs.square() / 2
    return cost - entropy + len(p) * math.log(2)
