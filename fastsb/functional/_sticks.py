"""Structure sampling and the KL divergence of the sticks."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._types import Option
from fastsb.functional._common import at_least_float32, carries_gradient, draw_seed, to_dtype_of
from fastsb.functional._fused import Fused
from fastsb.kernels import arguments
from fastsb.kernels.network import Prior


class Structure(NamedTuple):
    """Sampled networks: `masks` (S, K, M), zero past each sample's depth, and `depths` (S,)."""

    masks: Tensor
    depths: Tensor


def _fake_structure(args: arguments.Structure) -> tuple[Tensor, Tensor]:
    masks = args.a.new_empty(args.samples, args.a.shape[0], args.width)
    return masks, masks.new_empty(args.samples, dtype=torch.int64)


fused_structure = Fused("structure", arguments.Structure, gradients=2, fake=_fake_structure, kept=1)
fused_beta_kl = Fused("beta_kl", arguments.BetaKL, gradients=2)


def _check_sticks(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    _checks.floating("a", a)
    _checks.alike("b", b, "a", a)
    _checks.shape("b", b, "a.shape", a.shape)
    a = at_least_float32(a)
    return a, b if b.dtype is a.dtype else b.to(a.dtype)


def draw_structure(
    a: Tensor,
    b: Tensor,
    *,
    differentiable: bool,
    generator: torch.Generator | None,
    **options: Option,
) -> Structure:
    """Do as `sample_structure` does, with the further fields of `arguments.Structure` as
    `options`.
    """
    x, y = _check_sticks(a, b)
    if a.dim() != 1 or a.numel() == 0:
        raise ValueError(f"a must have shape (K,) with K at least 1, got {tuple(a.shape)}")
    options["width"] = _checks.integer("width", options["width"], 0)
    options["samples"] = _checks.integer("num_samples", options["samples"])
    options["temperature"] = _checks.positive("temperature", options["temperature"])
    if not differentiable:
        x, y = x.detach(), y.detach()
    masks, depths = fused_structure(arguments.Structure(x, y, draw_seed(x, generator), **options))
    return Structure(to_dtype_of(masks, a), depths)


def stick_kl(a: Tensor, b: Tensor, *, logs: bool, prior: Prior, weight: float | None) -> Tensor:
    """Return `beta_kl` in float32 at least.

    With `logs` the arguments are logarithms, and with a `weight` the result is the weighted sum.
    """
    x, y = _check_sticks(a, b)
    alpha, beta = _checks.positive("alpha", prior[0]), _checks.positive("beta", prior[1])
    return fused_beta_kl(arguments.BetaKL(x, y, logs=logs, alpha=alpha, beta=beta, weight=weight))[
        0
    ]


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
    """Draws networks from the stick-breaking posterior.

    With ν_k ~ Beta(a_k, b_k) and π_k = ν_1 ··· ν_k, layer k gets Concrete masks that are on with
    probability π_k. A sample's depth is its last layer whose masks add up to more than 0.01.

    Args:
        a, b: (K,) each, positive.
        width: The masks in a layer, M.
        num_samples: The networks, S.
        temperature, hard, straight_through, generator: As in `concrete_bernoulli`.

    Examples:
        >>> masks, depths = fastsb.functional.sample_structure(torch.ones(6), torch.ones(6), 32, 5)
        >>> masks.shape, depths.shape
        (torch.Size([5, 6, 32]), torch.Size([5]))
    """
    hard, differentiable = _checks.boolean("hard", hard), carries_gradient(hard, straight_through)
    options = {"width": width, "samples": num_samples, "temperature": temperature, "hard": hard}
    return draw_structure(
        a, b, logs=False, differentiable=differentiable, generator=generator, **options
    )


def beta_kl(a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """KL(Beta(a, b) ‖ Beta(alpha, beta)) for each element, computed in float64.

    Args:
        a, b: The posterior's parameters, positive, in the result's shape.
        alpha, beta: The prior's.

    Examples:
        >>> fastsb.functional.beta_kl(torch.tensor([2.0]), torch.tensor([1.0]), 1.0, 1.0)
        tensor([0.1931])
    """
    return to_dtype_of(stick_kl(a, b, logs=False, prior=(alpha, beta), weight=None), a)
