"""The backward pass of a step: the likelihood's term and the KL."""

import torch.distributed as dist
from torch import Tensor

from fastsb.functional._gated_step import descend_kl
from fastsb.nn._gated import Gated
from fastsb.nn._sticks import Variational, total_kl
from fastsb.training._annealing import Annealing


def descend(
    nll: Tensor, modules: list[Variational], weight: float, annealing: Annealing
) -> tuple[Tensor, Tensor]:
    """Leaves the gradients of the loss, and returns it and `weight` times the modules' KL.

    Where it can, an SB-LWTA layer's KL goes straight into the gradients, as weight decay would.
    DistributedDataParallel would not see that part, so a process group rules it out.
    """
    gated = [m for m in modules if isinstance(m, Gated) and m.takes_kl_in_place()]
    gated = [] if gated and dist.is_available() and dist.is_initialized() else gated
    others = [m for m in modules if m not in gated] if gated else modules
    kl, warmth, loss = total_kl(others, weight), annealing.warmth, nll
    if others:
        loss = nll + (kl if warmth is None else warmth * kl)
    loss.backward()
    if not gated:
        return loss, kl
    share, direct = 1.0 if warmth is None else warmth.item(), 0.0
    for layer in gated:
        posterior = layer.posterior()
        for p in posterior:
            p.grad = p.new_zeros(p.shape) if p.grad is None else p.grad.contiguous()
        direct += weight * descend_kl(posterior, layer.alpha, layer.weighted_kl, share * weight)
    return loss.detach() + share * direct, kl.detach() + direct
