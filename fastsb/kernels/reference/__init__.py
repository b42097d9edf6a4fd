"""The definition of every operation, in plain PyTorch: the test oracle and the fallback."""

from fastsb.kernels.reference._gaussian import gaussian_nll
from fastsb.kernels.reference._mask_residual import mask_residual
from fastsb.kernels.reference._relaxed import concrete, gumbel
from fastsb.kernels.reference._stack import stack
from fastsb.kernels.reference._sticks import beta_kl, log_keep_rates, structure
from fastsb.kernels.reference._update import adamw, reached, sgd

__all__ = [
    "adamw",
    "beta_kl",
    "concrete",
    "gaussian_nll",
    "gumbel",
    "log_keep_rates",
    "mask_residual",
    "reached",
    "sgd",
    "stack",
    "structure",
]
