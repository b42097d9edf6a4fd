"""Gaussian weights behind gates, and the Kumaraswamy sticks that give the gates their prior."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._types import Option
from fastsb.functional._common import at_least_float32, draw_seed, to_dtype_of
from fastsb.functional._fused import Fused
from fastsb.kernels import arguments


def _fake_weights(args: arguments.GatedWeights) -> tuple[Tensor, Tensor]:
    mean = args.mean
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape if mean.is_cpu else 0)


def _fake_sticks(args: arguments.Kumaraswamy) -> tuple[Tensor, Tensor]:
    return args.log_a.new_empty(2, args.log_a.shape[0]), args.log_a.new_empty(())


_weights = Fused("gated_weights", arguments.GatedWeights, gradients=3, fake=_fake_weights, kept=1)
_kl = Fused("gated_kl", arguments.GatedKL, gradients=4)
fused_kumaraswamy = Fused(
    "kumaraswamy", arguments.Kumaraswamy, gradients=2, fake=_fake_sticks, outputs=2
)
_layer_kl = Fused("layer_kl", arguments.LayerKL, gradients=5)


class StickDraw(NamedTuple):
    """One draw of the sticks.

    `log_probs` (2, K) holds ln π and ln(1 - π), and `kl` is summed over the sticks.
    """

    log_probs: Tensor
    kl: Tensor


def as_temperature(value: float | Tensor, like: Tensor) -> Tensor:
    """Return the temperature as a scalar tensor.

    A tensor's value is not read, so annealing it causes no synchronisation and no recompilation.
    """
    if not isinstance(value, Tensor):
        return like.new_full((), _checks.positive("temperature", value))
    _checks.floating("temperature", value)
    _checks.shape("temperature", value, "a scalar's", ())
    if value.requires_grad:
        raise ValueError("temperature must not require a gradient, and does; detach it")
    return value.to(like.device, like.dtype)


def _converted_like(name: str, value: Tensor, first_name: str, first: Tensor) -> Tensor:
    _checks.alike(name, value, first_name, first)
    dtype = torch.promote_types(first.dtype, torch.float32)
    return value if value.dtype is dtype else value.to(dtype)


def _posterior(mean: Tensor, log_std: Tensor, logits: Tensor | None) -> tuple[Tensor, ...]:
    _checks.floating("mean", mean)
    if mean.dim() < 2:
        raise ValueError(f"mean must have shape (outputs, inputs, ...), got {tuple(mean.shape)}")
    wide = at_least_float32(mean)
    log_std = _converted_like("log_std", log_std, "mean", mean)
    _checks.shape("log_std", log_std, "mean.shape", mean.shape)
    rows, inputs = mean.shape[0], math.prod(mean.shape[1:])
    if logits is None:
        return wide, log_std, wide.new_empty(max(rows, 1), 0)
    logits = _converted_like("gate_logits", logits, "mean", mean)
    blocks = logits.shape[0] if logits.dim() else 0
    if blocks == 0 or rows % blocks or logits.shape[1:] not in ((), (inputs,)):
        raise ValueError(
            f"gate_logits must have shape (K,) or (K, {inputs}) for a K that divides the {rows} "
            f"rows of mean, got {tuple(logits.shape)}"
        )
    return wide, log_std, logits if logits.dim() == 2 else logits[:, None]


def draw_gated(
    mean: Tensor,
    log_std: Tensor,
    gate_logits: Tensor | None,
    temperature: float | Tensor,
    *,
    hard: bool,
    seed: Tensor,
) -> Tensor:
    """Do as `gated_weights` does with a given Philox key.

    One key gives the same gates for any weights.
    """
    wide, log_std, logits = _posterior(mean, log_std, gate_logits)
    logits, temperature = logits.detach() if hard else logits, as_temperature(temperature, wide)
    args = arguments.GatedWeights(wide, log_std, logits, temperature, seed, hard)
    return to_dtype_of(_weights(args)[0], mean)


def gated_weights(
    mean: Tensor,
    log_std: Tensor,
    gate_logits: Tensor | None,
    temperature: float | Tensor,
    *,
    hard: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws z w, for Gaussian weights w and Concrete gates z, in the shape of `mean`.

    Args:
        mean: (outputs, inputs, ...), whose rows form K blocks of neighbours.
        log_std: Of the same shape.
        gate_logits: (K, inputs) for a gate on each input of a block, (K,) for one on each block,
            or None.
        temperature: A number, or a scalar tensor, which can change without recompiling.
        hard: The gates are 0 or 1, and pass no gradient to their logits.
        generator: By default, torch's.

    Examples:
        >>> mean, log_std, logits = torch.randn(6, 4), torch.full((6, 4), -3.0), torch.ones(3, 4)
        >>> fastsb.functional.gated_weights(mean, log_std, logits, temperature=0.5).shape
        torch.Size([6, 4])
    """
    _checks.floating("mean", mean)
    hard, seed = _checks.boolean("hard", hard), draw_seed(mean, generator)
    return draw_gated(mean, log_std, gate_logits, temperature, hard=hard, seed=seed)


def gated_weights_kl(
    mean: Tensor,
    log_std: Tensor,
    gate_logits: Tensor | None = None,
    log_probs: Tensor | None = None,
    *,
    weighted: bool = True,
) -> Tensor:
    """The summed KL of the weights from N(0, 1) and of block k's gates from Bernoulli(π_k).

    The result is a scalar, in float32 at least.

    Args:
        mean, log_std, gate_logits: As in `gated_weights`.
        log_probs: (2, K), as `kumaraswamy_sticks` returns it.
        weighted: Multiply each weight's KL by the probability of its gate.

    Examples:
        >>> fastsb.functional.gated_weights_kl(torch.ones(6, 4), torch.zeros(6, 4))
        tensor(12.)
    """
    wide, log_std, logits = _posterior(mean, log_std, gate_logits)
    if (gate_logits is None) != (log_probs is None):
        raise ValueError(
            "gate_logits and log_probs go together, got only one; pass both or neither"
        )
    if log_probs is None:
        prior = wide.new_zeros(2, logits.shape[0])
    else:
        _checks.floating("log_probs", log_probs)
        _checks.same_device("log_probs", log_probs, "mean", mean)
        _checks.shape("log_probs", log_probs, "(2, K)", (2, logits.shape[0]))
        prior = log_probs.to(wide.dtype)
    weighted = _checks.boolean("weighted", weighted)
    return _kl(arguments.GatedKL(wide, log_std, logits, prior, weighted, weight=1.0))[0]


def kumaraswamy_sticks(
    log_a: Tensor, log_b: Tensor, alpha: float = 1.0, *, generator: torch.Generator | None = None
) -> StickDraw:
    """Draws π_k = u_1 ··· u_k for u_k ~ Kumaraswamy(a_k, b_k), with the sticks' KL in closed form.

    Results are float32 at least. They and their gradients are finite for a and b from 0.001 to
    10,000, as the sticks are carried as ln(-ln u) in float64.

    Args:
        log_a, log_b: (K,) each.
        alpha: Of the prior, Beta(alpha, 1).
        generator: By default, torch's.

    Examples:
        >>> fastsb.functional.kumaraswamy_sticks(torch.zeros(5), torch.zeros(5)).log_probs.shape
        torch.Size([2, 5])
    """
    _checks.floating("log_a", log_a)
    if log_a.dim() != 1 or log_a.numel() == 0:
        raise ValueError(f"log_a must have shape (K,) with K at least 1, got {tuple(log_a.shape)}")
    wide = at_least_float32(log_a)
    log_b = _converted_like("log_b", log_b, "log_a", log_a)
    _checks.shape("log_b", log_b, "log_a.shape", log_a.shape)
    alpha, seed = _checks.positive("alpha", alpha), draw_seed(wide, generator)
    return StickDraw(*fused_kumaraswamy(arguments.Kumaraswamy(wide, log_b, seed, alpha)))


def layer_kl(
    posterior: Sequence[Tensor], generator: torch.Generator | None, **options: Option
) -> Tensor:
    """Compute `kumaraswamy_sticks` and `gated_weights_kl` as one operation, from a layer's mean,
    log_std, gate_logits, log_a and log_b.
    """
    mean, log_std, logits = _posterior(*posterior[:3])
    log_a, log_b = (_converted_like("the sticks", t, "mean", posterior[0]) for t in posterior[3:])
    for logs in (log_a, log_b):
        _checks.shape("the sticks", logs, "(K,)", (len(logits),))
    seed = draw_seed(mean, generator)
    return _layer_kl(arguments.LayerKL(mean, log_std, logits, log_a, log_b, seed, **options))[0]
