"""Shrinking a hidden layer in plain PyTorch, by the size of each unit's weights."""

import torch
from torch import nn


@torch.no_grad()
def pruned(model: nn.Sequential, share: float) -> nn.Sequential:
    """Return a linear layer, an activation and a head with that share of their hidden units."""
    first, activation, head = model
    sizes = first.weight.norm(dim=1) * head.weight.norm(dim=0)
    kept = sizes.topk(round(share * len(sizes))).indices
    small = nn.Sequential(
        nn.Linear(first.weight.shape[1], len(kept)),
        activation,
        nn.Linear(len(kept), len(head.weight)),
    )
    values = first.weight[kept], first.bias[kept], head.weight[:, kept], head.bias
    for parameter, value in zip(small.parameters(), values, strict=True):
        parameter.copy_(value)
    return small
