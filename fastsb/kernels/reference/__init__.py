"""The definition of every operation, in plain PyTorch: the test oracle and the fallback."""

from fastsb.kernels.reference._chain import chain_loss
from fastsb.kernels.reference._competition import compete, winners
from fastsb.kernels.reference._convolution import convolution
from fastsb.kernels.reference._dropout import dropout_factors
from fastsb.kernels.reference._embedding import embed
from fastsb.kernels.reference._gated import gated_kl, gated_weights, layer_kl
from fastsb.kernels.reference._gaussian import gaussian_nll
from fastsb.kernels.reference._kumaraswamy import kumaraswamy
from fastsb.kernels.reference._mask_residual import mask_residual
from fastsb.kernels.reference._masks import (
    Operations,
    capped_sticks,
    concrete_dropout_kl,
    kumaraswamy_logits,
)
from fastsb.kernels.reference._members import can_run_as_one, member_losses
from fastsb.kernels.reference._mixture import mixture_interval
from fastsb.kernels.reference._network import network, network_loss, residual_scale_nll
from fastsb.kernels.reference._relaxed import concrete, gumbel
from fastsb.kernels.reference._stack import activate, member_stacks, stack, track
from fastsb.kernels.reference._sticks import beta_kl, kl_by_stick, size_cost, structure
from fastsb.kernels.reference._unit_gates import unit_gates_kl, unit_sides
from fastsb.kernels.reference._update import Update
