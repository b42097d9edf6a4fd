"""The Gaussian likelihood."""

import math

from torch import Tensor

from fastsb.kernels import arguments


def gaussian_nll(args: arguments.GaussianNLL) -> tuple[Tensor]:
    """Of draws (S, B, T) against y (B, T): summed over T and averaged over S and B."""
    standardised = (args.draws - args.y) * (-args.log_scale).exp()
    return ((0.5 * standardised**2 + args.log_scale + 0.5 * math.log(2 * math.pi)).sum(2).mean(),)
