"""Recognises a run of SB-LWTA layers, whose training step can be one operation."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fastsb._graph import UnsupportedError
from fastsb.functional import has_chain_kernel
from fastsb.kernels.arguments import ChainBatch, ChainLayer, ConvOptions, LayerDraw
from fastsb.nn._gated import GatedLayer
from fastsb.nn._lwta import LWTAConv2d, LWTALinear


class GatedChain:
    """SB-LWTA layers in training: any convolutions, and then dense layers on the flattened rows.

    Args:
        links: Builtin modules and changes of layout, which run in turn. An `nn.MaxPool2d` may
            follow each convolution.
        shape: That of a typical batch.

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
            elif isinstance(link, LWTALinear) and not link.unit_gates:
                if tuple(shape[1:]) != (link.in_features,):
                    raise UnsupportedError("an LWTALinear is fused only on a matrix of its inputs")
                self._layers.append(link)
                shape = shape[0], link.out_features
            elif isinstance(link, nn.Flatten):
                shape = shape[0], math.prod(shape[1:])
            elif isinstance(link, nn.Module):
                name = (
                    "a layer with unit gates"
                    if isinstance(link, LWTALinear)
                    else type(link).__name__
                )
                raise UnsupportedError(f"{name} is not fused with SB-LWTA layers")
            elif any(isinstance(later, LWTAConv2d) for later in pending):
                if self._layers:
                    raise UnsupportedError("forward changes the layout between convolutions")
                self._memory_format = link
        if len(self._layers) == len(self._convolutions):
            raise UnsupportedError("SB-LWTA layers are fused only if the last one is dense")
        if not all(layer.training and layer.gates for layer in self._layers):
            raise UnsupportedError("an SB-LWTA layer has no gates, or stays in eval()")
        is_placed = all(layer._scalars[2].is_cpu for layer in self._layers)
        if not (is_placed and has_chain_kernel(self.operands())):
            raise UnsupportedError("SB-LWTA layers are fused only with AVX2, and no shared weights")
        self._seed_count = sum(2 + layer._competes for layer in self._layers)

    def _add_convolution(
        self, layer: LWTAConv2d, pool: nn.MaxPool2d | None, shape: Sequence[int]
    ) -> Sequence[int]:
        if (options := layer._kernel_options(shape, pool, in_chain=True)) is None:
            raise UnsupportedError(f"{layer} needs torch's convolution for shape {tuple(shape)}")
        self._layers.append(layer)
        self._convolutions[layer] = options
        return options.output_shape(shape, layer.out_channels)

    def operands(self) -> list[ChainLayer]:
        return [
            ChainLayer(
                (m.weight, m.log_std, m.gate_logits, m.bias, m.log_a, m.log_b),
                winner_kl=m._scalars[2],
                relu=m.relu,
                weighted=m.weighted_kl,
                alpha=m.alpha,
                convolution=self._convolutions.get(m),
            )
            for m in self._layers
        ]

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
        draws = [
            LayerDraw(
                next(ahead),
                next(ahead) if layer._competes else 0,
                sticks_seed,
                layer.temperature if temperature is None else temperature,
                layer.winner_kl_weight if winner_kl_weight is None else winner_kl_weight,
            )
            for layer, sticks_seed in zip(self._layers, seeds[-len(self._layers) :], strict=True)
        ]
        if self._memory_format is torch.contiguous_format:
            x = x.contiguous()
        elif self._memory_format is torch.channels_last:
            x = x.to(memory_format=torch.channels_last)
        return ChainBatch(x, y, draws, kl_weight)
