"""The backends. Private: call them through `fastsb.functional`, which checks the arguments.

`reference` defines each operation in differentiable PyTorch. A fused backend has a function of the
same name and signature, and a `*_backward` beside it for the autograd Functions.
"""

from fastsb.kernels._layout import convolves_channels_last, is_channels_last, new_states
from fastsb.kernels._selection import backend, backend_info, fused_kernels, kernels_for
from fastsb.kernels._stack_variants import is_small
from fastsb.kernels._torch_threads import (
    limit_torch_threads,
    rationed_torch_threads,
    rationing_torch_threads,
    threads_for_kernels,
)
