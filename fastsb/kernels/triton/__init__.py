"""The Triton kernels, for float32 tensors on an NVIDIA GPU, or on the CPU in Triton's interpreter.

Importing this package imports Triton; `fastsb.kernels._gpu` does so at first use.
"""

from fastsb.kernels.triton._beta_kl import beta_kl
from fastsb.kernels.triton._competition import compete, compete_backward, winners, winners_backward
from fastsb.kernels.triton._gated import gated_kl, gated_weights, gated_weights_backward, layer_kl
from fastsb.kernels.triton._gaussian import gaussian_nll
from fastsb.kernels.triton._kumaraswamy import kumaraswamy, kumaraswamy_backward
from fastsb.kernels.triton._launch import INTERPRETED
from fastsb.kernels.triton._mask_residual import mask_residual, mask_residual_backward
from fastsb.kernels.triton._mixture import mixture_interval
from fastsb.kernels.triton._relaxed import concrete, concrete_backward, gumbel, gumbel_backward
from fastsb.kernels.triton._stack import stack, stack_backward
from fastsb.kernels.triton._structure import structure, structure_backward
from fastsb.kernels.triton._update import Update
