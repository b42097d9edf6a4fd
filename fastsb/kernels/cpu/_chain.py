"""The launcher of a dense SB-LWTA classifier's loss, with every gradient."""

from typing import Any

import torch
from torch import Tensor

from fastsb.kernels.arguments import ChainBatch, ChainLayer
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._lwta import checked_temperature
from fastsb.kernels.cpu._memory import address, empty, scratch
from fastsb.kernels.cpu._threads import get_num_threads


class ChainLoss:
    """Checks the layers once, for any number of batches. Each call overwrites `gradients`."""

    def __init__(self, layers: list[ChainLayer]) -> None:
        self.gradients: list[Tensor] = []
        self._kept: list[Any] = []  # aliases keep the memory alive, whatever becomes of the layers
        self._inputs = inputs = layers[0].parameters[0].shape[1]
        bound = []
        for layer in layers:
            bound.append(self._bind(layer, inputs))
            inputs = len(layer.parameters[0])
        self._kernel = native.ChainLoss(bound)

    def _bind(self, layer: ChainLayer, inputs: int) -> Any:
        values = [t if t is None else t.detach() for t in layer.parameters]
        grads = [t if t is None else empty(*t.shape) for t in values]
        self._kept += [values, layer.winner_kl]
        self.gradients += [grad for grad in grads if grad is not None]
        blocks = len(layer.parameters[2])
        competitors = len(layer.parameters[0]) // blocks
        outputs = blocks * competitors
        sizes = outputs * inputs, outputs * inputs, blocks * inputs, outputs, blocks, blocks
        return native.ChainLayer(
            values=[*map(address, values, sizes)],
            grads=[*map(address, grads, sizes)],
            winner_kl=address(layer.winner_kl, 1),
            blocks=blocks,
            competitors=competitors,
            inputs=inputs,
            relu=layer.relu,
            weighted=layer.weighted,
            alpha=layer.alpha,
        )

    def __call__(self, batch: ChainBatch) -> tuple[float, float]:
        """The negative log-likelihood and the weighted KL."""
        x, y, rows = batch.x.contiguous(), batch.y.contiguous(), len(batch.x)
        for draw in batch.draws:
            checked_temperature(draw.temperature)
        work = scratch(self._kernel.scratch_size(rows))
        return self._kernel.run(
            x=address(x, max(rows, 1) * self._inputs),
            labels=address(y, rows, torch.int64),
            rows=rows,
            draws=batch.draws,
            kl_weight=batch.kl_weight,
            scratch=work.data_ptr(),
            threads=get_num_threads(),
        )
