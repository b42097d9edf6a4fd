"""Beta sticks, the structures drawn from them, and their KL divergence. Sticks are float64."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb._checks import InvalidSticksError
from fastsb.kernels._types import KLOptions, StructureOptions
from fastsb.kernels.reference._philox import uniforms, words
from fastsb.kernels.reference._relaxed import binary

_DEPTH_THRESHOLD = 0.01


def _checked(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if not bool(((a > 0) & (b > 0) & a.isfinite() & b.isfinite()).all()):
        raise InvalidSticksError(a, b)
    return a.double(), b.double()


def _log_gamma_draws(shape: Tensor, seed: Tensor, samples: int, stream: int) -> Tensor:
    """Marsaglia and Tsang's Gamma(shape + 1) times u^(1 / shape), with a stream per attempt."""
    layer = torch.arange(len(shape), device=shape.device)
    sample = torch.arange(samples, device=shape.device)[:, None]
    d = shape + 2 / 3
    draws = shape.new_full((samples, len(shape)), math.nan)
    while bool(draws.isnan().any()):
        u = ((words(seed, layer, sample, stream).double() + 0.5) * 2.0**-32).unbind(-1)
        x = torch.sqrt(-2 * u[0].log()) * torch.cos(2 * math.pi * u[1])
        v = (1 + x / torch.sqrt(9 * d)) ** 3
        accepted = u[2].log() < x * x / 2 + d * (1 - v + v.log())
        draws = torch.where(draws.isnan() & accepted, (d * v).log() + u[3].log() / shape, draws)
        stream += 2
    return draws


def _cdf_fraction(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """C in F(x) = x^a (1 - x)^b C / (a B(a, b)), from DLMF 8.17.22 by Lentz's method."""
    upper = torch.ones_like(a)
    fraction = lower = 1 / (1 - (a + b) * x / (a + 1))
    for m in range(1, 10_000):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        before = fraction
        for term in (even, odd):
            lower, upper = 1 / (1 + term * lower), 1 + term / upper
            fraction = fraction * upper * lower
        change = fraction / before - 1
        if bool((change.real.abs() + change.imag.abs() / _STEP < 1e-11).all()):
            break
    return fraction


_STEP = 1e-100  # f(x + ih) = f(x) + ih f'(x): a derivative with no subtraction


def _logit_gradients(a: Tensor, b: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
    """The implicit gradient of logit(ν) at a fixed quantile: -(∂F/∂a, ∂F/∂b) / (∂F/∂logit)."""
    # Where the fraction converges slowly, use 1 - ν ~ Beta(b, a), whose logit is the negative.
    mirrored = logit.sigmoid() > (a + 1) / (a + b + 2)
    a, b = torch.where(mirrored, b, a), torch.where(mirrored, a, b)
    logit = torch.where(mirrored, -logit, logit)
    ih = _STEP * 1j
    c = _cdf_fraction(torch.stack([a + ih, a]), torch.stack([b, b + ih]), logit.sigmoid())
    value, slopes, both = c[0].real, c.imag / _STEP, (a + b).digamma()
    da = (value * (F.logsigmoid(logit) + both - (a + 1).digamma()) + slopes[0]) / a
    db = (value * (F.logsigmoid(-logit) + both - b.digamma()) + slopes[1]) / a
    return torch.where(mirrored, db, -da), torch.where(mirrored, da, -db)


class _StickLogits(torch.autograd.Function):
    """(samples, K) draws of logit(ν), ν ~ Beta(a, b)."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, seed: Tensor, samples: int) -> Tensor:
        return _log_gamma_draws(a, seed, samples, 1) - _log_gamma_draws(b, seed, samples, 2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        da, db = _logit_gradients(*ctx.saved_tensors)
        return (grad * da).sum(0), (grad * db).sum(0), None, None


def log_keep_rates(a: Tensor, b: Tensor, seed: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    """(samples, K) draws of ln π and ln(1 - π), where 1 - π_k = Σ_{j<=k} π_{j-1} (1 - ν_j)."""
    logit = _StickLogits.apply(*_checked(a, b), seed, samples)
    log_pi = F.logsigmoid(logit).cumsum(1)
    return log_pi, (F.pad(log_pi, (1, -1)) + F.logsigmoid(-logit)).logcumsumexp(1)


def structure(
    a: Tensor, b: Tensor, seed: Tensor, options: StructureOptions
) -> tuple[Tensor, Tensor]:
    logs, width, samples, temperature, hard = options
    a, b = (a.exp(), b.exp()) if logs else (a, b)
    on, off = log_keep_rates(a, b, seed, samples)
    u = uniforms(seed, samples, a[:, None].expand(-1, width))
    masks = binary((on - off).to(a.dtype)[..., None], u, temperature, hard)
    number = torch.arange(1, len(a) + 1, device=a.device)
    depths = (number * (masks.sum(-1) > _DEPTH_THRESHOLD)).amax(1)
    return masks * (number <= depths[:, None])[..., None], depths


def beta_kl(a: Tensor, b: Tensor, options: KLOptions) -> Tensor:
    logs, alpha, beta, weight = options
    x, y = _checked(a.exp(), b.exp()) if logs else _checked(a, b)
    prior = math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
    posterior, both = x.lgamma() + y.lgamma() - (x + y).lgamma(), (x + y).digamma()
    kl = prior - posterior + (x - alpha) * (x.digamma() - both) + (y - beta) * (y.digamma() - both)
    return (kl if weight is None else weight * kl.sum()).to(a.dtype)
