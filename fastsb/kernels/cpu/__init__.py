"""The C++ kernels, for float32 CPU tensors. This package allocates, and checks every address."""

from fastsb.kernels.cpu._gaussian import gaussian_nll, gaussian_nll_backward
from fastsb.kernels.cpu._linear import linear
from fastsb.kernels.cpu._lwta import (
    add_gated_kl,
    compete,
    compete_backward,
    gated_kl,
    gated_kl_backward,
    gated_weights,
    gated_weights_backward,
    kumaraswamy,
    kumaraswamy_backward,
    pooled_conv,
    sparse_linear,
    winners,
    winners_backward,
)
from fastsb.kernels.cpu._mask_residual import mask_residual, mask_residual_backward
from fastsb.kernels.cpu._memory import recycle
from fastsb.kernels.cpu._sampling import (
    beta_kl,
    beta_kl_backward,
    concrete,
    concrete_backward,
    gumbel,
    gumbel_backward,
    structure,
    structure_backward,
)
from fastsb.kernels.cpu._stack import stack, stack_backward, stack_with_tape
from fastsb.kernels.cpu._update import adamw, reached, sgd

__all__ = [
    "adamw",
    "add_gated_kl",
    "beta_kl",
    "beta_kl_backward",
    "compete",
    "compete_backward",
    "concrete",
    "concrete_backward",
    "gated_kl",
    "gated_kl_backward",
    "gated_weights",
    "gated_weights_backward",
    "gaussian_nll",
    "gaussian_nll_backward",
    "gumbel",
    "gumbel_backward",
    "kumaraswamy",
    "kumaraswamy_backward",
    "linear",
    "mask_residual",
    "mask_residual_backward",
    "pooled_conv",
    "reached",
    "recycle",
    "sgd",
    "sparse_linear",
    "stack",
    "stack_backward",
    "stack_with_tape",
    "structure",
    "structure_backward",
    "winners",
    "winners_backward",
]
