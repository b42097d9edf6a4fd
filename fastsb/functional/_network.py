"""A whole dense network or ensemble as one operation.

On a CPU it is one kernel. On any other backend it is the reference's composition, made of that
backend's kernels for the masks, the stack and the KL.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsb import _checks
from fastsb._types import AutogradContext, KernelArguments, Untyped
from fastsb.functional._common import on_cpu_kernels
from fastsb.functional._gated import fused_kumaraswamy
from fastsb.functional._relaxed import fused_concrete
from fastsb.functional._stack_op import run_member_stacks, run_stack
from fastsb.functional._sticks import fused_beta_kl, fused_structure
from fastsb.kernels import cpu, kernels_for, reference
from fastsb.kernels import network as ops
from fastsb.kernels.network import Batch, Network, Objective, Operation, Steps

_PARTS = reference.Operations(
    structure=fused_structure,
    stack=run_stack,
    member_stacks=run_member_stacks,
    beta_kl=fused_beta_kl,
    concrete=fused_concrete,
    kumaraswamy=fused_kumaraswamy,
)


def _tracks_batches(op: Operation) -> bool:
    if isinstance(op, ops.Blocks):
        return any(_tracks_batches(inner) for block in op.blocks for inner in block)
    return isinstance(op, ops.BatchNorm) and op.stats is not None and not op.fixed


def _has_kernel_semantics(network: Network) -> bool:
    """Return whether the kernel computes just what the modules do for this network.

    The kernel gives each distribution of masks one stack. It also updates a batch norm once for
    each group of merged samples, which one call with `num_samples` would count otherwise.
    """
    rates = [*ops.tensors_in(ops.masks_of(network.operations))]
    if len({*rates}) < len(rates):
        return False
    varies = ops.varying_values(network.operations)
    return network.separate_calls or not any(
        _tracks_batches(op) and varies[i + 1] and any(varies[: i + 1])
        for i, op in enumerate(network.operations)
    )


def has_network_kernel(network: Network) -> bool:
    """Return whether a call made now would reach the CPU's kernel."""
    # An embedding's settings are read as Python numbers, whatever their layout.
    parts = [
        (op.embedding.whitener, *op[1:]) if isinstance(op, ops.Embed) else op
        for op in network.operations
    ]
    tensors = [*ops.tensors_in(parts)]
    floats = [tensor for tensor in tensors if tensor.dtype is not torch.int64]
    return (
        bool(floats)
        and on_cpu_kernels(*floats)
        and all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
        and _has_kernel_semantics(network)
    )


def prepare_network(network: Network, masks: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """Return `network_outputs` as a function of x, which checks the network only once."""
    kernel = None

    def outputs(x: Tensor) -> Tensor:
        nonlocal kernel
        _checks.shape("x", x, "(rows, inputs)", (x.shape[0], network.inputs))
        if not torch.is_grad_enabled() and on_cpu_kernels(x, *masks):
            if kernel is None and has_network_kernel(network):
                kernel = cpu.NetworkPredictor(network, masks)
            if kernel is not None:
                return kernel(x)
        return reference.network(network, x, masks, _PARTS)

    return outputs


def network_outputs(network: Network, x: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """Return each member's outputs (G, S, B, outputs) for x (B, inputs).

    There are masks (G, S, K, M) for each operation that draws some. Every norm must be fixed to
    its running statistics, and a stack's unit that those never observed adds nothing.
    """
    return prepare_network(network, masks)(x)


def member_losses(network: Network, objective: Objective, batch: Batch) -> tuple[Tensor, Tensor]:
    """Compute `reference.member_losses` with the backend's kernels."""
    return reference.member_losses(network, objective, batch, _PARTS)


def runs_on_device(x: Tensor) -> bool:
    """Return whether the work goes to a GPU, or to the interpreter that stands in for one."""
    return not x.is_cpu or kernels_for(x) not in (cpu, reference)


class _KernelLoss(torch.autograd.Function):
    """The fused loss. Its kernel computes the gradients together with the value."""

    @staticmethod
    def forward(
        ctx: AutogradContext, kernel: Untyped, batch: KernelArguments, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        nll, kl = kernel(batch)
        ctx.save_for_backward(*(grad.clone() for grad in kernel.gradients))
        loss, kl_alone = (batch.x.new_tensor(value) for value in (nll + kl, kl))
        ctx.mark_non_differentiable(kl_alone)
        return loss, kl_alone

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grad for gradient in ctx.saved_tensors)


loss_of_kernel = _KernelLoss.apply


class Optimizer(Protocol):
    """An optimiser for `NetworkLoss`.

    It has a `cpu_update` if one call of the CPU's kernel can make a whole step.
    """

    parameters: list[Tensor]

    @property
    def cpu_update(self) -> cpu.Update | None: ...

    def step(self, lr: float, loss: Tensor) -> None: ...


class NetworkLoss:
    """The negative ELBO of a network on one batch after another, with its KL term.

    Attributes:
        kernel: The CPU's kernel, or None where that cannot be used.
    """

    def __init__(self, network: Network, objective: Objective) -> None:
        self.network, self.objective = network, objective
        scales = [*ops.tensors_in(objective)]
        serves = has_network_kernel(network) and (not scales or on_cpu_kernels(*scales))
        self.kernel = cpu.NetworkLoss(network, objective) if serves else None

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.kernel is not None:
            return loss_of_kernel(self.kernel, batch, *self.kernel.parameters)
        network, samples = self.network, self.objective.samples
        if (
            network.members > 1
            and runs_on_device(batch.x)
            and reference.can_run_as_one(network, samples)
        ):
            losses, kl = member_losses(network, self.objective, batch)
            return losses.sum() + kl, kl.detach()
        nll, kl = reference.network_loss(self.network, self.objective, batch, _PARTS)
        return nll + kl, kl.detach()

    def train(self, steps: Steps, optimizer: Optimizer) -> list[tuple[float, float]]:
        """Take the steps, and return each one's negative log-likelihood and weighted KL.

        It stops after a loss that is not finite, without that step's update. With the CPU's kernels
        all of it is one call.
        """
        if self.kernel is not None and (update := optimizer.cpu_update) is not None:
            try:
                return self.kernel.train(steps, update)
            finally:
                torch.autograd.graph.increment_version(optimizer.parameters)
        terms = []
        batches = ops.split_steps(steps, self.network, self.objective.samples)
        for batch, lr in zip(batches, steps.learning_rates, strict=True):
            loss, kl = self(batch)
            loss.backward()
            optimizer.step(lr, loss.detach())
            terms.append((loss.item() - kl.item(), kl.item()))
            if not math.isfinite(loss.item()):
                break
        return terms
