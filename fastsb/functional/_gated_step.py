"""Short cuts through a training step of SB-LWTA layers on the C++ kernels.

Around kernels of under a millisecond, a dozen autograd nodes for each layer take a third of the
step. These run the same kernels on the same draws as the separate operations, with one node
or none.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb import _checks
from fastsb.functional._common import draw_seed, reference_gradients
from fastsb.functional._competition import penalised
from fastsb.kernels import cpu, reference
from fastsb.kernels._selection import kernels_for
from fastsb.kernels._types import CompeteOptions, GateOptions, KumaraswamyOptions

_RELAXED, _SCALED = GateOptions(False), CompeteOptions(True)


def on_cpu_kernels(*tensors: Tensor) -> bool:
    """Whether an eager call on these tensors would reach the C++ kernels as they are."""
    return (
        not torch.compiler.is_compiling()
        and all(t.is_cpu and t.dtype is torch.float32 for t in tensors)
        and not _checks.autocasting(tensors[0])
        and kernels_for(*tensors) is cpu
    )


def _definition(call: Any, x: Tensor, bias: Tensor | None, *posterior: Tensor) -> Tensor:
    (size, temperature, weight, seeds), (mean, log_std, logits) = call, posterior
    h = F.linear(
        x, reference.gated_weights(mean, log_std, logits, temperature, seeds[0], _RELAXED), bias
    )
    if size == 1:
        return h
    y, kl = reference.compete(h.view(-1, size, 1), temperature, seeds[1], _SCALED)
    return (penalised(y, kl, weight) if weight else y).view(h.shape)


class _DenseLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, x: Tensor, bias: Any, *posterior: Tensor) -> Tensor:
        size, temperature, winner_weight, report = settings
        rows, seeds = x.shape[0], [draw_seed(x, None) for _ in range(min(size, 2))]
        ctx.call = size, temperature.clone(), x.new_full((), winner_weight / rows), seeds
        mean, log_std, logits = posterior
        weight = cpu.gated_weights(mean, log_std, logits, temperature, seeds[0], _RELAXED)
        y = cpu.linear(x, weight, bias)
        h = y.view(-1, size, 1) if size > 1 else None
        ctx.save_for_backward(x, bias, *posterior, weight if ctx.needs_input_grad[1] else None, h)
        if h is None:
            return y
        won, kl = cpu.compete(h, temperature, seeds[1], _SCALED)
        report.fill_(kl.item() / rows)
        return won.resize_(y.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, temperature, winner_weight, seeds = call = ctx.call
        (*inputs, weight, h), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *reference_gradients(
                lambda *t: _definition(call, *t), inputs, needs, [grad]
            )
        x, _, mean, log_std, logits = inputs
        if h is not None:
            (through,) = cpu.compete_backward(
                grad, winner_weight, h, temperature, seeds[1], _SCALED
            )
            grad = through.view(grad.shape)
        noise = temperature, seeds[0], _RELAXED
        grads = cpu.gated_weights_backward(cpu.linear(grad.T, x.T), mean, log_std, logits, *noise)
        return (
            None,
            cpu.linear(grad, weight.T) if needs[0] else None,
            grad.sum(0) if needs[1] else None,
            *grads,
        )


def dense_layer(
    x: Tensor, bias: Tensor | None, posterior: Sequence[Tensor], settings: tuple[Any, ...]
) -> Tensor:
    """`gated_weights`, the product, `compete` and `penalised`, for checked rows x (B, J), B > 0.

    `posterior` is (mean, log_std, logits), and `settings` the number of competitors, the
    temperature, the weight of the winners' KL, and the tensor that receives that KL.
    """
    return _DenseLayer.apply(settings, x, bias, *posterior)


@torch.no_grad()
def descend_kl(parameters: Sequence[Tensor], alpha: float, weighted: bool, weight: float) -> float:
    """Adds the gradient of `weight` times a layer's KL to the contiguous `.grad` of its mean,
    log_std, logits, log_a and log_b, and returns that KL. One pass over the weights does both."""
    mean, log_std, logits, log_a, log_b = parameters
    grads: list[Any] = [p.grad for p in parameters]
    sticks = log_a, log_b, draw_seed(log_a, None), KumaraswamyOptions(alpha)
    prior, stick_kl = cpu.kumaraswamy(*sticks)
    logits = logits if logits.dim() == 2 else logits[:, None]
    kl, grad_prior = cpu.add_gated_kl(mean, log_std, logits, prior, weighted, weight, grads[:3])
    found = cpu.kumaraswamy_backward(grad_prior, prior.new_full((), weight), *sticks)
    grads[3].add_(found[0])
    grads[4].add_(found[1])
    return kl.item() + stick_kl.item()
