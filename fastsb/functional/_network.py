"""A whole dense network or ensemble as one operation.

On a CPU it is one kernel. On any other backend it is the reference's composition, made of that
backend's kernels for the sticks, the stack and the KL.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsb import _checks
from fastsb.functional._common import on_cpu_kernels
from fastsb.functional._stack_op import run_stack
from fastsb.functional._sticks import fused_beta_kl, fused_structure
from fastsb.kernels import cpu, reference
from fastsb.kernels.arguments import Batch, Network, Objective

_PARTS = reference.Operations(structure=fused_structure, stack=run_stack, beta_kl=fused_beta_kl)


def has_network_kernel(net: Network) -> bool:
    """Whether a call made now would reach the CPU's kernel."""
    tensors = net.parameters.tensors()
    distinct = len({*tensors}) == len(tensors)
    tensors += [t for stats in (*net.stats, net.input_stats) if stats for t in stats[:2]]
    return distinct and on_cpu_kernels(*tensors) and all(t.is_contiguous() for t in tensors)


def network_outputs(net: Network, x: Tensor, masks: Tensor) -> Tensor:
    """Each member's outputs (G, S, B, outputs) for x (B, inputs) under masks (G, S, K, M), with the
    running statistics. A unit that those never observed adds nothing."""
    _checks.shape("x", x, "(rows, inputs)", (x.shape[0], net.inputs))
    if net.stats[0] is not None:
        seen = torch.stack([stats[2] for stats in net.stats if stats]) > 0
        if net.mask_input:
            seen = torch.cat([torch.ones_like(seen[:, :1]), seen], 1)
        masks = masks * seen[:, None]
    if not torch.is_grad_enabled() and has_network_kernel(net) and on_cpu_kernels(x, masks):
        return cpu.network(net, x, masks)
    return reference.network(net, x, masks, _PARTS)


class _KernelLoss(torch.autograd.Function):
    """The kernel finds the gradients with the value."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, batch: Any, *parameters: Tensor) -> Any:
        nll, kl = kernel(batch)
        ctx.save_for_backward(*(grad.clone() for grad in kernel.gradients))
        loss, kl_alone = (parameters[0].new_tensor(value) for value in (nll + kl, kl))
        ctx.mark_non_differentiable(kl_alone)
        return loss, kl_alone

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(each * grad for each in ctx.saved_tensors)


loss_of_kernel = _KernelLoss.apply


class NetworkLoss:
    """The negative ELBO of a network on one batch after another, with its KL term.

    `kernel` is there if the CPU's serves. A loop that owns the parameters can call it and read its
    `gradients`, which spares a small network the larger part of its step: autograd's.
    """

    def __init__(self, net: Network, objective: Objective) -> None:
        self.net, self._objective, self.parameters = net, objective, net.parameters.tensors()
        self.kernel = cpu.NetworkLoss(net, objective) if has_network_kernel(net) else None

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.kernel is not None:
            return loss_of_kernel(self.kernel, batch, *self.parameters)
        nll, kl = reference.network_loss(self.net, self._objective, batch, _PARTS)
        return nll + kl, kl.detach()
