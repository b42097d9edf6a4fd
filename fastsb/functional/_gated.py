"""Gaussian weights behind gates, and the Kumaraswamy sticks that give the gates their prior."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.functional._common import at_least_float32, draw_seed, to_dtype_of
from fastsb.functional._fused import Fused
from fastsb.kernels import GatedKLOptions, GateOptions, KumaraswamyOptions, LayerKLOptions

_weights = Fused(
    "gated_weights",
    ("mean", "log_std", "logits", "temperature", "seed"),
    GateOptions,
    lambda mean, *_: (mean.new_empty(mean.shape), mean.new_empty(mean.shape if mean.is_cpu else 0)),
    gradients=3,
    kept=1,
)
_kl = Fused(
    "gated_kl",
    ("mean", "log_std", "logits", "prior"),
    GatedKLOptions,
    lambda mean, *_: mean.new_empty(()),
    gradients=4,
)
_sticks = Fused(
    "kumaraswamy",
    ("log_a", "log_b", "seed"),
    KumaraswamyOptions,
    lambda log_a, *_: (log_a.new_empty(2, log_a.shape[0]), log_a.new_empty(())),
    gradients=2,
    outputs=2,
)
_layer_kl = Fused(
    "layer_kl",
    ("mean", "log_std", "logits", "log_a", "log_b", "seed"),
    LayerKLOptions,
    lambda *inputs: (inputs[0].new_empty(()), *(t.new_empty(t.shape) for t in inputs[:5])),
    gradients=5,
    kept=5,
)


class StickDraw(NamedTuple):
    """`log_probs` (2, K) holds ln π and ln(1 - π); `kl` is the sum over the sticks."""

    log_probs: Tensor
    kl: Tensor


def as_temperature(value: Any, like: Tensor) -> Tensor:
    """A tensor's value is not read here, so annealing it needs no sync and no recompilation."""
    if not isinstance(value, Tensor):
        return like.new_full((), _checks.positive("temperature", value))
    _checks.floating("temperature", value)
    _checks.shape("temperature", value, "a scalar's", ())
    if value.requires_grad:
        raise ValueError("temperature must not require a gradient, and does; detach it")
    return value.to(like.device, like.dtype)


def _converted_like(
    name: str, value: Tensor, first_name: str, first: Tensor, wide: Tensor
) -> Tensor:
    _checks.alike(name, value, first_name, first)
    return value if value.dtype is wide.dtype else value.to(wide.dtype)


def _posterior(mean: Tensor, log_std: Tensor, logits: Tensor | None) -> tuple[Tensor, ...]:
    _checks.floating("mean", mean)
    if mean.dim() < 2:
        raise ValueError(f"mean must have shape (outputs, inputs, ...), got {tuple(mean.shape)}")
    wide = at_least_float32(mean)
    log_std = _converted_like("log_std", log_std, "mean", mean, wide)
    _checks.shape("log_std", log_std, "mean.shape", mean.shape)
    rows, inputs = mean.shape[0], math.prod(mean.shape[1:])
    if logits is None:
        return wide, log_std, wide.new_empty(max(rows, 1), 0)
    logits = _converted_like("gate_logits", logits, "mean", mean, wide)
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
    """`gated_weights` for a given key. One key gives the same gates, whatever the weights."""
    wide, log_std, logits = _posterior(mean, log_std, gate_logits)
    inputs = wide, log_std, logits.detach() if hard else logits, as_temperature(temperature, wide)
    return to_dtype_of(
        _weights(*inputs, seed, options=GateOptions(_checks.boolean("hard", hard)))[0], mean
    )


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

    The rows of `mean` form K blocks of neighbours. `gate_logits` is (K, inputs) for a gate on each
    input of a block, (K,) for one on each block, or None. With `hard` the gates are 0 or 1 and pass
    no gradient to their logits. A scalar tensor as `temperature` can change without recompiling.
    """
    _checks.floating("mean", mean)
    return draw_gated(
        mean, log_std, gate_logits, temperature, hard=hard, seed=draw_seed(mean, generator)
    )


def gated_weights_kl(
    mean: Tensor,
    log_std: Tensor,
    gate_logits: Tensor | None = None,
    log_probs: Tensor | None = None,
    *,
    weighted: bool = True,
) -> Tensor:
    """The summed KL of the weights from N(0, 1) and of block k's gates from Bernoulli(π_k).

    `log_probs` is as `kumaraswamy_sticks` returns it. With `weighted`, a weight's KL is multiplied
    by the probability of its gate. The result is float32 at least.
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
    return _kl(
        wide, log_std, logits, prior, options=GatedKLOptions(_checks.boolean("weighted", weighted))
    )


def kumaraswamy_sticks(
    log_a: Tensor, log_b: Tensor, alpha: float = 1.0, *, generator: torch.Generator | None = None
) -> StickDraw:
    """Draws π_k = u_1 ··· u_k for u_k ~ Kumaraswamy(a_k, b_k), given ln a and ln b of shape (K,).

    Also returns the sticks' KL from Beta(alpha, 1), in closed form. Results are float32 at least.
    """
    _checks.floating("log_a", log_a)
    if log_a.dim() != 1 or log_a.numel() == 0:
        raise ValueError(f"log_a must have shape (K,) with K at least 1, got {tuple(log_a.shape)}")
    wide = at_least_float32(log_a)
    log_b = _converted_like("log_b", log_b, "log_a", log_a, wide)
    _checks.shape("log_b", log_b, "log_a.shape", log_a.shape)
    options = KumaraswamyOptions(_checks.positive("alpha", alpha))
    return StickDraw(*_sticks(wide, log_b, draw_seed(wide, generator), options=options))


def layer_kl(
    posterior: Sequence[Tensor], options: LayerKLOptions, generator: torch.Generator | None
) -> Tensor:
    """`kumaraswamy_sticks` and `gated_weights_kl` as one operation, for a layer's mean, log_std,
    gate_logits, log_a and log_b."""
    mean, log_std, logits = _posterior(*posterior[:3])
    sticks = [_converted_like("the sticks", t, "mean", posterior[0], mean) for t in posterior[3:]]
    for each in sticks:
        _checks.shape("the sticks", each, "(K,)", (len(logits),))
    return _layer_kl(mean, log_std, logits, *sticks, draw_seed(mean, generator), options=options)[0]
