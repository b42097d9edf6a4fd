"""The Gaussian likelihood."""

import math

from torch import Tensor

from fastsb.kernels._types import NoOptions


def gaussian_nll(draws: Tensor, log_scale: Tensor, y: Tensor, options: NoOptions) -> Tensor:
    """Of draws (S, B, T) against y (B, T): summed over T and averaged over S and B."""
    standardised = (draws - y) * (-log_scale).exp()
    return (0.5 * standardised**2 + log_scale + 0.5 * math.log(2 * math.pi)).sum(2).mean()
