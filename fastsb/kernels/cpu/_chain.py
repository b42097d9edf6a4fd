"""The launcher of an SB-LWTA classifier's loss, with every gradient."""

import math

import torch
from torch import Tensor

from fastsb.kernels._layout import convolves_channels_last, in_memory_order
from fastsb.kernels.arguments import ChainBatch, ChainLayer
from fastsb.kernels.cpu._convolution import checked_shape
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._lwta import checked_temperature
from fastsb.kernels.cpu._memory import address, empty, scratch
from fastsb.kernels.cpu._threads import get_num_threads


class ChainLoss:
    """Checks the layers once, for any number of batches. Each call overwrites `gradients`."""

    def __init__(self, layers: list[ChainLayer]) -> None:
        self.gradients: list[Tensor] = []
        self._kept: list[object] = []  # Aliases keep the memory, whatever becomes of the layers.
        self._layers = [(layer.parameters.mean.shape, layer.convolution) for layer in layers]
        self._reports = [layer.winner_kl for layer in layers]
        if layers[-1].convolution:
            raise ValueError("the last layer of a chain must be dense, got a convolution")
        self._kernel = native.ChainLoss([*map(self._bind, layers)])

    def _bind(self, layer: ChainLayer) -> object:
        values = [t if t is None else t.detach() for t in layer.parameters]
        grads = [t if t is None else empty(*t.shape) for t in values]
        self._kept += values
        self.gradients += [grad for grad in grads if grad is not None]
        parameters, competitors = layer.parameters, layer.competitors
        blocks, inputs = len(parameters.mean) // competitors, parameters.mean[0].numel()
        outputs, gates = blocks * competitors, 1 if layer.convolution else inputs
        if len({t is None for t in (parameters.logits, parameters.log_a, parameters.log_b)}) > 1:
            raise ValueError("a layer needs its gates' logits with both of its sticks, or neither")
        gates = 0 if parameters.logits is None else gates
        units = parameters.unit_logits
        if units is not None and layer.convolution:
            raise ValueError("only a dense layer can have unit gates, got a convolution with them")
        gated_blocks = blocks if units is not None and len(units) > inputs else 0
        weights = outputs * inputs
        sizes = weights, weights, outputs, blocks * gates, blocks, blocks, inputs + gated_blocks
        return native.ChainLayer(
            values=[*map(address, values, sizes)],
            grads=[*map(address, grads, sizes)],
            winner_kl=address(layer.winner_kl, 1),
            blocks=blocks,
            competitors=competitors,
            inputs=inputs,
            gates=gates,
            relu=layer.relu,
            weighted=layer.weighted,
            alpha=layer.alpha,
            gated_blocks=gated_blocks,
            unit_prior=layer.unit_prior,
        )

    def _conv_shapes(self, shape: tuple[int, ...], channels_last: bool) -> list[object]:
        """Check that each layer fits the one before. A dense layer's entry is None."""
        shapes: list[object] = []
        for k, (weight, options) in enumerate(self._layers):
            if options:
                options = options._replace(channels_last=channels_last)
                feeds_convolution = self._layers[k + 1][1] is not None
                shapes.append(
                    checked_shape(shape, weight, options, channels_last and feeds_convolution)
                )
                shape = options.output_shape(shape, weight[0])
            elif math.prod(shape[1:]) == weight[1] and shape[0] > 0:
                shapes.append(None)
                shape = shape[0], weight[0]
            else:
                raise ValueError(
                    f"layer {k} needs rows of {weight[1]} features, got shape {tuple(shape)}"
                )
        return shapes

    def winner_kl(self) -> float:
        """Return the winners' KL for each row of the last batch, summed over the layers."""
        return sum(report.item() for report in self._reports)

    def __call__(self, batch: ChainBatch) -> tuple[float, float]:
        """Return the negative log-likelihood and the weighted KL."""
        x, y, rows, threads = batch.x, batch.y.contiguous(), len(batch.x), get_num_threads()
        has_images = self._layers[0][1] is not None and x.dim() == 4
        channels_last = has_images and convolves_channels_last(x)
        shapes, x = self._conv_shapes(x.shape, channels_last), in_memory_order(x, channels_last)
        for draw in batch.draws:
            checked_temperature(draw.temperature)
        work = scratch(self._kernel.scratch_size(rows, shapes, threads))
        return self._kernel.run(
            x=address(x, x.numel()),
            labels=address(y, rows, torch.int64),
            rows=rows,
            shapes=shapes,
            draws=batch.draws,
            kl_weight=batch.kl_weight,
            scratch=work.data_ptr(),
            threads=threads,
        )
