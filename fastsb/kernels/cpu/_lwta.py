"""Launchers of the SB-LWTA kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from fastsb.kernels._types import (
    CompeteOptions,
    GatedKLOptions,
    GateOptions,
    KumaraswamyOptions,
    LayerKLOptions,
    NoOptions,
)
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty


def _temperature(value: Tensor) -> float:
    if not 1e-30 <= (number := value.item()) <= 1e30:
        raise ValueError(f"temperature must be positive (1e-30 to 1e30), got {number}")
    return number


def _addresses(*fresh: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in fresh]


def _on_weights(kernel: Any, mean: Tensor, log_std: Tensor, logits: Tensor, *rest: Any) -> None:
    mean, log_std, logits = mean.contiguous(), log_std.contiguous(), logits.contiguous()
    (blocks, gates), inputs = logits.shape, math.prod(mean.shape[1:])
    rows = mean.shape[0] // blocks
    size, gates = blocks * rows * inputs, inputs if gates > 1 else gates
    arrays = address(mean, size), address(log_std, size), address(logits, blocks * gates)
    kernel(*arrays, blocks, rows, inputs, gates, *rest, torch.get_num_threads())


def gated_weights(
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    temperature: Tensor,
    seed: Tensor,
    options: GateOptions,
) -> tuple[Tensor, Tensor]:
    """The weights, and σ ε for the backward pass: drawing it again would take as long as this."""
    results = empty(*mean.shape), empty(*mean.shape)
    noise = int(seed), _temperature(temperature), options.hard
    _on_weights(native.gated_weights_forward, mean, log_std, logits, *noise, *_addresses(*results))
    return results


def gated_weights_backward(
    grad: Tensor,
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    temperature: Tensor,
    seed: Tensor,
    spreads: Tensor,
    options: GateOptions,
) -> tuple[Tensor, ...]:
    grad, noise = grad.contiguous(), (int(seed), _temperature(temperature), options.hard)
    grads = empty(*mean.shape), empty(*mean.shape), empty(*logits.shape)
    arrays = address(grad, mean.numel()), address(spreads, mean.numel()), *_addresses(*grads)
    _on_weights(native.gated_weights_backward, mean, log_std, logits, *noise, *arrays)
    return grads


def gated_kl(
    mean: Tensor, log_std: Tensor, logits: Tensor, prior: Tensor, options: GatedKLOptions
) -> Tensor:
    out, prior = empty(), prior.contiguous()
    arguments = address(prior, 2 * logits.shape[0]), options.weighted, out.data_ptr()
    _on_weights(native.gated_kl_forward, mean, log_std, logits, *arguments)
    return out


def gated_kl_backward(
    grad: Tensor,
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    prior: Tensor,
    options: GatedKLOptions,
) -> tuple[Tensor, ...]:
    prior, blocks = prior.contiguous(), logits.shape[0]
    grads = empty(*mean.shape), empty(*mean.shape), empty(*logits.shape), empty(2, blocks)
    arguments = address(prior, 2 * blocks), options.weighted, grad.item(), *_addresses(*grads), 0
    _on_weights(native.gated_kl_backward, mean, log_std, logits, *arguments)
    return grads


def layer_kl(
    mean: Tensor,
    log_std: Tensor,
    logits: Tensor,
    log_a: Tensor,
    log_b: Tensor,
    seed: Tensor,
    options: LayerKLOptions,
) -> tuple[Tensor, ...]:
    (weighted, alpha, weight), blocks = options, logits.shape[0]
    prior, sticks = kumaraswamy(log_a, log_b, seed, KumaraswamyOptions(alpha))
    grads = empty(*mean.shape), empty(*mean.shape), empty(*logits.shape)
    grad_prior, kl, stick_grads = empty(2, blocks), empty(), (empty(blocks), empty(blocks))
    arguments = address(prior, 2 * blocks), weighted, weight, *_addresses(*grads, grad_prior, kl)
    _on_weights(native.gated_kl_backward, mean, log_std, logits, *arguments)
    arguments = alpha, grad_prior.data_ptr(), weight, *_addresses(*stick_grads)
    _on_sticks(native.kumaraswamy_backward, log_a, log_b, seed, *arguments)
    return kl.fill_(weight * (kl.item() + sticks.item())), *grads, *stick_grads


def layer_kl_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    """`saved` is the inputs, the five gradients and the options."""
    scale, grads = grad.item(), saved[-6:-1]
    return grads if scale == 1 else tuple(each * scale for each in grads)


def _on_blocks(kernel: Any, h: Tensor, *rest: Any) -> None:
    h, (outer, competitors, inner) = h.contiguous(), h.shape
    kernel(address(h, h.numel()), outer, competitors, inner, *rest, torch.get_num_threads())


def compete(
    h: Tensor, temperature: Tensor, kl_weight: Tensor, seed: Tensor, options: CompeteOptions
) -> tuple[Tensor, Tensor]:
    results, noise = (empty(*h.shape), empty()), (int(seed), _temperature(temperature))
    _on_blocks(native.compete_forward, h, *noise, options.scaled, *_addresses(*results))
    return results[0], results[1].fill_(results[1].item() / options.rows)


def compete_backward(
    grad: Tensor,
    grad_kl: Tensor,
    h: Tensor,
    temperature: Tensor,
    kl_weight: Tensor,
    seed: Tensor,
    options: CompeteOptions,
) -> tuple[Tensor]:
    grad, out, noise = grad.contiguous(), empty(*h.shape), (int(seed), _temperature(temperature))
    upstream = address(grad, h.numel()), (grad_kl.item() + kl_weight.item()) / options.rows
    _on_blocks(native.compete_backward, h, *noise, options.scaled, *upstream, out.data_ptr())
    return (out,)


def winners(h: Tensor, options: NoOptions) -> Tensor:
    h = h.contiguous()
    return winners_backward(h, h, options)[0]


def winners_backward(grad: Tensor, h: Tensor, options: NoOptions) -> tuple[Tensor]:
    grad, out = grad.contiguous(), empty(*h.shape)
    _on_blocks(native.keep_winners, h, address(grad, h.numel()), out.data_ptr())
    return (out,)


def _on_sticks(kernel: Any, log_a: Tensor, log_b: Tensor, seed: Tensor, *rest: Any) -> None:
    log_a, log_b, size = log_a.contiguous(), log_b.contiguous(), log_a.numel()
    arrays = address(log_a, size), address(log_b, size)
    kernel(*arrays, size, int(seed), *rest, torch.get_num_threads())


def kumaraswamy(
    log_a: Tensor, log_b: Tensor, seed: Tensor, options: KumaraswamyOptions
) -> tuple[Tensor, Tensor]:
    results = empty(2, log_a.numel()), empty()
    _on_sticks(native.kumaraswamy_forward, log_a, log_b, seed, *options, *_addresses(*results))
    return results


def kumaraswamy_backward(
    grad: Tensor,
    grad_kl: Tensor,
    log_a: Tensor,
    log_b: Tensor,
    seed: Tensor,
    options: KumaraswamyOptions,
) -> tuple[Tensor, Tensor]:
    grad, size = grad.contiguous(), log_a.numel()
    grads = empty(size), empty(size)
    arguments = *options, address(grad, 2 * size), grad_kl.item(), *_addresses(*grads)
    _on_sticks(native.kumaraswamy_backward, log_a, log_b, seed, *arguments)
    return grads


def pooled_conv(x: Tensor, weight: Tensor, bias: Tensor | None, pairs: bool) -> Tensor:
    x, weight, bias = x.movedim(1, -1).contiguous(), weight.contiguous(), dense(bias)
    (images, height, width, channels), (filters, _, *kernel) = x.shape, weight.shape
    out = empty(images, (height - kernel[0] + 1) // 2, (width - kernel[1] + 1) // 2, filters)
    size = filters * channels * kernel[0] * kernel[1]
    arrays = address(x, x.numel()), address(weight, size), address(bias, filters)
    sizes = *x.shape, filters, *kernel
    native.pooled_conv(*arrays, *sizes, pairs, out.data_ptr(), torch.get_num_threads())
    return out.movedim(-1, 1)


def sparse_linear(
    x: Tensor, index: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """None if the weights are too dense, or an index is out of range."""
    x, index, weight, bias = x.contiguous(), dense(index), weight.contiguous(), dense(bias)
    (rows, features), (outputs, inputs) = x.shape, weight.shape
    arrays = address(x, x.numel()), address(weight, outputs * inputs), address(bias, outputs)
    sizes, out = (rows, features, inputs, outputs), empty(rows, outputs)
    arguments = *arrays, address(index, inputs, torch.int64), *sizes, out.data_ptr()
    return out if native.sparse_linear(*arguments, torch.get_num_threads()) else None
