"""Concrete and Gumbel-softmax sampling."""

from typing import Any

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


class _Relaxed(torch.autograd.Function):
    """Saves the logits and the seed; backward regenerates the noise."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, seed: Tensor, kind: str, settings: tuple[int, float, bool]
    ) -> Tensor:
        ctx.save_for_backward(logits, seed)
        ctx.kind, ctx.settings = kind, settings
        return getattr(cpu, kind)(logits, seed, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, seed = ctx.saved_tensors
        if torch.is_grad_enabled():
            draw = getattr(reference, ctx.kind)
            (result,) = reference_gradients(
                lambda x: draw(x, seed, *ctx.settings), [logits], [True], grad
            )
        else:
            result = getattr(cpu, f"{ctx.kind}_backward")(grad, logits, seed, ctx.settings[1])
        return result, None, None, None


def _draw(
    kind: str,
    logits: Tensor,
    temperature: float,
    num_samples: int | None,
    hard: bool,
    straight_through: bool,
    generator: torch.Generator | None,
) -> Tensor:
    samples = 1 if num_samples is None else _checks.integer("num_samples", num_samples)
    settings = samples, _checks.positive("temperature", temperature), bool(hard)
    wide = widen(logits if carries_gradient(hard, straight_through) else logits.detach())
    if use_cpu_kernels(wide):
        draws = _Relaxed.apply(wide, draw_seed(generator), kind, settings)
    else:
        draws = getattr(reference, kind)(wide, draw_seed(generator), *settings)
    return narrow(draws.squeeze(0) if num_samples is None else draws, logits)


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

    The result has the shape of `logits`, behind a sample axis if `num_samples` is given. With
    `hard` the draws are Bernoulli, 0 or 1, and carry no gradient; `straight_through` gives them the
    gradient of the relaxed draws.
    """
    _checks.floating("logits", logits)
    return _draw("concrete", logits, temperature, num_samples, hard, straight_through, generator)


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

    The options are those of `concrete_bernoulli`; hard draws are one-hot. A class whose logit is
    -inf is never drawn.
    """
    _checks.floating("logits", logits)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"logits must have at least one class on its last axis, got shape {tuple(logits.shape)}"
        )
    return _draw("gumbel", logits, temperature, num_samples, hard, straight_through, generator)
