"""Launchers of the samplers, the Beta KL and the Gaussian likelihood."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastsb._checks import InvalidSticksError
from fastsb.kernels import arguments
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty, pointers
from fastsb.kernels.cpu._threads import get_num_threads


def _relaxed(
    kernel: Callable[..., object], args: arguments.Relaxed, classes: int, grad: Tensor | None = None
) -> Tensor:
    """Return the draws or, given their gradient, the gradient of the logits."""
    logits, size, grad = args.logits.contiguous(), args.logits.numel(), dense(grad)
    out = empty(args.samples, *logits.shape) if grad is None else empty(*logits.shape)
    hard_or_grad = args.hard if grad is None else address(grad, args.samples * size)
    settings = args.samples, size // classes, classes, int(args.seed), args.temperature
    kernel(address(logits, size), *settings, hard_or_grad, out.data_ptr(), get_num_threads())
    return out


def concrete(args: arguments.Relaxed) -> Tensor:
    return _relaxed(native.concrete_forward, args, 1)


def concrete_backward(args: arguments.Relaxed, grad: Tensor) -> tuple[Tensor]:
    return (_relaxed(native.concrete_backward, args, 1, grad),)


def gumbel(args: arguments.Relaxed) -> Tensor:
    return _relaxed(native.gumbel_forward, args, args.logits.shape[-1])


def gumbel_backward(args: arguments.Relaxed, grad: Tensor) -> tuple[Tensor]:
    return (_relaxed(native.gumbel_backward, args, args.logits.shape[-1], grad),)


def _on_sticks(
    kernel: Callable[..., object], args: arguments.Structure | arguments.BetaKL, *rest: object
) -> None:
    a, b, size = args.a.contiguous(), args.b.contiguous(), args.a.numel()
    if not kernel(address(a, size), address(b, size), size, args.logs, *rest):
        raise InvalidSticksError(a.exp(), b.exp()) if args.logs else InvalidSticksError(a, b)


def _on_structures(kernel: Callable[..., object], args: arguments.Structure, *rest: object) -> None:
    settings = args.samples, args.width, int(args.seed), args.temperature
    _on_sticks(kernel, args, *settings, *rest, get_num_threads())


def structure(args: arguments.Structure) -> tuple[Tensor, Tensor]:
    masks = empty(args.samples, args.a.numel(), args.width)
    results = masks, masks.new_empty(args.samples, dtype=torch.int64)
    _on_structures(native.structure_forward, args, args.hard, *pointers(results))
    return results


def structure_backward(
    args: arguments.Structure, grad: Tensor, depths: Tensor
) -> tuple[Tensor, ...]:
    grad, layers, samples = grad.contiguous(), args.a.numel(), args.samples
    inputs = address(depths, samples, torch.int64), address(grad, samples * layers * args.width)
    grads = empty(layers), empty(layers)
    _on_structures(native.structure_backward, args, *inputs, *pointers(grads))
    return grads


def beta_kl(args: arguments.BetaKL) -> tuple[Tensor, ...]:
    shape = args.a.shape
    results = empty(*shape) if args.weight is None else empty(), empty(*shape), empty(*shape)
    _on_sticks(native.beta_kl, args, args.alpha, args.beta, args.weight, *pointers(results))
    return results


def gaussian_nll(args: arguments.GaussianNLL) -> tuple[Tensor, ...]:
    draws, y = args.draws.contiguous(), args.y.contiguous()
    samples, rows, outputs = draws.shape
    inputs = address(draws, draws.numel()), address(y, rows * outputs), address(args.log_scale, 1)
    results = empty(), empty(*draws.shape), empty()
    native.gaussian_nll(*inputs, samples, rows, outputs, *pointers(results))
    return results
