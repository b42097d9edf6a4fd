"""Local winner-take-all. `h` is (outer, U, inner), and the U values of each block compete.

Noise comes from Philox stream 0: the sample is the competitor, and the position is the block's,
outer * inner + i. Two competitors need only sample 0, as the difference of two Gumbel variables is
logistic.
"""

import math

import torch
from torch import Tensor

from fastsb._compat import known_to_hold
from fastsb._types import AutogradContext
from fastsb.kernels import arguments
from fastsb.kernels.reference._philox import uniforms


class _AuxiliaryLoss(torch.autograd.Function):
    """Returns `y`, and makes a backward pass through it add the gradient of the scalar `weight *
    term`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor, term: Tensor, weight: Tensor) -> Tensor:
        return y.clone() if torch.compiler.is_compiling() else y.detach()

    @staticmethod
    def setup_context(ctx: AutogradContext, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.saved_tensors[0], None


def compete(args: arguments.Compete) -> tuple[Tensor, Tensor]:
    """Return ξ h, or ξ, for ξ ~ Gumbel-softmax(h); and Σ KL(softmax h ‖ uniform) over the blocks,
    per row.

    A backward pass through the first result adds the gradient of `kl_weight` times the second.
    """
    h, seed, kl_weight, competitors = args.h, args.seed, args.kl_weight, args.h.shape[1]
    if competitors == 2:
        u = uniforms(seed, 1, h[:, 0])[0]
        noise = torch.stack([torch.log(u / (1 - u)), torch.zeros_like(u)], 1)
    else:
        noise = -torch.log(-torch.log(uniforms(seed, competitors, h[:, 0]))).movedim(0, 1)
    xi, log_q = torch.softmax((h + noise) / args.temperature, 1), torch.log_softmax(h, 1)
    kl = (log_q.exp() * (log_q + math.log(competitors))).sum() / args.rows
    y = xi * h if args.scaled else xi
    return y if known_to_hold(kl_weight == 0) else _AuxiliaryLoss.apply(y, kl, kl_weight), kl


def winners(args: arguments.Winners) -> Tensor:
    """Return the largest value of each block, the first if several are equal, and zeros for the
    rest.
    """
    competitors = torch.arange(args.h.shape[1], device=args.h.device)[:, None]
    return torch.where(args.h.argmax(1, keepdim=True) == competitors, args.h, 0)
