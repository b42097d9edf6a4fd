"""The random scales by which the compression baselines prune: one for each unit or filter."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb._types import Option
from fastsb.functional import at_least_float32
from fastsb.nn import POSTERIOR_LR, START_LOG_STD, VariationalModule, current_generator

_K1, _K2, _K3 = 0.63576, 1.87320, 1.48695
# This is ln τ0², where τ0² is the scale of the horseshoe's global Gamma prior.
_LOG_THETA = 2 * math.log(1e-5)


def noise(like: Tensor, *shape: int) -> Tensor:
    """Draw standard normal noise on `like`'s device.

    The generator of `fastsb.sample` is always a CPU's.
    """
    generator = current_generator()
    if generator is None or generator.device.type == like.device.type:
        return like.new_empty(shape).normal_(generator=generator)
    drawn = torch.randn(shape, generator=generator, device="cpu", pin_memory=like.is_cuda)
    return drawn.to(like, non_blocking=like.is_cuda)


class Scales(VariationalModule):
    """The posterior q(z) over `groups` scales.

    In eval(), a group whose score is below `threshold` is removed.
    """

    threshold: float

    def lr_multipliers(self) -> dict[Tensor, float]:
        return dict.fromkeys(self.parameters(), POSTERIOR_LR)

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def draw(self, rows: int) -> Tensor:
        """Draw scales with shape (rows, groups)."""
        raise NotImplementedError

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance."""
        raise NotImplementedError

    def scores(self) -> Tensor:
        """Return a score from 0 to 1 for each group, which rises with the statistic by which the
        method keeps it.
        """
        raise NotImplementedError


class _GaussianScales(Scales):
    """z ~ N(μ, σ²). With α = σ² / μ², the score is 1 / (1 + α)."""

    def __init__(self, groups: int, **factory_options: Option) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.empty(groups, **factory_options))
        self.log_std = nn.Parameter(torch.empty(groups, **factory_options))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.mean.fill_(1)
        self.log_std.fill_(START_LOG_STD)

    def draw(self, rows: int) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), noise(self.mean, rows, len(self.mean)))

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.mean, (2 * self.log_std).exp()

    def _log_alpha(self) -> Tensor:
        log_square = (at_least_float32(self.mean).square() + 1e-16).log()
        return 2 * at_least_float32(self.log_std) - log_square

    def scores(self) -> Tensor:
        return torch.sigmoid(-self._log_alpha())


class Bottleneck(_GaussianScales):
    """VIBNet (Dai et al. 2018). Its γ is the KL's weight: kl_weight / N in `fit`."""

    threshold = 0.5  # At this score, σ² = μ².

    def kl(self, weight: float) -> Tensor:
        """Return Σ ½ ln(1 + μ² / σ²)."""
        return weight / 2 * F.softplus(-self._log_alpha()).sum()


class NormalJeffreys(_GaussianScales):
    """BC-GNJ (Louizos et al. 2017): the prior is log-uniform."""

    threshold = 1 / (1 + math.exp(3))  # At this score, ln α = 3.

    def kl(self, weight: float) -> Tensor:
        """Return Molchanov et al.'s approximation.

        The improper prior's constant is set so that α = ∞ gives 0.
        """
        log_alpha = self._log_alpha()
        fitted = _K1 * torch.sigmoid(-_K2 - _K3 * log_alpha)
        return weight * (fitted + F.softplus(-log_alpha) / 2).sum()


class Horseshoe(Scales):
    """BC-GHS (Louizos et al. 2017): z_i = √(s_a s_b α_i β_i), with log-normal posteriors.

    Row 0 of the parameters has the Gamma variables and row 1 the inverse Gamma ones. Column 0 is
    the layer's s, and the rest are the groups'. The score is the mode of z, exp(E ln z - Var ln z),
    over the layer's largest, as each layer has a global scale of its own.
    """

    threshold = 1e-3

    def __init__(self, groups: int, **factory_options: Option) -> None:
        super().__init__()
        self.log_median = nn.Parameter(torch.empty(2, 1 + groups, **factory_options))
        self.log_std = nn.Parameter(torch.empty(2, 1 + groups, **factory_options))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start s_a at its prior's scale and s_b at the inverse of that, so that z is 1."""
        self.log_median.zero_()
        self.log_median[0, 0], self.log_median[1, 0] = _LOG_THETA, -_LOG_THETA
        self.log_std.fill_(START_LOG_STD)

    def _halves(self) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of ½ ln(s_a s_b), and of each ½ ln(α_i β_i)."""
        return self.log_median.sum(0) / 2, (2 * self.log_std).exp().sum(0) / 4

    def _log_moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._halves()
        return mean[0] + mean[1:], variance[0] + variance[1:]

    def draw(self, rows: int) -> Tensor:
        mean, variance = self._halves()
        logs = torch.addcmul(mean, variance.sqrt(), noise(mean, rows, len(mean)))
        return (logs[:, :1] + logs[:, 1:]).exp()

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._log_moments()
        return (mean + variance / 2).exp(), variance.expm1() * (2 * mean + variance).exp()

    def scores(self) -> Tensor:
        mean, variance = self._log_moments()
        log_mode = at_least_float32(mean - variance)
        return (log_mode - log_mode.max()).exp()

    def kl(self, weight: float) -> Tensor:
        """Return the KL from Gamma(½, θ), which is e^(m + v/2) - ½ (m + ln v + 1 + ln 2) after ln θ
        is subtracted from m. An inverse Gamma variable is the reciprocal of a Gamma one, which
        turns m into -m.
        """
        gamma, inverse = at_least_float32(self.log_median)
        m = torch.stack([torch.cat([gamma[:1] - _LOG_THETA, gamma[1:]]), -inverse])
        log_v = 2 * at_least_float32(self.log_std)
        return weight * ((m + log_v.exp() / 2).exp() - (m + log_v + 1 + math.log(2)) / 2).sum()


SCALES = {"vibnet": Bottleneck, "bc_gnj": NormalJeffreys, "bc_ghs": Horseshoe}
