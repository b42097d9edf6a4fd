"""Gates on the whole inputs and blocks of a dense SB-LWTA layer."""

import math

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb._types import Option, Options
from fastsb.kernels import reference
from fastsb.kernels.arguments import UnitPrior
from fastsb.nn._gated import START_LOGIT
from fastsb.nn._generators import current_generator

_TEMPERATURE = 0.5
# The prior charges this many nats for each multiply-add of the dense layer that is left.
_NATS_PER_MULTIPLY_ADD = 0.3
# A unit of a small layer has too few multiply-adds for their cost to close it, so there each pair
# of open hidden units costs this many nats too. The charge fades out as the layer grows.
_PAIR_COST, _LARGE_LAYER_WEIGHTS = 1.0, 30_000
# A gate counts as fully open from its starting probability on, so new gates change no prediction.
_STRETCH = 1 + math.exp(-START_LOGIT) + 1e-6


class UnitGates(nn.Module):
    """Gates on a dense layer's whole inputs and blocks.

    Their prior is proportional to exp(-cost × open inputs × open outputs).

    The prior of a small hidden layer also charges for the square of its open outputs. That removes
    units which only duplicate others, and asks little of the last few.

    A layer without an activation is taken for an output layer, and has no gates on its blocks.
    """

    def __init__(self, weight: Tensor, competitors: int, *, hidden: bool) -> None:
        super().__init__()
        self._outputs, self._inputs = weight.shape
        self.logits = nn.Parameter(
            weight.new_empty(self._inputs + hidden * self._outputs // competitors)
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.logits.fill_(START_LOGIT)

    def _load_from_state_dict(self, state_dict: Option, prefix: str, *args: Option) -> None:
        """Load the gates, or leave them open if the state is of a layer that had none."""
        if (weight := state_dict.get(f"{prefix}logits")) is None:
            weight = torch.full(self.logits.shape, START_LOGIT, dtype=self.logits.dtype)
        super()._load_from_state_dict({f"{prefix}logits": weight} | state_dict, prefix, *args)

    def _sides(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Split the gates into those of the inputs (..., inputs) and those of the outputs (...,
        outputs).
        """
        return reference.unit_sides(z, self._inputs, self._outputs)

    def expected(self) -> tuple[Tensor, Tensor]:
        return self._sides((self.logits.sigmoid() * _STRETCH).clamp(max=1))

    def draw(self, rows: torch.Size) -> tuple[Tensor, Tensor]:
        """Draw the gates.

        In training each row has its own, and in eval() all the rows of a sampled network share one
        draw.
        """
        options: Options = {"generator": current_generator()}
        if not self.training or not rows.numel():
            return self._sides(SF.concrete_bernoulli(self.logits, 1.0, hard=True, **options))
        z = SF.concrete_bernoulli(self.logits, _TEMPERATURE, num_samples=rows.numel(), **options)
        return self._sides(z.view(*rows, -1))

    def prior(self) -> UnitPrior:
        smallness = max(1 - self._inputs * self._outputs / _LARGE_LAYER_WEIGHTS, 0)
        is_hidden = len(self.logits) > self._inputs
        return UnitPrior(_TEMPERATURE, _NATS_PER_MULTIPLY_ADD, is_hidden * smallness * _PAIR_COST)

    def kl(self) -> Tensor:
        """Return the KL divergence, up to the prior's normalising constant."""
        logits = SF.at_least_float32(self.logits)
        return reference.unit_gates_kl(logits, self._inputs, self._outputs, self.prior())
