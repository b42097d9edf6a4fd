"""The C++ kernels, for float32 CPU tensors. This package allocates, and checks every address."""

from fastsb.kernels.cpu._chain import ChainLoss
from fastsb.kernels.cpu._convolution import convolution, convolution_backward
from fastsb.kernels.cpu._dropout import dropout_factors
from fastsb.kernels.cpu._extension import native, unavailable
from fastsb.kernels.cpu._lwta import (
    compete,
    compete_backward,
    gated_kl,
    gated_weights,
    gated_weights_backward,
    kumaraswamy,
    kumaraswamy_backward,
    layer_kl,
    linear,
    pooled_conv,
    sparse_linear,
    winners,
    winners_backward,
)
from fastsb.kernels.cpu._mask_residual import mask_residual, mask_residual_backward
from fastsb.kernels.cpu._memory import Workspace
from fastsb.kernels.cpu._mixture import mixture_interval
from fastsb.kernels.cpu._network import NetworkLoss, NetworkPredictor, PlainPredictor
from fastsb.kernels.cpu._sampling import (
    beta_kl,
    concrete,
    concrete_backward,
    gaussian_nll,
    gumbel,
    gumbel_backward,
    structure,
    structure_backward,
)
from fastsb.kernels.cpu._stack import StackPlan, stack, stack_backward
from fastsb.kernels.cpu._threads import get_num_threads, openmp_address, using_threads
from fastsb.kernels.cpu._update import Update
