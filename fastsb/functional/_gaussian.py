"""The Gaussian likelihood of the training loop."""

from torch import Tensor

from fastsb.functional._common import at_least_float32
from fastsb.functional._fused import Fused
from fastsb.kernels import arguments, reference

_nll = Fused("gaussian_nll", arguments.GaussianNLL, gradients=2)


def gaussian_nll(draws: Tensor, y: Tensor, log_scale: Tensor) -> Tensor:
    """Return the negative log-likelihood of checked draws (S, B, T) and y (B, T), under a scalar
    log_scale.
    """
    draws = at_least_float32(draws)
    if not (y.dtype is log_scale.dtype is draws.dtype):
        y, log_scale = y.to(draws.dtype), log_scale.to(draws.dtype)
    function = reference.gaussian_nll if y.requires_grad else _nll
    return function(arguments.GaussianNLL(draws, log_scale, y))[0]
