"""The stack of fixed depth on which the baselines differ only in their masks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _checks
from fastsb._types import Options, Pytree
from fastsb.kernels import cpu, kernels_for
from fastsb.kernels.network import Masks, Stack
from fastsb.nn import ResidualLayers, VariationalModule, current_generator, uses_expectations

TEMPERATURE = 0.1  # Every baseline's relaxed masks have this temperature.


class StackConfig(NamedTuple):
    depth: int
    width: int
    images: bool
    device: torch.device | str | None = None
    dtype: torch.dtype | None = None
    norm: bool = True
    mask_input: bool = False


class FixedStack(ResidualLayers):
    """A stack of `depth` residual layers like the main method's, with every unit on.

    With `mask_input` the first of them is the layer before the stack, which takes only a mask here.
    """

    _has_plain_form = False

    def __init__(self, config: StackConfig) -> None:
        self.depth, self.width, self.images = config.depth, config.width, config.images
        self.mask_input = config.mask_input
        super().__init__(
            config.width,
            layers=config.depth - config.mask_input,
            kernel=(3, 3) if config.images else (),
            norm=config.norm,
            device=config.device,
            dtype=config.dtype,
        )

    @property
    def _may_draw(self) -> bool:  # type: ignore[override]
        return type(self).draw_masks is not FixedStack.draw_masks

    def _as_masks(self) -> Masks | None:
        """Describe the masks that `draw_masks` makes to the network's kernel, if it has them."""
        return None

    def _as_operation(self, source: int, width: int) -> Stack | None:
        masks = self._as_masks()
        return None if self._may_draw and masks is None else self._as_stack(source, width, masks)

    def expected_masks(self) -> Tensor:
        """Return the masks of a plain call in eval(), which broadcast to (L, M)."""
        return self.weight.new_ones(())

    def _expected_masks(self) -> Tensor:
        return self.expected_masks().expand(1, self.depth, self.width)

    def draw_masks(self, samples: int, rows: int) -> Tensor | None:
        """Return masks (S, L, M) or (S, L, B, M), or None if the method draws nothing."""
        return None

    def forward(self, h: Tensor, num_samples: int | None = None) -> Tensor:
        samples = 1 if num_samples is None else _checks.integer("num_samples", num_samples)
        masks = None if uses_expectations(self, num_samples) else self.draw_masks(samples, len(h))
        if masks is None:
            masks = self._expected_masks()
        h_in, masks = self._mask_input(h, masks) if self.mask_input else (h, masks)
        out = self._run_layers(h_in, masks)
        return out[0] if num_samples is None else out.expand(samples, *h.shape)

    def every_depth(self, h: Tensor) -> Tensor:
        """Return the states (L + 1, B, ...): `h`, and then the output of each layer."""
        if kernels_for(self.weight, h) is cpu and not _checks.autocasting(h):
            # Each depth is a sample, and these kernels run the layers that samples share only once.
            prefixes = h.new_ones(self.depth + 1, self.depth).tril(-1)
            return self._run_layers(h, prefixes[..., None].expand(-1, -1, self.width))
        function = SF.masked_residual_conv2d if self.images else SF.masked_residual_linear
        states, mask = [h], h.new_ones(self.width)
        packed: list[Pytree] = [self.weight, self.bias, self.gain, self.shift]
        packed += self.running_mean, self.running_var, self.running_count
        by_layer = ([None] * self.depth if values is None else values for values in packed)
        for layer in zip(*by_layer, strict=True):
            options: Options = {"norm": self.norm, "training": self._takes_batch_statistics}
            options["running_stats"] = layer[4:] if self.norm else None
            states.append(function(states[-1], mask, *layer[:4], **options))
        return torch.stack(states)

    def extra_repr(self) -> str:
        return f"depth={self.depth}, width={self.width}, images={self.images}"


class MaskPosterior(VariationalModule):
    """Free parameters of a distribution over masks. They are not decayed, and every step updates
    all of them, which is why they do not sit beside a stack's packed weights."""

    # Each method creates only the parameters that it needs.
    logit: Tensor
    keep_logit: Tensor
    log_a: Tensor
    log_b: Tensor

    def __init__(self, like: Tensor, shape: tuple[int, ...], **starts: float) -> None:
        super().__init__()
        self._starts = starts
        for name in starts:
            self.register_parameter(name, nn.Parameter(like.new_empty(shape)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, start in self._starts.items():
            self.get_parameter(name).fill_(start)

    def lr_multipliers(self) -> dict[Tensor, float]:
        return dict.fromkeys(self.parameters(), 1.0)

    def kl(self, weight: float) -> Tensor:
        """Return zero. The module that holds this one computes the penalty."""
        return next(self.parameters()).new_zeros(())


def draw_gates(logits: Tensor, samples: int | None, hard: bool) -> Tensor:
    return SF.concrete_bernoulli(
        logits, TEMPERATURE, num_samples=samples, hard=hard, generator=current_generator()
    )
