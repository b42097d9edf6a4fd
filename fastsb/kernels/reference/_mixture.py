"""The central intervals of mixtures of Gaussians.

An end solves ln F(x) = ln tail, which stays well scaled far into the tail. The upper end is the
lower end of the mirrored mixture. Halley's method starts from the Gaussian that has the mixture's
moments. It keeps the root bracketed, and bisects wherever a step would leave the bracket or be no
less than half of the step before the last, as between components that lie far apart.
"""

import math

import torch
from torch import Tensor

from fastsb.kernels import arguments

_MOST_STEPS = 200
_LEAST_SCALE = 1e-30


def _lower_end(means: Tensor, scales: Tensor, weights: Tensor, tail: float, z: float) -> Tensor:
    # The end lies between the extreme components' own.
    low, high = (means + z * scales).aminmax(dim=0)
    centre = (weights * means).sum(0)
    spread = (weights * ((means - centre) ** 2 + scales**2)).sum(0).sqrt()
    x = (centre + z * spread).nan_to_num().clamp(low, high)
    # The method converges cubically, so a step of this length leaves only a rounding error.
    tolerance = torch.finfo(x.dtype).eps ** (1 / 3) * 2 * scales.amin(0) / (1 - z)
    pending, last_step = low < high, high - low
    earlier_step = 2 * last_step
    for _ in range(_MOST_STEPS):
        if not pending.any():
            break
        t = ((x - means) / scales).clamp(-40, 40)
        densities = weights / scales * (-0.5 * t**2).exp() / math.sqrt(2 * math.pi)
        cdf, density = (0.5 * weights * (-t / math.sqrt(2)).erfc()).sum(0), densities.sum(0)
        low, high = torch.where(cdf < tail, x, low), torch.where(cdf < tail, high, x)
        newton = -(cdf / tail).log() * cdf / density
        curvature = -(densities * t / scales).sum(0) / density - density / cdf
        step = newton / (1 + 0.5 * newton * curvature).clamp(0.5, 2)
        is_last = (newton.abs() <= tolerance) | (x + step == x)
        is_safe = (low < x + step) & (x + step < high) & (2 * step.abs() < earlier_step)
        middle = 0.5 * low + 0.5 * high
        moved = torch.where(is_last | is_safe, x + step, middle)
        earlier_step, last_step = last_step, (moved - x).abs()
        x = torch.where(pending, moved, x)
        pending = pending & ~is_last & (low < middle) & (middle < high)
    return x


def mixture_interval(args: arguments.MixtureInterval) -> Tensor:
    """Return the lower and upper ends, (2, N)."""
    rest = args.scales.clamp(min=_LEAST_SCALE), args.weights[:, None], args.tail, args.z
    return torch.stack([_lower_end(args.means, *rest), -_lower_end(-args.means, *rest)])
