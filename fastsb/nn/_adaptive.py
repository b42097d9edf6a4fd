"""What the stacks that infer their depth share: sticks, and the handling of the sample axis."""

import math

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._graph import is_symbol
from fastsb._types import Option
from fastsb.functional import sampled_stack
from fastsb.kernels.network import Network
from fastsb.nn._expected_outputs import Describable, expected_outputs
from fastsb.nn._residual import ResidualLayers
from fastsb.nn._stick_breaking import Sticks

STICK_ARGUMENTS = "max_depth prior temperature start start_depth max_keep_rate"


class AdaptiveStack(nn.Module):
    sticks: Sticks
    max_depth: int
    mask_input = False  # If this is set, the first stick belongs to the input and not to a layer.
    _first_deepest = 4  # A search for the depth starts with prefixes of up to this many layers.

    def _parameters_per_layer(self) -> list[int]:
        """Return the number of parameters that each stick switches."""
        raise NotImplementedError


def sample_axis(x: Tensor, num_samples: int | None, sample_dim: int, taken: range) -> int:
    """Check `sample_dim`, and return it counted from the front.

    `taken` are the axes of the features.
    """
    axis = _checks.integer("sample_dim", sample_dim, -x.dim(), x.dim() - 1) % x.dim()
    if axis in taken or (num_samples is not None and num_samples != x.shape[axis]):
        raise ValueError(
            "sample_dim must name an axis apart from the features, of length num_samples if "
            f"given; got sample_dim={sample_dim}, num_samples={num_samples} and x of shape "
            f"{tuple(x.shape)}"
        )
    return axis


class PackedStack(ResidualLayers, AdaptiveStack, Describable):
    """Adaptive masked residual layers. A row of the batch is (M,), (M, T) or (M, H, W)."""

    def __init__(self, sticks: Sticks, *, mask_input: bool, **options: Option) -> None:
        mask_input, like = _checks.boolean("mask_input", mask_input), sticks.log_a
        max_depth = _checks.integer("max_depth", len(like), 1 + mask_input)
        options |= {"device": like.device, "dtype": like.dtype}
        super().__init__(sticks.width, layers=max_depth - mask_input, **options)
        self.max_depth, self.mask_input, self.sticks = max_depth, mask_input, sticks
        self._row_axes = self.weight.dim() - 2

    def _parameters_per_layer(self) -> list[int]:
        per_layer = sum(p[0].numel() for p in self.parameters(recurse=False))
        return [0] * self.mask_input + [per_layer] * (self.max_depth - self.mask_input)

    def _keep_rates(self) -> Tensor:
        rates = self.sticks.keep_rates().to(self.weight.dtype)
        return rates if self.cutoff is None else torch.where(rates <= self.cutoff, 0, rates)

    def _expected_network(self) -> Network | None:
        stack = self._as_stack(0, self.sticks.width, self.sticks._as_masks())
        return None if stack is None else Network(self.sticks.width, [stack])

    def _expected_masks(self) -> Tensor:
        return self.sticks(None)

    def forward(
        self, x: Tensor, num_samples: int | None = None, *, sample_dim: int | None = None
    ) -> Tensor:
        """Map (..., M), (..., M, T) or (..., M, H, W) to the same shape. Leading axes are rows.

        A plain call draws one structure in training and uses the expected masks in eval().
        `num_samples` draws that many and adds a first axis for them. `sample_dim` names an axis of
        `x` that already holds samples, each of which gets a structure. Draws in eval() are hard.
        """
        is_plain = (
            num_samples is None and sample_dim is None and not (self.training or is_symbol(x))
        )
        if is_plain and (outputs := expected_outputs(self, x)) is not None:
            return outputs
        _checks.alike("x", x, "the layer", self.weight)
        leading, width = x.dim() - self._row_axes, self.sticks.width
        if leading < 0 or x.shape[leading] != width:
            expected, layer = f"{width} features on its last axis", "Linear"
            if self._row_axes > 1:
                axes = "T" if self._row_axes == 2 else "H, W"
                expected, layer = f"shape (..., {width}, {axes})", f"Conv{self._row_axes - 1}d"
            raise ValueError(
                f"x must have {expected}, got shape {tuple(x.shape)}; put an nn.{layer} in front "
                "to change the width"
            )
        if sample_dim is None:
            h = x if leading == 1 else x.reshape(math.prod(x.shape[:leading]), *x.shape[leading:])
            out = self._run(h, num_samples)
            if num_samples is None:
                return out.view(x.shape)
            return out if leading == 1 else out.view(num_samples, *x.shape)
        axis = sample_axis(x, num_samples, sample_dim, range(leading, x.dim()))
        x = x.movedim(axis, 0)
        h = x.reshape(x.shape[0], math.prod(x.shape[1:leading]), *x.shape[leading:])
        return self._run(h, x.shape[0]).view(x.shape).movedim(0, axis)

    def _run(self, h: Tensor, num_samples: int | None, *, pooled: bool = False) -> Tensor:
        """Draw the masks and run the layers.

        With `pooled`, the result is each image's mean over the pixels.
        """
        masks = self.sticks(num_samples)
        if self.mask_input:
            h, masks = self._mask_input(h, masks)
        inputs = h, masks, *self._layers()
        return sampled_stack(inputs, self._running_stats(), pooled=pooled, **self._options())
