"""Recognises a run of dense SB-LWTA layers, whose training step can be one operation."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fastsb.functional import has_chain_kernel
from fastsb.kernels.arguments import ChainLayer, LayerDraw
from fastsb.nn._lwta import LWTALinear


class GatedChain:
    """`LWTALinear` layers in training, on rows that are flattened first."""

    def __init__(self, layers: list[LWTALinear]) -> None:
        self._layers = layers

    def operands(self) -> list[ChainLayer]:
        return [
            ChainLayer(
                (m.weight, m.log_std, m.gate_logits, m.bias, m.log_a, m.log_b),
                winner_kl=m._scalars[2],
                relu=m.relu,
                weighted=m.weighted_kl,
                alpha=m.alpha,
            )
            for m in self._layers
        ]

    def draw(self, generator: torch.Generator) -> list[LayerDraw]:
        """It takes from the generator what the layers' `forward` and then their `kl` would."""
        layers = self._layers
        count = sum(2 + layer._competes for layer in layers)
        seeds = torch.randint(2**63 - 1, (count,), generator=generator, device="cpu").tolist()
        ahead = iter(seeds)
        return [
            LayerDraw(
                weights_seed=next(ahead),
                winners_seed=next(ahead) if layer._competes else 0,
                sticks_seed=of_sticks,
                temperature=layer.temperature,
                winner_kl_weight=layer.winner_kl_weight,
            )
            for layer, of_sticks in zip(layers, seeds[-len(layers) :], strict=True)
        ]


def as_gated_chain(modules: Sequence[nn.Module]) -> GatedChain | None:
    """Return the chain of these builtin modules, or None if the kernel does not have it."""
    layers: list[Any] = [*modules]
    while layers and isinstance(layers[0], nn.Flatten):
        del layers[0]
    plain = all(isinstance(m, LWTALinear) and m.training and m.gates for m in layers)
    plain = plain and not any(m.unit_gates for m in layers)
    if not layers or not plain:
        return None
    chain = GatedChain(layers)
    fit = all(a.out_features == b.in_features for a, b in itertools.pairwise(layers))
    placed = all(layer._scalars[2].is_cpu for layer in layers)
    return chain if fit and placed and has_chain_kernel(chain.operands()) else None
