"""The sizes and checked arrays of one call of the stack."""

import math

import torch
from torch import Tensor

from fastsb.kernels._layout import is_channels_last
from fastsb.kernels._stack_variants import is_small, uses_tf32
from fastsb.kernels.arguments import ACTIVATIONS, RunningStats, StackInputs, StackOptions
from fastsb.kernels.triton._arrays import ceil_div, sized
from fastsb.kernels.triton._stack import _units


class Call:
    """A dense layer is a 1 x 1 convolution of images with one pixel; a row is then a pixel.

    Weights (G, L, M, M) are those of an ensemble, which only the one-launch stack takes. Its h has
    a state for each sample, and `own_rows` (G, B) is not zero where a row is in a member's batch.
    """

    def __init__(
        self,
        inputs: StackInputs,
        stats: RunningStats | None,
        options: StackOptions,
        own_rows: Tensor | None = None,
    ) -> None:
        h, masks, weight, *units = inputs
        self.h, self.options, self.images = h, options, weight.dim() == 5
        self.samples, self.layers, *per_row, self.width = masks.shape
        self.members = len(weight) if weight.dim() == 4 else 1
        self.per_row, self.shared = bool(per_row), h.dim() == (4 if self.images else 2)
        self.lines: int = h.shape[-2] if self.images else 1
        self.pixels: int = h.shape[-1] if self.images else 1
        self.kernel_size = weight.shape[-1] if self.images else 1
        self.taps = self.kernel_size * (weight.shape[-2] if self.images else 1)
        self.batch = h.shape[0 if self.shared else 1]
        self.rows = self.batch * self.lines * self.pixels
        self.padded = 16 * ceil_div(self.width, 16)
        self.channels_last = self.images and is_channels_last(h)
        self.out_shape = (self.samples, self.batch, self.width, *h.shape[-2:][: 2 * self.images])
        self.empty = not (self.layers and math.prod(self.out_shape))
        self.small, self.tf32 = is_small(h, masks, weight, options), uses_tf32(self.images)

        if self.samples % self.members or (weight.dim() == 4 and (self.shared or not self.small)):
            raise RuntimeError(f"the kernel cannot stack members on h of shape {tuple(h.shape)}")
        size = self.members * self.layers * self.width
        self.weight = sized(weight, size * self.width * self.taps)
        self.masks = sized(
            masks, self.samples * size // self.members * (self.batch if per_row else 1)
        )
        # An absent array is never read, so any address can stand for it.
        arrays = *units, *(stats[:2] if stats else (None, None))
        names = "biases", "gains", "shifts", "means", "variances"
        checked = (self.masks if t is None else sized(t, size) for t in arrays)
        batch_stats = options.norm and not options.fixed_stats
        bits = *(t is not None for t in units), batch_stats, stats and options.fixed_stats
        smooth = (ACTIVATIONS[options.activation] == name for name in ("gelu", "silu"))
        more = self.shared, per_row, *smooth, options.layer_norm, own_rows is not None
        flags = sum(1 << i for i, bit in enumerate((*bits, *more)) if bit)
        self.counts = sized(stats[2], size) if stats and batch_stats and self.rows > 1 else None
        self.arguments = dict(  # The keys are the kernels' own names for their arguments.
            zip(names, checked, strict=True),
            masks=self.masks,
            weights=self.weight,
            own_rows=self.masks if own_rows is None else sized(own_rows, self.members * self.rows),
            samples=self.samples,
            draws=self.samples // self.members,
            layers=self.layers,
            rows=self.rows,
            width=self.width,
            padded=self.padded,
            flags=flags,
            cutoff=options.cutoff,
            slope=options.slope,
        )

    def unit_masks(self) -> Tensor:
        """Return masks (S, L, M) that are live where the unit is live in any row."""
        return self.masks.abs().amax(2) if self.per_row else self.masks

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.masks.new_empty(shape, dtype=dtype)

    def unit_gradients(self) -> dict[str, Tensor]:
        """Allocate the gradients of the units' masks, the bias, the gain and the shift."""
        shape = *self.weight.shape[: self.weight.dim() == 4], self.layers, self.width
        others = {name: self.new(*shape) for name in ("grad_biases", "grad_gains", "grad_shifts")}
        return {"grad_masks": self.new(self.samples, *shape[-2:]), **others}

    def track(self, unit_masks: Tensor, moments: Tensor) -> None:
        if self.counts is not None:
            _units.track(
                self.members * self.layers * self.padded // 16,
                shared=self.arguments,
                masks=unit_masks,
                moments=moments,
                counts=self.counts,
                unbias=self.rows / (self.rows - 1),
            )
