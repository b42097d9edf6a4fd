"""Launchers of the samplers and the Beta KL."""

from typing import Any

import torch
from torch import Tensor

from fastsb._checks import InvalidSticksError
from fastsb.kernels._types import KLOptions, RelaxedOptions, StructureOptions
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty


def _relaxed(
    kernel: Any, logits: Tensor, classes: int, seed: Tensor, samples: int, *settings: Any
) -> None:
    logits, size = logits.contiguous(), logits.numel()
    sizes = samples, size // classes, classes
    kernel(address(logits, size), *sizes, int(seed), *settings, torch.get_num_threads())


def _draw(
    kernel: Any, logits: Tensor, classes: int, seed: Tensor, samples: int, *settings: Any
) -> Tensor:
    out = empty(samples, *logits.shape)
    _relaxed(kernel, logits, classes, seed, samples, *settings, out.data_ptr())
    return out


def _differentiate(
    kernel: Any, grad: Tensor, logits: Tensor, classes: int, seed: Tensor, options: RelaxedOptions
) -> tuple[Tensor]:
    grad, out, (samples, temperature, _) = grad.contiguous(), empty(*logits.shape), options
    upstream = address(grad, samples * logits.numel())
    _relaxed(kernel, logits, classes, seed, samples, temperature, upstream, out.data_ptr())
    return (out,)


def concrete(logits: Tensor, seed: Tensor, options: RelaxedOptions) -> Tensor:
    return _draw(native.concrete_forward, logits, 1, seed, *options)


def concrete_backward(
    grad: Tensor, logits: Tensor, seed: Tensor, options: RelaxedOptions
) -> tuple[Tensor]:
    return _differentiate(native.concrete_backward, grad, logits, 1, seed, options)


def gumbel(logits: Tensor, seed: Tensor, options: RelaxedOptions) -> Tensor:
    return _draw(native.gumbel_forward, logits, logits.shape[-1], seed, *options)


def gumbel_backward(
    grad: Tensor, logits: Tensor, seed: Tensor, options: RelaxedOptions
) -> tuple[Tensor]:
    return _differentiate(native.gumbel_backward, grad, logits, logits.shape[-1], seed, options)


def _on_sticks(kernel: Any, a: Tensor, b: Tensor, logs: bool, *arguments: Any) -> None:
    a, b, size = a.contiguous(), b.contiguous(), a.numel()
    if not kernel(address(a, size), address(b, size), size, logs, *arguments):
        raise InvalidSticksError(a.exp(), b.exp()) if logs else InvalidSticksError(a, b)


def structure(
    a: Tensor, b: Tensor, seed: Tensor, options: StructureOptions
) -> tuple[Tensor, Tensor]:
    logs, width, samples, temperature, hard = options
    masks, depths = empty(samples, a.numel(), width), a.new_empty(samples, dtype=torch.int64)
    settings = samples, width, int(seed), temperature, hard
    outputs = masks.data_ptr(), depths.data_ptr()
    _on_sticks(native.structure_forward, a, b, logs, *settings, *outputs, torch.get_num_threads())
    return masks, depths


def structure_backward(
    grad: Tensor, a: Tensor, b: Tensor, seed: Tensor, depths: Tensor, options: StructureOptions
) -> tuple[Tensor, Tensor]:
    logs, width, samples, temperature, _ = options
    grad, layers = grad.contiguous(), a.numel()
    da, db = empty(layers), empty(layers)
    settings = samples, width, int(seed), temperature
    inputs = address(depths, samples, torch.int64), address(grad, samples * layers * width)
    outputs = da.data_ptr(), db.data_ptr()
    threads = torch.get_num_threads()
    _on_sticks(native.structure_backward, a, b, logs, *settings, *inputs, *outputs, threads)
    return da, db


def beta_kl(a: Tensor, b: Tensor, options: KLOptions) -> Tensor:
    out = empty(*a.shape) if options.weight is None else empty()
    _on_sticks(native.beta_kl_forward, a, b, *options, out.data_ptr())
    return out


def beta_kl_backward(
    grad: Tensor, a: Tensor, b: Tensor, options: KLOptions
) -> tuple[Tensor, Tensor]:
    grad, da, db = grad.contiguous(), empty(*a.shape), empty(*a.shape)
    upstream = address(grad, a.numel() if options.weight is None else 1)
    _on_sticks(native.beta_kl_backward, a, b, *options, upstream, da.data_ptr(), db.data_ptr())
    return da, db
