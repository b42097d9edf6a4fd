"""The baselines that skip whole layers, with one mask for a layer and pass."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb import _checks
from fastsb.functional import at_least_float32
from fastsb.models.baselines._fixed import FixedStack, MaskPosterior, StackConfig, draw_gates
from fastsb.nn import VariationalModule


class BAL(FixedStack, VariationalModule):
    """Dikov and Bayer (2019): h <- s h + (1 - s) f(h), where each layer learns P(s = 1).

    As f(h) is the residual block h + g(h), this is h + (1 - s) g(h): the mask is 1 - s.
    """

    def __init__(self, config: StackConfig, skip: float = 0.1) -> None:
        super().__init__(config)
        self.skip = _checks.positive("skip", _checks.number("skip", skip, 0.0, 1.0))
        logit = math.log1p(-self.skip) - math.log(self.skip)
        self.rates = MaskPosterior(self.weight, (self.depth,), keep_logit=logit)

    def expected_masks(self) -> Tensor:
        return self.rates.keep_logit.sigmoid()[:, None]

    def draw_masks(self, samples: int, rows: int) -> Tensor:
        gates = draw_gates(self.rates.keep_logit, samples, hard=not self.training)
        return gates[:, :, None].expand(-1, -1, self.width)

    def kl(self, weight: float) -> Tensor:
        logit = at_least_float32(self.rates.keep_logit)
        kept, skipped = F.logsigmoid(logit), F.logsigmoid(-logit)
        terms = kept.exp() * (kept - math.log1p(-self.skip))
        return weight * (terms + skipped.exp() * (skipped - math.log(self.skip))).sum()


class StochasticDepth(FixedStack):
    """Huang et al. (2016): layer l of L survives a batch with probability 1 - l / (2L).

    Prediction runs every layer, scaled by that probability.
    """

    def expected_masks(self) -> Tensor:
        number = torch.arange(1, self.depth + 1, device=self.weight.device)
        return 1 - number.to(self.weight.dtype)[:, None] / (2 * self.depth)

    def draw_masks(self, samples: int, rows: int) -> Tensor | None:
        if not self.training:
            return None
        gates = draw_gates(self.expected_masks().logit(), samples, hard=True)
        return gates.expand(-1, -1, self.width)
