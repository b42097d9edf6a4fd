"""The Gaussian likelihood."""

import math

from torch import Tensor

from fastsb.kernels import arguments


def gaussian_nll(args: arguments.GaussianNLL) -> tuple[Tensor]:
    """Return the negative log-likelihood of y (B, T) under draws (S, B, T), summed over T and
    averaged over S and B.
    """
    standardised = (args.draws - args.y) * (-args.log_scale).exp()
    return ((0.5 * standardised**2 + args.log_scale + 0.5 * math.log(2 * math.pi)).sum(2).mean(),)
