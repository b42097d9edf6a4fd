"""The baselines that differ in their masks: for each row and unit, or for a whole layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import fastsb.functional as SF
from fastsb import _checks
from fastsb.functional import at_least_float32
from fastsb.kernels.network import BernoulliMasks, ConcreteMasks, IBPMasks
from fastsb.kernels.reference import concrete_dropout_kl, kumaraswamy_logits
from fastsb.models.baselines._fixed import (
    TEMPERATURE,
    FixedStack,
    MaskPosterior,
    StackConfig,
    draw_gates,
)
from fastsb.nn import VariationalModule, current_generator

_PRUNED_BELOW = 1e-3


class MCDropout(FixedStack):
    """Gal and Ghahramani (2016): Bernoulli masks scaled by 1 / (1 - p), in prediction too."""

    def __init__(self, config: StackConfig, p: float = 0.1) -> None:
        super().__init__(config)
        self.p = _checks.number("p", p, 0.0, 1.0)

    @property
    def _may_draw(self) -> bool:  # type: ignore[override]
        return self.p > 0

    def _as_masks(self) -> BernoulliMasks | None:
        return BernoulliMasks(self.p) if self.p else None

    def draw_masks(self, samples: int, rows: int) -> Tensor | None:
        if not self.p:
            return None
        shape = self.depth, rows, self.width
        logits = self.weight.new_full(shape, math.log1p(-self.p) - math.log(self.p))
        return draw_gates(logits, samples, hard=True).div_(1 - self.p)


class ConcreteDropout(FixedStack, VariationalModule):
    """Gal, Hron and Kendall (2017): each layer learns its rate p, through relaxed masks."""

    def __init__(self, config: StackConfig, length_scale: float = 0.01) -> None:
        super().__init__(config)
        self.length_scale = _checks.positive("length_scale", length_scale)
        self.rates = MaskPosterior(self.weight, (self.depth,), keep_logit=math.log(0.9 / 0.1))

    def _as_masks(self) -> ConcreteMasks:
        return ConcreteMasks(self.rates.keep_logit, TEMPERATURE, self.length_scale)

    def draw_masks(self, samples: int, rows: int) -> Tensor:
        logit = self.rates.keep_logit[:, None, None]
        gates = draw_gates(logit.expand(-1, rows, self.width), samples, hard=False)
        return gates / logit.sigmoid()

    def kl(self, weight: float) -> Tensor:
        logit, matrices = map(at_least_float32, (self.rates.keep_logit, self.weight))
        return weight * concrete_dropout_kl(logit, matrices, self.length_scale)


class IBPDropout(FixedStack, VariationalModule):
    """Lee et al. (2019): each unit has a keep rate π ~ Kumaraswamy(a, b), with prior Beta(c, 1).

    Prediction multiplies by E[π]. Units start open, at the (8, 1) of the main method's sticks.
    """

    def __init__(self, config: StackConfig, concentration: float = 1.1) -> None:
        super().__init__(config)
        self.concentration = _checks.positive("concentration", concentration)
        self.rates = MaskPosterior(
            self.weight, (self.depth, self.width), log_a=math.log(8), log_b=0.0
        )

    def _as_masks(self) -> IBPMasks:
        return IBPMasks(self.rates.log_a, self.rates.log_b, TEMPERATURE, self.concentration)

    def expected_masks(self) -> Tensor:
        """Return E[π] = Γ(1 + 1/a) Γ(1 + b) / Γ(1 + 1/a + b)."""
        inverse, b = (-self.rates.log_a.double()).exp(), self.rates.log_b.double().exp()
        mean = ((1 + inverse).lgamma() + (1 + b).lgamma() - (1 + inverse + b).lgamma()).exp()
        return torch.where(mean < _PRUNED_BELOW, 0, mean).to(self.weight.dtype)

    def draw_masks(self, samples: int, rows: int) -> Tensor | None:
        if not self.training:
            return None
        log_a, log_b = map(at_least_float32, (self.rates.log_a, self.rates.log_b))
        # A Concrete draw of even odds and unit temperature is uniform.
        even = torch.zeros_like(log_a)
        u = SF.concrete_bernoulli(even, 1.0, num_samples=samples, generator=current_generator())
        logits = kumaraswamy_logits(log_a, log_b, u).to(self.weight.dtype)
        return draw_gates(logits[:, :, None].expand(-1, -1, rows, -1), None, hard=False)

    def kl(self, weight: float) -> Tensor:
        log_a, log_b = self.rates.log_a.flatten(), self.rates.log_b.flatten()
        alpha, generator = self.concentration, current_generator()
        return weight * SF.kumaraswamy_sticks(log_a, log_b, alpha, generator=generator).kl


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
