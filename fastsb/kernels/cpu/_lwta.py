"""Launchers of the SB-LWTA kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty, pointers
from fastsb.kernels.cpu._threads import get_num_threads


def checked_temperature(temperature: float) -> float:
    if not 1e-30 <= temperature <= 1e30:
        raise ValueError(f"temperature must be positive (1e-30 to 1e30), got {temperature}")
    return temperature


def _noise(args: arguments.GatedWeights | arguments.Compete) -> tuple[int, float]:
    return int(args.seed), checked_temperature(args.temperature.item())


def _on_weights(
    kernel: Callable[..., object], args: arguments.GatedWeights | arguments.GatedKL, *rest: object
) -> None:
    mean, log_std, logits = dense(args.mean), dense(args.log_std), dense(args.logits)
    (blocks, gates), inputs = logits.shape, math.prod(mean.shape[1:])
    rows = mean.shape[0] // blocks
    size, gates = blocks * rows * inputs, inputs if gates > 1 else gates
    arrays = address(mean, size), address(log_std, size), address(logits, blocks * gates)
    kernel(*arrays, blocks, rows, inputs, gates, *rest, get_num_threads())


def gated_weights(args: arguments.GatedWeights) -> tuple[Tensor, Tensor]:
    """Return the weights, and also σ ε, which the backward pass would take as long to draw
    again.
    """
    results = empty(*args.mean.shape), empty(*args.mean.shape)
    _on_weights(native.gated_weights_forward, args, *_noise(args), args.hard, *pointers(results))
    return results


def gated_weights_backward(
    args: arguments.GatedWeights, grad: Tensor, spreads: Tensor
) -> tuple[Tensor, ...]:
    grad, shape = grad.contiguous(), args.mean.shape
    grads = empty(*shape), empty(*shape), empty(*args.logits.shape)
    arrays = address(grad, shape.numel()), address(spreads, shape.numel()), *pointers(grads)
    _on_weights(native.gated_weights_backward, args, *_noise(args), args.hard, *arrays)
    return grads


def gated_kl(args: arguments.GatedKL) -> tuple[Tensor, ...]:
    prior, shape, blocks = args.prior.contiguous(), args.mean.shape, args.logits.shape[0]
    results = empty(), empty(*shape), empty(*shape), empty(*args.logits.shape), empty(2, blocks)
    settings = address(prior, 2 * blocks), args.weighted, args.weight
    _on_weights(native.gated_kl, args, *settings, *pointers(results))
    return results


def layer_kl(args: arguments.LayerKL) -> tuple[Tensor, ...]:
    prior, stick_kl = kumaraswamy(sticks := args.sticks())
    kl, *grads, grad_prior = gated_kl(args.given(prior))
    kl.fill_(kl.item() + args.weight * stick_kl.item())
    return kl, *grads, *kumaraswamy_backward(sticks, grad_prior, args.weight)


def _on_blocks(kernel: Callable[..., object], h: Tensor, *rest: object) -> None:
    h, (outer, competitors, inner) = h.contiguous(), h.shape
    kernel(address(h, h.numel()), outer, competitors, inner, *rest, get_num_threads())


def compete(args: arguments.Compete) -> tuple[Tensor, Tensor]:
    out, kl = results = empty(*args.h.shape), empty()
    _on_blocks(native.compete_forward, args.h, *_noise(args), args.scaled, *pointers(results))
    return out, kl.fill_(kl.item() / args.rows)


def compete_backward(args: arguments.Compete, grad: Tensor, grad_kl: Tensor) -> tuple[Tensor]:
    grad, out, settings = grad.contiguous(), empty(*args.h.shape), (*_noise(args), args.scaled)
    upstream = address(grad, out.numel()), (grad_kl.item() + args.kl_weight.item()) / args.rows
    _on_blocks(native.compete_backward, args.h, *settings, *upstream, out.data_ptr())
    return (out,)


def winners(args: arguments.Winners) -> Tensor:
    return winners_backward(args, args.h)[0]


def winners_backward(args: arguments.Winners, grad: Tensor) -> tuple[Tensor]:
    grad, out = grad.contiguous(), empty(*args.h.shape)
    _on_blocks(native.keep_winners, args.h, address(grad, out.numel()), out.data_ptr())
    return (out,)


def _on_sticks(kernel: Callable[..., object], args: arguments.Kumaraswamy, *rest: object) -> None:
    log_a, log_b, size = args.log_a.contiguous(), args.log_b.contiguous(), args.log_a.numel()
    arrays = address(log_a, size), address(log_b, size)
    kernel(*arrays, size, int(args.seed), args.alpha, *rest, get_num_threads())


def kumaraswamy(args: arguments.Kumaraswamy) -> tuple[Tensor, Tensor]:
    results = empty(2, args.log_a.numel()), empty()
    _on_sticks(native.kumaraswamy_forward, args, *pointers(results))
    return results


def kumaraswamy_backward(
    args: arguments.Kumaraswamy, grad: Tensor, grad_kl: Tensor | float
) -> tuple[Tensor, ...]:
    grad, size = grad.contiguous(), args.log_a.numel()
    upstream, grads = (address(grad, 2 * size), float(grad_kl)), (empty(size), empty(size))
    _on_sticks(native.kumaraswamy_backward, args, *upstream, *pointers(grads))
    return grads


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of matrices that are not empty. A transposed one is read without a copy."""
    (rows, inputs), outputs, bias = x.shape, len(weight), dense(bias)
    transposed = [not t.is_contiguous() and t.T.is_contiguous() for t in (x, weight)]
    x, weight = (t.T if turn else dense(t) for t, turn in zip((x, weight), transposed, strict=True))
    out = empty(rows, outputs)
    native.linear(
        x=address(x, rows * inputs),
        weight=address(weight, outputs * inputs),
        bias=address(bias, outputs),
        sizes=(rows, inputs, outputs),
        transposed=transposed,
        out=out.data_ptr(),
        threads=get_num_threads(),
    )
    return out


def pooled_conv(x: Tensor, weight: Tensor, bias: Tensor | None, pairs: bool) -> Tensor:
    x, weight, bias = x.movedim(1, -1).contiguous(), weight.contiguous(), dense(bias)
    (images, height, width, channels), (filters, _, *kernel) = x.shape, weight.shape
    out = empty(images, (height - kernel[0] + 1) // 2, (width - kernel[1] + 1) // 2, filters)
    size = filters * channels * kernel[0] * kernel[1]
    arrays = address(x, x.numel()), address(weight, size), address(bias, filters)
    sizes = *x.shape, filters, *kernel
    native.pooled_conv(*arrays, *sizes, pairs, out.data_ptr(), get_num_threads())
    return out.movedim(-1, 1)


def sparse_linear(
    x: Tensor, index: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """Return the product, or None if the weights are too dense or an index is out of range."""
    x, index, weight, bias = x.contiguous(), dense(index), weight.contiguous(), dense(bias)
    (rows, features), (outputs, inputs) = x.shape, weight.shape
    arrays = address(x, x.numel()), address(weight, outputs * inputs), address(bias, outputs)
    sizes, out = (rows, features, inputs, outputs), empty(rows, outputs)
    given = *arrays, address(index, inputs, torch.int64), *sizes, out.data_ptr()
    return out if native.sparse_linear(*given, get_num_threads()) else None
