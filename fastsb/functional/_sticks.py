"""Structure sampling and the KL divergence of the sticks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.functional._common import (
    carries_gradient,
    draw_seed,
    narrow,
    reference_gradients,
    widen,
)
from fastsb.kernels import cpu, reference
from fastsb.kernels._selection import use_cpu_kernels


class Structure(NamedTuple):
    """Sampled networks: `masks` (S, K, M), zero past each sample's depth, and `depths` (S,)."""

    masks: Tensor
    depths: Tensor


class _Structure(torch.autograd.Function):
    """Saves the seed; backward redraws the sticks and the noise, to each sample's depth."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, seed: Tensor, settings: tuple[int, int, float, bool]
    ) -> tuple[Tensor, Tensor]:
        masks, depths = cpu.structure(a, b, seed, *settings)
        ctx.save_for_backward(a, b, seed, depths)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return masks, depths

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        a, b, seed, depths = ctx.saved_tensors
        if grad is None:
            return None, None, None, None
        if not torch.is_grad_enabled():
            return *cpu.structure_backward(grad, a, b, seed, depths, ctx.settings[2]), None, None
        grads = reference_gradients(
            lambda a, b: reference.structure(a, b, seed, *ctx.settings)[0],
            (a, b),
            ctx.needs_input_grad,
            grad,
        )
        return *grads, None, None


class _BetaKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, prior: tuple[float, float]) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.prior = prior
        return cpu.beta_kl(a, b, *prior)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *cpu.beta_kl_backward(grad, a, b, *ctx.prior), None
        grads = reference_gradients(
            lambda a, b: reference.beta_kl(a, b, *ctx.prior), (a, b), ctx.needs_input_grad, grad
        )
        return *grads, None


def _check_sticks(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    _checks.floating("a", a)
    _checks.alike("b", b, "a", a)
    _checks.shape("b", b, "a.shape", tuple(a.shape))
    a = widen(a)
    return a, b if b.dtype is a.dtype else b.to(a.dtype)


def sample_structure(
    a: Tensor,
    b: Tensor,
    width: int,
    num_samples: int,
    *,
    temperature: float = 0.1,
    hard: bool = False,
    straight_through: bool = False,
    generator: torch.Generator | None = None,
) -> Structure:
    """Draws networks from the stick-breaking posterior with parameters `a` and `b`, each (K,).

    With ν_k ~ Beta(a_k, b_k) and π_k = ν_1 ··· ν_k, layer k gets `width` Concrete masks that are on
    with probability π_k. A sample's depth is its last layer whose masks add up to more than 0.01.
    `hard` and `straight_through` are as in `concrete_bernoulli`.
    """
    x, y = _check_sticks(a, b)
    if a.dim() != 1 or a.numel() == 0:
        raise ValueError(f"a must have shape (K,) with K at least 1, got {tuple(a.shape)}")
    settings = (
        _checks.integer("width", width, 0),
        _checks.integer("num_samples", num_samples),
        _checks.positive("temperature", temperature),
        bool(hard),
    )
    if not carries_gradient(hard, straight_through):
        x, y = x.detach(), y.detach()
    if use_cpu_kernels(x, y):
        masks, depths = _Structure.apply(x, y, draw_seed(generator), settings)
    else:
        masks, depths = reference.structure(x, y, draw_seed(generator), *settings)
    return Structure(narrow(masks, a), depths)


def beta_kl(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """KL(Beta(a, b) ‖ Beta(alpha, beta)) for each element, computed in float64."""
    x, y = _check_sticks(a, b)
    prior = _checks.positive("alpha", alpha), _checks.positive("beta", beta)
    kl = _BetaKL.apply(x, y, prior) if use_cpu_kernels(x, y) else reference.beta_kl(x, y, *prior)
    return narrow(kl, a)
