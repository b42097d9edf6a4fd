"""The stick-breaking posterior over a stack's depth and dropout, and its KL term."""

import math

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.functional._common import widen
from fastsb.functional._sticks import draw_structure, stick_kl
from fastsb.kernels._types import StructureOptions
from fastsb.nn._draws import is_repeatable, sampling
from fastsb.nn._user_models import gathered

# A layer counts towards the reported depth from this expected keep rate on.
KEPT_FROM = 0.05


class Variational(nn.Module):
    """A module with a term in `kl_loss`."""

    def kl(self, weight: float) -> Tensor:
        raise NotImplementedError

    def paces(self) -> dict[Tensor, float]:
        """Parameters that `fit` does not decay, each with its multiple of the learning rate."""
        return {}


class Sticks(Variational):
    """Beta(a_k, b_k) for each of `max_depth` sticks, learned as logarithms."""

    def __init__(
        self,
        width: int,
        max_depth: int,
        prior: tuple[float, float],
        temperature: float,
        start: tuple[float, float],
        start_depth: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.width = width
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
        return widen(self.log_a).exp(), widen(self.log_b).exp()

    def keep_rates(self) -> Tensor:
        """E[π_k], the product of the sticks' means a / (a + b)."""
        return torch.sigmoid(widen(self.log_a) - widen(self.log_b)).cumprod(0)

    def depth(self) -> int:
        return int((self.keep_rates() >= KEPT_FROM).sum())

    def kl(self, weight: float) -> Tensor:
        return stick_kl(self.log_a, self.log_b, True, self.prior, weight)

    def forward(self, num_samples: int | None) -> Tensor:
        """Masks (S, K, M): relaxed in training; in eval() hard, or expected for a plain call."""
        if is_repeatable(self, num_samples):
            return self.keep_rates().to(self.log_a.dtype)[None, :, None].expand(1, -1, self.width)
        samples = 1 if num_samples is None else num_samples
        options = StructureOptions(True, self.width, samples, self.temperature, not self.training)
        return draw_structure(self.log_a, self.log_b, options, self.training, sampling.generator)[0]

    def extra_repr(self) -> str:
        return f"prior={self.prior}, temperature={self.temperature}"


def find_variational(model: nn.Module) -> list[Variational]:
    return [module for module in model.modules() if isinstance(module, Variational)]


def total_kl(modules: list[Variational], weight: float) -> Tensor:
    terms = [module.kl(weight) for module in modules]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def kl_loss(model: nn.Module, dataset_size: int) -> Tensor:
    """The term to add to a loss that is a mean over rows: the KL over `dataset_size`.

    It sums over every fastsb layer in `model` (zero if there is none), and depends on the
    parameters alone. `dataset_size` is the number of training rows, not the size of a batch.
    An SB-LWTA layer draws its sticks afresh for its gates' KL, and adds its winners' KL by itself.
    """
    _checks.module("model", model)
    rows = _checks.integer("dataset_size", dataset_size, 1, 2**63 - 1)
    return total_kl([gathered(module) for module in find_variational(model)], 1 / rows)
