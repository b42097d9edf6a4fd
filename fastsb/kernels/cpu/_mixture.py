"""The launcher of the central intervals of mixtures of Gaussians."""

from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty
from fastsb.kernels.cpu._threads import get_num_threads


def mixture_interval(args: arguments.MixtureInterval) -> Tensor:
    means, scales, weights = dense(args.means), dense(args.scales), dense(args.weights)
    (components, columns), (strides, scale_count) = means.shape, args.scale_layout()
    inputs = (
        address(means, components * columns),
        address(scales, scale_count),
        address(weights, components),
    )
    ends, sizes = empty(2, columns), (components, columns, *strides)
    native.mixture_interval(inputs, sizes, args.tail, args.z, ends.data_ptr(), get_num_threads())
    return ends
