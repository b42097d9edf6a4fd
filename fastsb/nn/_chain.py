"""Recognises a run of SB-LWTA layers, whose training step can be one operation."""

import math
from collections.abc import Sequence
from typing import TypeGuard, cast

import torch
from torch import Tensor, nn

from fastsb._graph import UnsupportedError
from fastsb.functional import has_chain_kernel
from fastsb.kernels.arguments import (
    ChainBatch,
    ChainLayer,
    ChainParameters,
    ConvOptions,
    LayerDraw,
    UnitPrior,
)
from fastsb.nn._gated import GatedLayer
from fastsb.nn._lwta import LWTAConv2d, LWTALinear


def _gates_units(layer: GatedLayer) -> TypeGuard[LWTALinear]:
    return isinstance(layer, LWTALinear) and layer._gates_units


def _describe(layer: GatedLayer, convolution: ConvOptions | None) -> ChainLayer:
    gates = (layer.gate_logits, layer.log_a, layer.log_b) if layer.gates else ()
    parameters, prior = (
        ChainParameters(layer.weight, layer.log_std, layer.bias, *gates),
        UnitPrior(),
    )
    if _gates_units(layer):
        parameters, prior = parameters._replace(unit_logits=layer.units.logits), layer.units.prior()
    return ChainLayer(
        parameters,
        layer.competitors,
        winner_kl=layer._scalars[2],
        relu=layer.relu,
        weighted=layer.weighted_kl,
        alpha=layer.alpha,
        convolution=convolution,
        unit_prior=prior,
    )


class GatedChain:
    """SB-LWTA layers in training: any convolutions, and then dense layers on the flattened rows.

    Args:
        links: Builtin modules and changes of layout, which run in turn. An `nn.MaxPool2d` may
            follow each convolution.
        shape: The shape of a typical batch.

    Raises:
        UnsupportedError: The kernel does not have this chain, or is slow for this shape.
    """

    def __init__(
        self, links: Sequence[nn.Module | torch.memory_format], shape: Sequence[int]
    ) -> None:
        self._layers: list[GatedLayer] = []
        self._convolutions: dict[GatedLayer, ConvOptions] = {}
        self._memory_format = torch.preserve_format
        pending = [*links]
        while pending:
            link = pending.pop(0)
            if isinstance(link, LWTAConv2d):
                pool = pending.pop(0) if pending and isinstance(pending[0], nn.MaxPool2d) else None
                shape = self._add_convolution(link, cast(nn.MaxPool2d | None, pool), shape)
            elif isinstance(link, LWTALinear):
                if tuple(shape[1:]) != (link.in_features,):
                    raise UnsupportedError("an LWTALinear is fused only on a matrix of its inputs")
                self._layers.append(link)
                shape = shape[0], link.out_features
            elif isinstance(link, nn.Flatten):
                shape = shape[0], math.prod(shape[1:])
            elif isinstance(link, nn.Module):
                raise UnsupportedError(f"{type(link).__name__} is not fused with SB-LWTA layers")
            elif link is not torch.preserve_format and any(
                isinstance(later, LWTAConv2d) for later in pending
            ):
                if self._layers:
                    raise UnsupportedError("forward changes the layout between convolutions")
                self._memory_format = link
        if len(self._layers) == len(self._convolutions):
            raise UnsupportedError("SB-LWTA layers are fused only if the last one is dense")
        if not all(layer.training for layer in self._layers):
            raise UnsupportedError("an SB-LWTA layer stays in eval()")
        is_placed = all(layer._scalars[2].is_cpu for layer in self._layers)
        if not (is_placed and has_chain_kernel(self.operands())):
            raise UnsupportedError("SB-LWTA layers are fused only with AVX2, and no shared weights")
        # A layer's `forward` takes seeds for its weights, its unit gates and its winners.
        self._forward_draws = [(True, _gates_units(m), m._competes) for m in self._layers]
        self._draws_sticks = [layer.gates for layer in self._layers]
        self._seed_count = sum(map(sum, self._forward_draws)) + sum(self._draws_sticks)

    def _add_convolution(
        self, layer: LWTAConv2d, pool: nn.MaxPool2d | None, shape: Sequence[int]
    ) -> Sequence[int]:
        if (options := layer._kernel_options(shape, pool, in_chain=True)) is None:
            links = f"{layer} with {pool}" if pool else layer
            raise UnsupportedError(f"{links} has no fast kernel for shape {tuple(shape)}")
        self._layers.append(layer)
        self._convolutions[layer] = options
        return options.output_shape(shape, layer.out_channels)

    def operands(self) -> list[ChainLayer]:
        return [_describe(layer, self._convolutions.get(layer)) for layer in self._layers]

    def draw(self, steps: int, generator: torch.Generator) -> list[list[int]]:
        """Return each step's seeds, as the layers' `forward` and then `kl` would take them."""
        shape = steps, self._seed_count
        return torch.randint(2**63 - 1, shape, generator=generator, device="cpu").tolist()

    def batch(
        self,
        x: Tensor,
        y: Tensor,
        seeds: Sequence[int],
        kl_weight: float,
        temperature: float | None = None,
        winner_kl_weight: float | None = None,
    ) -> ChainBatch:
        """Return the kernel's argument. An option that is None has each layer's own value."""
        ahead = iter(seeds)
        of_forward = [[next(ahead) if draws else 0 for draws in row] for row in self._forward_draws]
        draws = [
            LayerDraw(
                weights_seed,
                units_seed,
                winners_seed,
                next(ahead) if draws_sticks else 0,
                layer.temperature if temperature is None else temperature,
                layer.winner_kl_weight if winner_kl_weight is None else winner_kl_weight,
            )
            for layer, (weights_seed, units_seed, winners_seed), draws_sticks in zip(
                self._layers, of_forward, self._draws_sticks, strict=True
            )
        ]
        if self._memory_format is torch.contiguous_format:
            x = x.contiguous()
        elif self._memory_format is torch.channels_last:
            x = x.to(memory_format=torch.channels_last)
        return ChainBatch(x, y, draws, kl_weight)
