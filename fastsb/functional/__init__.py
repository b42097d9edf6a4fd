"""The operations behind the layers: each checks its arguments and picks a backend."""

from fastsb import _pickles
from fastsb.functional._chain import ChainLoss, has_chain_kernel
from fastsb.functional._common import at_least_float32, draw_seed, on_cpu_kernels, without_autocast
from fastsb.functional._competition import (
    Competition,
    compete,
    compete_and_penalise,
    drawn_winners,
    winners,
)
from fastsb.functional._convolution import (
    convolution,
    has_convolution_kernel,
    suits_convolution_kernel,
)
from fastsb.functional._gated import (
    StickDraw,
    draw_gated,
    gated_weights,
    gated_weights_kl,
    kumaraswamy_sticks,
    layer_kl,
)
from fastsb.functional._gaussian import gaussian_nll
from fastsb.functional._mask_residual import mask_residual
from fastsb.functional._mixture import mixture_interval
from fastsb.functional._network import (
    NetworkLoss,
    has_network_kernel,
    member_losses,
    network_outputs,
    prepare_network,
)
from fastsb.functional._pruned import may_repay_a_kernel, pooled_conv, sparse_linear
from fastsb.functional._relaxed import concrete_bernoulli, gumbel_softmax
from fastsb.functional._stack import (
    masked_residual_conv1d,
    masked_residual_conv1d_stack,
    masked_residual_conv2d,
    masked_residual_conv_stack,
    masked_residual_linear,
    masked_residual_stack,
    sampled_stack,
)
from fastsb.functional._stack_checks import check_activation, check_options
from fastsb.functional._sticks import Structure, beta_kl, draw_structure, sample_structure, stick_kl
from fastsb.functional._torch_layers import linear, response_norm

__all__ = [
    "Competition",
    "StickDraw",
    "Structure",
    "beta_kl",
    "compete",
    "concrete_bernoulli",
    "gated_weights",
    "gated_weights_kl",
    "gumbel_softmax",
    "kumaraswamy_sticks",
    "masked_residual_conv1d",
    "masked_residual_conv1d_stack",
    "masked_residual_conv2d",
    "masked_residual_conv_stack",
    "masked_residual_linear",
    "masked_residual_stack",
    "sample_structure",
    "winners",
]

_pickles.use_public_paths(__name__)
