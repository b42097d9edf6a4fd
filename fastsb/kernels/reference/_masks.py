"""The masks of each method, drawn from given seeds, and their KL terms.

The layers draw theirs with these functions too, so that a fused step sees the same masks.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.arguments import RunningStats, StackInputs, StackOptions
from fastsb.kernels.network import BernoulliMasks, ConcreteMasks, IBPMasks, Masks, StickMasks
from fastsb.kernels.reference._kumaraswamy import kumaraswamy
from fastsb.kernels.reference._relaxed import concrete
from fastsb.kernels.reference._stack import member_stacks, stack
from fastsb.kernels.reference._sticks import beta_kl, kl_by_stick, size_cost, structure

_CAP_CONCENTRATION = 1e5  # This is a + b for a stick whose draws almost equal its mean.


class Operations(NamedTuple):
    """The operations of which a network is composed. Another backend's can take their places."""

    structure: Callable[[arguments.Structure], tuple[Tensor, Tensor]] = structure
    stack: Callable[[StackInputs, RunningStats | None, StackOptions], Tensor] = stack
    member_stacks: Callable[
        [StackInputs, RunningStats | None, StackOptions, Tensor | None], Tensor
    ] = member_stacks
    beta_kl: Callable[[arguments.BetaKL], tuple[Tensor, ...]] = beta_kl
    concrete: Callable[[arguments.Relaxed], Tensor] = concrete
    kumaraswamy: Callable[[arguments.Kumaraswamy], tuple[Tensor, ...]] = kumaraswamy


def capped_sticks(log_a: Tensor, log_b: Tensor, max_keep_rate: float) -> tuple[Tensor, Tensor]:
    """Return the sticks with a fixed one before the first, which has no layer of its own."""
    return (
        F.pad(log_a, (1, 0), value=math.log(_CAP_CONCENTRATION * max_keep_rate)),
        F.pad(log_b, (1, 0), value=math.log(_CAP_CONCENTRATION * (1 - max_keep_rate))),
    )


def kumaraswamy_logits(log_a: Tensor, log_b: Tensor, u: Tensor) -> Tensor:
    """Return logit π in float64, for π = (1 - u^(1/b))^(1/a) and u in (0, 1].

    The clamps keep it and its gradient finite.
    """
    t = (u.double().log() * (-log_b).exp()).clamp(-30, -1e-30)
    log_pi = (torch.log(-t.expm1()) * (-log_a).exp()).clamp(max=-1e-30)
    return log_pi - torch.log(-log_pi.expm1())


def concrete_dropout_kl(keep_logit: Tensor, weight: Tensor, length_scale: float) -> Tensor:
    """Return Σ over the layers of ℓ² ‖W‖² / (2 (1 - p)) - M H(p).

    A masked input layer's W lies outside the stack, and is left to weight decay.
    """
    keep, squares = keep_logit.sigmoid(), weight.square().flatten(1).sum(1)
    squares = F.pad(squares, (len(keep_logit) - len(weight), 0))
    entropy = F.softplus(keep_logit) - keep * keep_logit
    return (length_scale**2 / 2 * squares / keep - weight.shape[1] * entropy).sum()


def draw_masks(
    masks: Masks, like: Tensor, samples: int, seeds: Iterator[Tensor], parts: Operations
) -> Tensor:
    """Return masks (samples, K, B, M), or from sticks (samples, K, M). `like` is (K, B, M)."""

    def gates(logits: Tensor, count: int, temperature: float, hard: bool = False) -> Tensor:
        return parts.concrete(arguments.Relaxed(logits, next(seeds), count, temperature, hard))

    match masks:
        case StickMasks():
            capped, logs = masks.max_keep_rate < 1, masks.logs()
            log_a, log_b = capped_sticks(*logs, masks.max_keep_rate) if capped else logs
            options = like.shape[2], samples, masks.temperature, False
            drawn, _ = parts.structure(
                arguments.Structure(log_a, log_b, next(seeds), True, *options)
            )
            return drawn[:, 1:] if capped else drawn
        case BernoulliMasks():
            logits = like.new_full(like.shape, math.log1p(-masks.p) - math.log(masks.p))
            return gates(logits, samples, 1.0, hard=True) / (1 - masks.p)
        case ConcreteMasks():
            logit = masks.keep_logit[:, None, None]
            return gates(logit.expand_as(like), samples, masks.temperature) / logit.sigmoid()
        case IBPMasks():
            # A Concrete draw of even odds and unit temperature is uniform.
            u = gates(torch.zeros_like(masks.log_a), samples, 1.0)
            logits = kumaraswamy_logits(masks.log_a, masks.log_b, u).to(like.dtype)
            return gates(logits[:, :, None].expand(-1, *like.shape), 1, masks.temperature)[0]


def masks_kl(
    masks: Masks, weight: Tensor | None, kl_weight: float, seed: Tensor, parts: Operations
) -> Tensor | None:
    """Return the weighted KL term, if there is one. `weight` is that of the masked stack."""
    if isinstance(masks, StickMasks):
        logs, terms, (alpha, beta) = masks.logs(), masks.objective, masks.prior
        scale = kl_weight * terms.kl_scale
        if isinstance(alpha, tuple) or isinstance(beta, tuple):
            kl = scale * kl_by_stick(*logs, masks.prior).sum()
        else:
            kl = parts.beta_kl(arguments.BetaKL(*logs, True, alpha, beta, scale))[0]
        return kl + kl_weight * size_cost(*logs, terms) if terms.layer_cost else kl
    if isinstance(masks, ConcreteMasks) and weight is not None:
        return kl_weight * concrete_dropout_kl(masks.keep_logit, weight, masks.length_scale)
    if isinstance(masks, IBPMasks):
        rates = masks.log_a.flatten(), masks.log_b.flatten()
        return (
            kl_weight
            * parts.kumaraswamy(arguments.Kumaraswamy(*rates, seed, masks.concentration))[1]
        )
    return None
