"""The stick-breaking posterior over a stack's depth and dropout, and its KL term."""

import math

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.functional import at_least_float32, draw_structure, stick_kl
from fastsb.nn._generators import current_generator, uses_expectations
from fastsb.nn._variational import VariationalModule

# A layer counts towards the reported depth from this expected keep rate on.
MIN_KEEP_RATE = 0.05


class Sticks(VariationalModule):
    """Beta(a_k, b_k) for each of `max_depth` sticks, learned as logarithms: a stack's `sticks`."""

    def __init__(
        self,
        width: int,
        max_depth: int,
        *,
        prior: tuple[float, float],
        temperature: float,
        start: tuple[float, float],
        start_depth: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.floating_dtype(dtype)
        self.width, max_depth = width, _checks.integer("max_depth", max_depth)
        self.prior = _checks.positive_pair("prior", prior)
        self.temperature = _checks.positive("temperature", temperature)
        self.start = _checks.positive_pair("start", start)
        self.start_depth = _checks.integer("start_depth", start_depth, 0)
        self.log_a = nn.Parameter(torch.empty(max_depth, device=device, dtype=dtype))
        self.log_b = nn.Parameter(torch.empty(max_depth, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Only the first sticks start open: were all open, the cost would grow with max_depth."""
        for log, start, prior in zip((self.log_a, self.log_b), self.start, self.prior, strict=True):
            log.fill_(math.log(prior))
            log[: self.start_depth] = math.log(start)

    def concentrations(self) -> tuple[Tensor, Tensor]:
        """a and b, in float32 at least."""
        return at_least_float32(self.log_a).exp(), at_least_float32(self.log_b).exp()

    def keep_rates(self) -> Tensor:
        """E[π_k], the product of the sticks' means a / (a + b)."""
        return torch.sigmoid(at_least_float32(self.log_a) - at_least_float32(self.log_b)).cumprod(0)

    def depth(self) -> int:
        return int((self.keep_rates() >= MIN_KEEP_RATE).sum())

    def kl(self, weight: float) -> Tensor:
        return stick_kl(self.log_a, self.log_b, logs=True, prior=self.prior, weight=weight)

    def forward(self, num_samples: int | None) -> Tensor:
        """Masks (S, K, M): relaxed in training; in eval() hard, or expected for a plain call."""
        if uses_expectations(self, num_samples):
            return self.keep_rates().to(self.log_a.dtype)[None, :, None].expand(1, -1, self.width)
        return draw_structure(
            self.log_a,
            self.log_b,
            logs=True,
            width=self.width,
            samples=1 if num_samples is None else num_samples,
            temperature=self.temperature,
            hard=not self.training,
            differentiable=self.training,
            generator=current_generator(),
        ).masks

    def extra_repr(self) -> str:
        return f"prior={self.prior}, temperature={self.temperature}"
