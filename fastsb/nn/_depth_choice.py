"""The depth that held-out rows support, given their losses under each prefix of a stack."""

import functools
import math

import torch
from torch import Tensor

_LEAST_GAIN, _MANY_ROWS, _DEAREST_LAYER, _RESAMPLES = 0.032, 2500, 4, 1000


def standard_error(losses: Tensor) -> Tensor:
    """Of the mean over the last axis."""
    return losses.std(-1) / math.sqrt(losses.shape[-1])


@functools.lru_cache(maxsize=8)
def _resampling_noise(prefixes: int) -> Tensor:
    noise = torch.empty(_RESAMPLES, prefixes, dtype=torch.float64, device="cpu")
    return noise.normal_(generator=torch.Generator().manual_seed(0))


def choose_depth(losses: Tensor, strictness: float) -> int:
    """From float64 losses (1 + deepest, rows), whose scale and offset do not matter.

    Layer k is charged one standard error of its gain, and a share of the standard error of the loss
    without any layer that grows as k² up to k = 4. Gains fall off slowly, and a rising charge
    crosses them at much the same place in every run. The cheapest prefix is averaged over resamples
    of the rows, drawn from the normal approximation, so that a near tie cannot move it far.
    """
    depths, rows = torch.arange(len(losses), device="cpu"), losses.shape[1]
    unit = strictness * _LEAST_GAIN * losses[0].std() / math.sqrt(min(rows, _MANY_ROWS))
    charges = unit * depths.clamp(max=_DEAREST_LAYER).square().cumsum(0)
    charges[1:] += standard_error(losses.diff(dim=0)).cumsum(0)
    variances, axes = torch.linalg.eigh(losses.cov() / rows)
    noise = _resampling_noise(len(losses))
    root = (axes * variances.clamp(min=0).sqrt()) @ axes.T
    return round(float((losses.mean(1) + charges + noise @ root).argmin(1).double().mean()))
