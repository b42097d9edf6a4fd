"""Beta sticks, the structures drawn from them, and their KL divergence. Sticks are float64."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb._checks import InvalidSticksError
from fastsb._compat import known_to_hold
from fastsb.kernels import arguments
from fastsb.kernels.network import Prior
from fastsb.kernels.reference._beta import beta_logits
from fastsb.kernels.reference._philox import uniforms
from fastsb.kernels.reference._relaxed import binary

_DEPTH_THRESHOLD = 0.01


def _checked(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if known_to_hold(~((a > 0) & (b > 0) & a.isfinite() & b.isfinite()).all()):
        raise InvalidSticksError(a, b)
    return a.double(), b.double()


def _log_cumulative_sums(logs: Tensor) -> Tensor:
    """Return logcumsumexp(1), computed by doubling. torch's own has a NaN second derivative where a
    gradient is zero.
    """
    step = 1
    while step < logs.shape[1]:
        pairs = torch.stack([logs[:, step:], logs[:, :-step]])
        logs, step = torch.cat([logs[:, :step], pairs.logsumexp(0)], 1), 2 * step
    return logs


def log_keep_rates(a: Tensor, b: Tensor, seed: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    """Return (samples, K) draws of ln π and ln(1 - π), where 1 - π_k = Σ_{j<=k} π_{j-1} (1 -
    ν_j).
    """
    logit = beta_logits(*_checked(a, b), seed, samples)
    log_pi = F.logsigmoid(logit).cumsum(1)
    return log_pi, _log_cumulative_sums(F.pad(log_pi, (1, -1)) + F.logsigmoid(-logit))


def structure(args: arguments.Structure) -> tuple[Tensor, Tensor]:
    a, b, seed, logs, width, samples, temperature, hard = args
    a, b = (a.exp(), b.exp()) if logs else (a, b)
    on, off = log_keep_rates(a, b, seed, samples)
    u = uniforms(seed, samples, a[:, None].expand(-1, width))
    masks = binary((on - off).to(a.dtype)[..., None], u, temperature, hard)
    number = torch.arange(1, len(a) + 1, device=a.device)
    depths = (number * (masks.sum(-1) > _DEPTH_THRESHOLD)).amax(1)
    return masks * (number <= depths[:, None])[..., None], depths


def size_cost(log_a: Tensor, log_b: Tensor, terms: arguments.SticksObjective) -> Tensor:
    """Return the charge for the expected depth.

    E[π] goes through logarithms, as cumprod's gradient would wait for a GPU.
    """
    keep_rates = F.logsigmoid(log_a - log_b).cumsum(0).exp()
    return terms.layer_cost * keep_rates[terms.free_layers :].sum()


def _beta_kl(
    a: Tensor, b: Tensor, alpha: Tensor | float, beta: Tensor | float, log_norm: Tensor | float
) -> Tensor:
    """Return the KL divergence from a Beta prior.

    `log_norm` is the logarithm of the prior's Beta function.
    """
    posterior, both = a.lgamma() + b.lgamma() - (a + b).lgamma(), (a + b).digamma()
    slopes = a.digamma() - both, b.digamma() - both
    return log_norm - posterior + (a - alpha) * slopes[0] + (b - beta) * slopes[1]


def beta_kl(args: arguments.BetaKL) -> tuple[Tensor]:
    a, b, logs, alpha, beta, weight = args
    x, y = _checked(a.exp(), b.exp()) if logs else _checked(a, b)
    log_norm = math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
    kl = _beta_kl(x, y, alpha, beta, log_norm)
    return ((kl if weight is None else weight * kl.sum()).to(a.dtype),)


def kl_by_stick(log_a: Tensor, log_b: Tensor, prior: Prior) -> Tensor:
    """Return each stick's KL divergence (K,), also from a prior that differs between the sticks."""
    a, b = _checked(log_a.exp(), log_b.exp())
    alpha, beta = a.new_tensor(prior)
    log_norm = alpha.lgamma() + beta.lgamma() - (alpha + beta).lgamma()
    return _beta_kl(a, b, alpha, beta, log_norm).to(log_a.dtype)
