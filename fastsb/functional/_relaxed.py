"""Concrete and Gumbel-softmax sampling."""

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.functional._common import at_least_float32, carries_gradient, draw_seed, to_dtype_of
from fastsb.functional._fused import Fused
from fastsb.kernels import arguments


def _fake(args: arguments.Relaxed) -> Tensor:
    return args.logits.new_empty(args.samples, *args.logits.shape)


fused_concrete = Fused("concrete", arguments.Relaxed, gradients=1, fake=_fake)
_gumbel = Fused("gumbel", arguments.Relaxed, gradients=1, fake=_fake)


def _draw(
    sampler: Fused,
    logits: Tensor,
    temperature: float,
    *,
    num_samples: int | None,
    hard: bool,
    straight_through: bool,
    generator: torch.Generator | None,
) -> Tensor:
    samples = 1 if num_samples is None else _checks.integer("num_samples", num_samples)
    temperature, hard = _checks.positive("temperature", temperature), _checks.boolean("hard", hard)
    wide = at_least_float32(logits if carries_gradient(hard, straight_through) else logits.detach())
    draws = sampler(arguments.Relaxed(wide, draw_seed(wide, generator), samples, temperature, hard))
    return to_dtype_of(draws.squeeze(0) if num_samples is None else draws, logits)


def concrete_bernoulli(
    logits: Tensor,
    temperature: float,
    *,
    num_samples: int | None = None,
    hard: bool = False,
    straight_through: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws sigmoid((logits + logit u) / temperature) for uniform u (Maddison et al. 2017).

    Args:
        logits: Any shape, which the result has too.
        temperature: Positive. The lower it is, the nearer the draws are to 0 and 1.
        num_samples: Puts an axis of so many draws in front.
        hard: The draws are Bernoulli, 0 or 1, and carry no gradient.
        straight_through: Gives hard draws the gradient of the relaxed ones. A stack then needs
            `cutoff=None`, or the masks that are off get none.
        generator: By default, torch's.

    Examples:
        >>> fastsb.functional.concrete_bernoulli(torch.zeros(8), 0.1, num_samples=5).shape
        torch.Size([5, 8])
    """
    _checks.floating("logits", logits)
    return _draw(
        fused_concrete,
        logits,
        temperature,
        num_samples=num_samples,
        hard=hard,
        straight_through=straight_through,
        generator=generator,
    )


def gumbel_softmax(
    logits: Tensor,
    temperature: float,
    *,
    num_samples: int | None = None,
    hard: bool = False,
    straight_through: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws softmax((logits + Gumbel noise) / temperature) over the last axis (Jang et al. 2017).

    Args:
        logits: (..., classes), as is the result. A class whose logit is -inf is never drawn.
        temperature, num_samples, hard, straight_through, generator: As in `concrete_bernoulli`.
            Hard draws are one-hot.

    Examples:
        >>> fastsb.functional.gumbel_softmax(torch.tensor([0.0, -torch.inf]), 0.5, hard=True)
        tensor([1., 0.])
    """
    _checks.floating("logits", logits)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"logits must have at least one class on its last axis, got shape {tuple(logits.shape)}"
        )
    return _draw(
        _gumbel,
        logits,
        temperature,
        num_samples=num_samples,
        hard=hard,
        straight_through=straight_through,
        generator=generator,
    )
