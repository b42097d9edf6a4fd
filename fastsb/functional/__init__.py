"""The operations behind the layers: each checks its arguments and picks a backend."""

from fastsb.functional._competition import compete, winners
from fastsb.functional._gated import gated_weights, gated_weights_kl, kumaraswamy_sticks
from fastsb.functional._relaxed import concrete_bernoulli, gumbel_softmax
from fastsb.functional._stack import (
    masked_residual_conv2d,
    masked_residual_conv_stack,
    masked_residual_linear,
    masked_residual_stack,
)
from fastsb.functional._sticks import Structure, beta_kl, sample_structure

__all__ = [
    "Structure",
    "beta_kl",
    "compete",
    "concrete_bernoulli",
    "gated_weights",
    "gated_weights_kl",
    "gumbel_softmax",
    "kumaraswamy_sticks",
    "masked_residual_conv2d",
    "masked_residual_conv_stack",
    "masked_residual_linear",
    "masked_residual_stack",
    "sample_structure",
    "winners",
]
