"""The depth that held-out rows support, given their losses under each prefix of a stack."""

import functools
import math

import torch
from torch import Tensor

_LEAST_GAIN, _MANY_ROWS, _MAX_LAYER_COST, _RESAMPLES = 0.032, 2500, 4, 1000
# This is a share of the first prefix's. Layers would otherwise be free on separable classes.
_LEAST_SPREAD = 0.25


def standard_error(losses: Tensor) -> Tensor:
    """Return the standard error of the mean over the last axis."""
    return losses.std(-1) / math.sqrt(losses.shape[-1])


@functools.lru_cache(maxsize=8)
def _resampling_noise(prefixes: int) -> Tensor:
    noise = torch.empty(_RESAMPLES, prefixes, dtype=torch.float64, device="cpu")
    return noise.normal_(generator=torch.Generator().manual_seed(0))


def choose_depth(losses: Tensor, strictness: float, shallowest: int = 0) -> int:
    """Choose by float64 losses (prefixes, rows), whose scale and offset do not matter.

    Layer k is charged one standard error of its gain, and a share of the standard error of the
    best prefix's loss that grows as k² up to k = 4. Gains fall off slowly, and a rising charge
    crosses them at much the same place in every run. The cheapest prefix is averaged over resamples
    of the rows, drawn from the normal approximation, so that a near tie cannot move it far.
    """
    depths, rows = shallowest + torch.arange(len(losses), device="cpu"), losses.shape[1]
    first, best = losses[0].std(), losses[losses.mean(1).argmin()].std()
    spread = best.clamp(_LEAST_SPREAD * first, first)
    unit = strictness * _LEAST_GAIN * spread / math.sqrt(min(rows, _MANY_ROWS))
    charges = unit * depths.clamp(max=_MAX_LAYER_COST).square().cumsum(0)
    charges[1:] += standard_error(losses.diff(dim=0)).cumsum(0)
    variances, axes = torch.linalg.eigh(losses.cov() / rows)
    noise = _resampling_noise(len(losses))
    root = (axes * variances.clamp(min=0).sqrt()) @ axes.T
    cheapest = (losses.mean(1) + charges + noise @ root).argmin(1)
    return shallowest + round(float(cheapest.double().mean()))
