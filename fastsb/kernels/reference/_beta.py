"""Reparameterised Beta draws in float64, with implicit gradients (Figurnov et al. 2018)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb._compat import known_to_hold
from fastsb._types import AutogradContext, Pytree
from fastsb.kernels.reference._philox import words

_ATTEMPTS = 12  # Each attempt is accepted at least 95% of the time, so all fail once in 1e15 draws.
# The complex step f(x + ih) = f(x) + ih f'(x) gives a derivative without a subtraction.
_COMPLEX_STEP = 1e-100


def _log_gamma_draws(shape: Tensor, seed: Tensor, samples: int, stream: int) -> Tensor:
    """Return the logarithms of Gamma draws, as Marsaglia and Tsang's Gamma(shape + 1) times u^(1 /
    shape). Each attempt has its own stream.
    """
    layer = torch.arange(len(shape), device=shape.device)
    sample = torch.arange(samples, device=shape.device)[:, None]
    streams = stream + 2 * torch.arange(_ATTEMPTS, device=shape.device)[:, None, None]
    u = ((words(seed, layer, sample, streams).double() + 0.5) * 2.0**-32).unbind(-1)
    d = shape + 2 / 3
    x = torch.sqrt(-2 * u[0].log()) * torch.cos(2 * math.pi * u[1])
    v = (1 + x / torch.sqrt(9 * d)) ** 3
    accepted = u[2].log() < x * x / 2 + d * (1 - v + v.log())
    first = accepted & (accepted.cumsum(0) == 1)
    return torch.where(first, (d * v).log() + u[3].log() / shape, 0).sum(0)


def _draw(a: Tensor, b: Tensor, seed: Tensor, samples: int) -> Tensor:
    return _log_gamma_draws(a, seed, samples, 1) - _log_gamma_draws(b, seed, samples, 2)


def _cdf_fraction(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """Return c in F(x) = x^a (1 - x)^b C / (a B(a, b)), from DLMF 8.17.22 by Lentz's method."""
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
        if known_to_hold(~(change.real.abs() + change.imag.abs() / _COMPLEX_STEP >= 1e-11)):
            break
    return fraction


def _slopes(a: Tensor, b: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the implicit gradient of logit(ν) at a fixed quantile: -(∂F/∂a, ∂F/∂b) /
    (∂F/∂logit).
    """
    # Where the fraction converges slowly, use 1 - ν ~ Beta(b, a), whose logit is the negative.
    mirrored = logit.sigmoid() > (a + 1) / (a + b + 2)
    a, b = torch.where(mirrored, b, a), torch.where(mirrored, a, b)
    logit = torch.where(mirrored, -logit, logit)
    ih = _COMPLEX_STEP * 1j
    c = _cdf_fraction(torch.stack([a + ih, a]), torch.stack([b, b + ih]), logit.sigmoid())
    value, slopes, both = c[0].real, c.imag / _COMPLEX_STEP, (a + b).digamma()
    da = (value * (F.logsigmoid(logit) + both - (a + 1).digamma()) + slopes[0]) / a
    db = (value * (F.logsigmoid(-logit) + both - b.digamma()) + slopes[1]) / a
    return torch.where(mirrored, db, -da), torch.where(mirrored, da, -db)


# The fraction runs until it converges, which no graph can hold.
_opaque_slopes = torch.library.custom_op("fastsb::beta_slopes", _slopes, mutates_args=())
_opaque_slopes.register_fake(lambda a, b, logit: (torch.empty_like(logit), torch.empty_like(logit)))


class _Logits(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(_draw)

    @staticmethod
    def setup_context(ctx: AutogradContext, inputs: tuple[Pytree, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], output)
        ctx.save_for_forward(*inputs[:2], output)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        da, db = _slopes(*ctx.saved_tensors)
        return (grad * da).sum(0), (grad * db).sum(0), None, None

    @staticmethod
    def jvp(ctx: AutogradContext, *tangents: Tensor) -> Tensor:
        da, db = _slopes(*ctx.saved_tensors)
        return da * tangents[0] + db * tangents[1]


def beta_logits(a: Tensor, b: Tensor, seed: Tensor, samples: int) -> Tensor:
    """Return (samples, K) draws of logit(ν), where ν ~ Beta(a, b)."""
    if not (torch.compiler.is_compiling() or a.is_meta):
        return _Logits.apply(a, b, seed, samples)
    # Compiled graphs take no Function with a jvp, and need first derivatives only.
    a0, b0 = a.detach(), b.detach()
    logit = _draw(a0, b0, seed, samples)
    if not (a.requires_grad or b.requires_grad):
        return logit
    da, db = _opaque_slopes(a0, b0, logit)
    return logit + da * (a - a0) + db * (b - b0)
