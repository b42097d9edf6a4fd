"""Launchers of the Gaussian likelihood."""

from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty, pointers


def gaussian_nll(args: arguments.GaussianNLL) -> tuple[Tensor, ...]:
    draws, y, (samples, rows, outputs) = (
        args.draws.contiguous(),
        args.y.contiguous(),
        args.draws.shape,
    )
    inputs = address(draws, draws.numel()), address(y, rows * outputs), address(args.log_scale, 1)
    results = empty(), empty(*draws.shape), empty()
    native.gaussian_nll(*inputs, samples, rows, outputs, *pointers(results))
    return results
