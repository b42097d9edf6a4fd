"""The stick-breaking posterior over a stack's depth and dropout, and its KL term."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeAlias, cast

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fastsb import _checks
from fastsb._graph import keeps_method
from fastsb.functional import at_least_float32, draw_structure, stick_kl
from fastsb.kernels.arguments import SticksObjective
from fastsb.kernels.network import Prior, StickMasks
from fastsb.kernels.reference import capped_sticks, kl_by_stick, size_cost
from fastsb.nn._generators import (
    StructureDraw,
    current_generator,
    is_logging_structures,
    log_structure,
    uses_expectations,
)
from fastsb.nn._old_data import OldSticks
from fastsb.nn._user_models import overwrite, unsharded
from fastsb.nn._variational import VariationalModule

# A layer counts towards the reported depth from this expected keep rate on.
MIN_KEEP_RATE = 0.05
_OPEN, _ODDS_AGAINST_CLOSED = (100.0, 1.0), 200
# The first is a + b of a stick that is almost surely 0 or 1. The second is the probability that
# stands for never.
_BINARY_CONCENTRATION, _NEGLIGIBLE_CHANCE = 1e-4, 1e-9
# A settled stick is this many times as likely to keep a unit as to drop it, or the reverse.
_SETTLED_ODDS = 1e6
_DROPOUT_CONCENTRATION = 1e3  # This is a + b of the stick that holds a settled keep rate.
_SAME_RATE = 0.9  # Layers whose keep rates are within this factor count as having one.


# A subclass that replaces any of these methods defines another posterior or another objective.
_DEFINING_METHODS = "forward", "draw", "kl", "keep_rates", "concentrations"

PriorLike: TypeAlias = tuple[ArrayLike | Tensor, ArrayLike | Tensor]


def _checked_prior(prior: PriorLike, max_depth: int) -> Prior:
    """Return plain numbers, which no later change to the user's tensors can affect."""
    prior = getattr(prior, "tolist", lambda: prior)()
    if not isinstance(prior, tuple | list) or len(prior) != 2:
        raise TypeError(
            f"prior must be a pair of positive numbers, or of {max_depth} such numbers each, got "
            f"{prior!r}"
        )
    parts = [part.tolist() if hasattr(part, "tolist") else part for part in prior]
    if not any(isinstance(part, tuple | list) for part in parts):
        return _checks.positive_pair("prior", parts)

    def by_stick(side: int) -> tuple[float, ...]:
        part = parts[side]
        values = part if isinstance(part, tuple | list) else [part] * max_depth
        if len(values) != max_depth:
            raise ValueError(
                f"prior[{side}] must have a value for each of the {max_depth} sticks, got "
                f"{len(values)}; pass one number to give them all the same"
            )
        return tuple(_checks.positive(f"prior[{side}][{k}]", v) for k, v in enumerate(values))

    return by_stick(0), by_stick(1)


def _first_stick(keep_rate: float) -> tuple[float, float]:
    """Return a and b. The later sticks are open, so every open layer has the first one's rate."""
    if keep_rate * _DROPOUT_CONCENTRATION > _DROPOUT_CONCENTRATION - 1:
        return _SETTLED_ODDS, 1.0
    return _DROPOUT_CONCENTRATION * keep_rate, _DROPOUT_CONCENTRATION * (1 - keep_rate)


def _as_logs(pairs: Sequence[tuple[float, float]], device: torch.device) -> Tensor:
    logs = [[*map(math.log, pair)] for pair in pairs]
    return torch.tensor(logs, dtype=torch.float32, device=device).T.contiguous()


@functools.lru_cache(maxsize=64)
def _prefix_logs(
    least: int, most: int, keep_rate: float, max_depth: int, device: torch.device
) -> Tensor:
    """Return ln a and ln b (2, K) of sticks that draw random prefixes.

    As a + b goes to 0, a stick is 1 with probability a / (a + b), and otherwise 0.
    """
    stops = [0 if k < least else 1 / max(most - k + 1, 1) for k in range(max_depth)]
    pairs = [
        (
            _BINARY_CONCENTRATION * max(1 - stop, _NEGLIGIBLE_CHANCE),
            _BINARY_CONCENTRATION * max(stop, _NEGLIGIBLE_CHANCE),
        )
        for stop in stops
    ]
    if least and keep_rate < 1:
        pairs[0] = _first_stick(keep_rate)
    return _as_logs(pairs, device)


@functools.lru_cache(maxsize=256)
def _settled_logs(
    depth: int, keep_rate: float, priors: tuple[tuple[float, float], ...], device: torch.device
) -> Tensor:
    opened = [_first_stick(keep_rate), *[_first_stick(1.0)] * depth][:depth]
    return _as_logs([*opened, (1.0, _SETTLED_ODDS), *priors[depth + 1 :]][: len(priors)], device)


def keep_rates(log_a: Tensor, log_b: Tensor, max_keep_rate: float) -> Tensor:
    means = torch.sigmoid(at_least_float32(log_a) - at_least_float32(log_b))
    return means.cumprod(0) * max_keep_rate


class Sticks(OldSticks, VariationalModule):
    """The posterior over a stack's structure: Beta(a_k, b_k) for each stick, learned as logarithms.

    Every adaptive stack has one as its `sticks`. For another posterior, subclass it, override
    `draw`, `keep_rates` and `kl`, and give the class to the stack as `sticks=`. `fit` and
    `DepthScheduler` search for the depth only with this class's own methods and one prior for all
    the sticks. Any other sticks learn from the ELBO alone.

    Args:
        width: The number of units in a layer, M.
        max_depth: The number of sticks, K.
        prior, temperature, start, start_depth, max_keep_rate: As in `AdaptiveDepthMLP`.

    Attributes:
        log_a: ln a of each stick, with shape (K,).
        log_b: ln b of each stick, likewise.
        prior: (α, β), as two numbers or two tuples. It can be assigned at any time, in any form
            that the argument takes.

    Examples:
        >>> sticks = fastsb.nn.AdaptiveDepthMLP(32, max_depth=3).sticks
        >>> sticks.prior = sticks.concentrations()  # The posterior becomes the next task's prior.
        >>> float(sticks.kl(1.0).detach()) < 1e-6
        True
    """

    _objective: tuple[float, float, int] = tuple(SticksObjective())  # type: ignore[assignment]
    # During a search, and while the sticks are held, training draws from these logs (2, K).
    _training_logs: Tensor | None = None
    _is_held = False

    def __init__(
        self,
        width: int,
        max_depth: int,
        *,
        prior: PriorLike = (1.1, 2.0),
        temperature: float = 0.1,
        start: tuple[float, float] = (8.0, 1.0),
        start_depth: int = 2,
        max_keep_rate: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.floating_dtype(dtype)
        self.width = _checks.integer("width", width, 0)
        self._add_parameters(
            torch.empty(_checks.integer("max_depth", max_depth), device=device, dtype=dtype)
        )
        self.prior = cast(Prior, prior)  # The assignment checks and converts the prior.
        self.temperature = _checks.positive("temperature", temperature)
        self.start = _checks.positive_pair("start", start)
        self.start_depth = _checks.integer("start_depth", start_depth, 0)
        self.max_keep_rate = _checks.positive("max_keep_rate", max_keep_rate)
        if self.max_keep_rate > 1:
            raise ValueError(f"max_keep_rate must be a probability, at most 1, got {max_keep_rate}")
        Sticks.reset_parameters(self)  # A subclass's own parameters do not exist yet.

    def _add_parameters(self, like: Tensor) -> None:
        self.log_a, self.log_b = nn.Parameter(like), nn.Parameter(torch.empty_like(like))

    def __setattr__(self, name: str, value: object) -> None:
        if name == "prior":
            value = _checked_prior(cast(PriorLike, value), len(self.log_a))
        super().__setattr__(name, cast(Tensor, value))

    def _priors_by_stick(self) -> tuple[tuple[float, float], ...]:
        count = len(self.log_a)
        alphas, betas = (v if isinstance(v, tuple) else (v,) * count for v in self.prior)
        return tuple(zip(alphas, betas, strict=True))

    @property
    def _has_one_prior(self) -> bool:
        return not isinstance(self.prior[0], tuple)

    @property
    def _is_searchable(self) -> bool:
        """Return whether a search may choose the depth.

        A search overwrites the logarithms and ignores the prior, so it leaves sticks of other kinds
        alone.
        """
        is_plain = all(keeps_method(self, Sticks, name) for name in _DEFINING_METHODS)
        if not (is_plain and self._has_one_prior) or is_parametrized(self):
            return False
        return self.log_a.requires_grad and self.log_b.requires_grad

    def reset_parameters(self) -> None:
        """Open only the first sticks. If all started open, the cost would grow with max_depth."""
        self._write(self._start_logs(self.start, self.start_depth))

    def _start_logs(self, start: tuple[float, float], depth: int) -> Tensor:
        pairs = [start if k < depth else prior for k, prior in enumerate(self._priors_by_stick())]
        return torch.tensor(pairs, dtype=torch.float64, device="cpu").log().T

    def _write(self, logs: Tensor) -> None:
        overwrite(self.log_a, logs[0])
        overwrite(self.log_b, logs[1])

    def distance_from_start(self) -> Tensor:
        """Return each stick's distance from its start (K,), as the larger change of ln a and
        ln b.
        """
        logs = torch.stack([self.log_a, self.log_b]).detach().cpu()
        return (logs - self._start_logs(self.start, self.start_depth)).abs().amax(0)

    def is_trained(self, least_change: float = 0.0) -> bool:
        """Return whether the sticks have learned.

        They have not at the start, during a first search, or if no logarithm has changed by
        `least_change`.
        """
        whole = unsharded(self)
        rounding = 8 * max(torch.finfo(self.log_a.dtype).eps, torch.finfo(torch.float32).eps)
        if self._training_logs is not None or self._stores_prefixes(whole.log_a):
            return False
        return bool(whole.distance_from_start().max() > max(rounding, least_change))

    def _train_on(self, logs: Tensor) -> None:
        if self._training_logs is None or self._training_logs.device != logs.device:
            self._training_logs = logs.clone()
        else:
            self._training_logs.copy_(logs)  # A fused or captured step reads the same memory.

    def draw_prefixes(self, least: int, most: int, keep_rate: float = 1.0) -> None:
        """Make each draw in training the first `least` to `most` layers, with equal chances."""
        self._train_on(_prefix_logs(least, most, keep_rate, len(self.log_a), self.log_a.device))

    def stop_prefixes(self) -> None:
        """Make training draw from the present parameters."""
        if self._is_held:
            self._train_on(at_least_float32(torch.stack([self.log_a, self.log_b]).detach()))
        else:
            vars(self).pop("_training_logs", None)

    def settle(self, depth: int, keep_rate: float = 1.0) -> None:
        """Give the first `depth` layers that keep rate, and the later ones all but none."""
        self._write(_settled_logs(depth, keep_rate, self._priors_by_stick(), self.log_a.device))

    def common_keep_rate(self) -> float | None:
        """Return the rate of the open layers before any cap, or None if they fade by degrees."""
        rates = (self.keep_rates() / self.max_keep_rate).tolist()[: self.depth()] or [1.0]
        return round(rates[0], 3) if rates[-1] >= _SAME_RATE * rates[0] else None

    def hold(self) -> None:
        """Freeze the sticks until `release`.

        Training then gives them no gradient, and they add no KL term.
        """
        self._is_held = True
        self.stop_prefixes()
        self.set_objective(kl_scale=0.0)

    def release(self) -> None:
        """Go back to the paper's objective, whatever a search has left."""
        vars(self).pop("_is_held", None)
        self.stop_prefixes()
        self.set_objective()

    def _logs(self) -> tuple[Tensor, Tensor]:
        """Return ln a and ln b of the distribution that a call draws from."""
        log_a: Tensor = self.log_a
        log_b: Tensor = self.log_b
        if not self.training or self._training_logs is None:
            return log_a, log_b
        prefix_a, prefix_b = self._training_logs.to(log_a.device)
        if self._is_held:
            return prefix_a, prefix_b
        # DistributedDataParallel expects the outputs to depend on every parameter.
        return prefix_a + (log_a - log_a.detach()), prefix_b + (log_b - log_b.detach())

    def open(self, depth: int) -> None:
        """Open the first `depth` sticks, and close the next."""
        logs = self._start_logs(_OPEN, depth)
        logs[1, depth : depth + 1] = math.log(self._priors_by_stick()[0][0] * _ODDS_AGAINST_CLOSED)
        self._write(logs)

    def objective(self) -> SticksObjective:
        return SticksObjective(*self._objective)

    def set_objective(self, **terms: float) -> None:
        """Set the terms of `kl`, which without `terms` are the paper's.

        They are kept as a plain tuple, so that a pickle names no private class.
        """
        self._objective = (*SticksObjective(**terms),)  # type: ignore[arg-type]

    def _as_masks(self) -> StickMasks:
        (log_a, log_b), terms = self._logs(), self.objective()
        return StickMasks(log_a, log_b, self.temperature, self.prior, terms, self.max_keep_rate)

    def concentrations(self) -> tuple[Tensor, Tensor]:
        """Return a and b, each of shape (K,) and in float32 at least."""
        return at_least_float32(self.log_a).exp(), at_least_float32(self.log_b).exp()

    def keep_rates(self) -> Tensor:
        """Return E[π_k] (K,), the product of the sticks' means a / (a + b) and `max_keep_rate`."""
        return keep_rates(self.log_a, self.log_b, self.max_keep_rate)

    def depth(self) -> int:
        """Return the number of layers whose keep rate is at least 5% of `max_keep_rate`."""
        return int((self.keep_rates() >= MIN_KEEP_RATE * self.max_keep_rate).sum())

    def kl(self, weight: float) -> Tensor:
        """Return `weight` times the KL divergence of all the sticks from their prior, a scalar."""
        if self._is_held:
            return at_least_float32(self.log_a.new_zeros(()))
        terms, logs = self.objective(), (self.log_a, self.log_b)
        if self._has_one_prior:
            kl = stick_kl(*logs, logs=True, prior=self.prior, weight=weight * terms.kl_scale)
        else:
            by_stick = kl_by_stick(at_least_float32(logs[0]), at_least_float32(logs[1]), self.prior)
            kl = weight * terms.kl_scale * by_stick.sum()
        if not terms.layer_cost:
            return kl
        return kl + weight * size_cost(at_least_float32(logs[0]), at_least_float32(logs[1]), terms)

    def _kl_batch_key(self) -> Hashable | None:
        terms, log_a = self.objective(), self.log_a
        is_plain = self._has_one_prior and keeps_method(self, Sticks, "kl")
        if terms.layer_cost or self._is_held or not is_plain:
            return None
        return Sticks, *self.prior, terms.kl_scale, log_a.device, log_a.dtype

    @classmethod
    def _batched_kl(cls, modules: Sequence[Self], weight: float) -> Tensor:
        log_a = torch.cat([sticks.log_a for sticks in modules])
        log_b = torch.cat([sticks.log_b for sticks in modules])
        weight *= modules[0].objective().kl_scale
        return stick_kl(log_a, log_b, logs=True, prior=modules[0].prior, weight=weight)

    def draw(self, num_samples: int, generator: torch.Generator | None) -> Tensor:
        """Return masks (num_samples, K, M), which are relaxed in training and 0 or 1 in eval().

        Args:
            num_samples: The number of structures.
            generator: The source of all the random numbers. None stands for torch's own.
        """
        return self._draw(*self._logs(), num_samples, generator)

    def _draw(
        self, log_a: Tensor, log_b: Tensor, num_samples: int, generator: torch.Generator | None
    ) -> Tensor:
        if (cap := self.max_keep_rate) < 1:
            log_a, log_b = capped_sticks(at_least_float32(log_a), at_least_float32(log_b), cap)
        masks = draw_structure(
            log_a,
            log_b,
            logs=True,
            width=self.width,
            samples=num_samples,
            temperature=self.temperature,
            hard=not self.training,
            differentiable=self.training,
            generator=generator,
        ).masks
        return masks[:, 1:] if cap < 1 else masks

    def forward(self, num_samples: int | None) -> Tensor:
        """Return the masks (S, K, M) of `draw`, or the expected ones for a plain call in eval()."""
        if uses_expectations(self, num_samples):
            return self.keep_rates().to(self.log_a.dtype)[None, :, None].expand(1, -1, self.width)
        samples = 1 if num_samples is None else _checks.integer("num_samples", num_samples)
        masks = self.draw(samples, generator := current_generator())
        _checks.floating("the result of draw", masks)
        expected = samples, len(self.log_a), self.width
        _checks.shape("the result of draw", masks, "(num_samples, K, M)", expected)
        if not self.training and is_logging_structures() and keeps_method(self, Sticks, "draw"):
            # FSDP2 frees the whole parameters after the call.
            logs = self.log_a.clone(), self.log_b.clone()
            log_structure(StructureDraw(self, masks, lambda: self._draw(*logs, samples, generator)))
        return masks.to(self.log_a.dtype)

    def extra_repr(self) -> str:
        cap = f", max_keep_rate={self.max_keep_rate}" * (self.max_keep_rate < 1)
        prior = self.prior if self._has_one_prior else "one for each stick"
        return f"prior={prior}, temperature={self.temperature}{cap}"


class SoftplusSticks(Sticks):
    """The sticks of the authors' code, in which a = softplus(raw_a) + 0.01, and likewise for b.

    A step on these parameters moves a large a far less than a step on its logarithm does. They
    learn from the ELBO alone, on the fused route. The arguments are those of `Sticks`.

    Examples:
        >>> net = fastsb.models.MLP(8, sticks=fastsb.nn.SoftplusSticks, start_depth=0)
        >>> net.stack.sticks.keep_rates()[:2].detach()
        tensor([0.3548, 0.1259])
    """

    _FLOOR = 0.01
    _is_searchable = False

    def _add_parameters(self, like: Tensor) -> None:
        self.raw_a, self.raw_b = nn.Parameter(like), nn.Parameter(torch.empty_like(like))

    @property
    def log_a(self) -> Tensor:  # type: ignore[override]
        return (F.softplus(self.raw_a) + self._FLOOR).log()

    @property
    def log_b(self) -> Tensor:  # type: ignore[override]
        return (F.softplus(self.raw_b) + self._FLOOR).log()

    def _write(self, logs: Tensor) -> None:
        excess = logs.exp() - self._FLOOR
        if not excess.min() > 0:
            raise ValueError(
                f"the start and the prior of SoftplusSticks must be above {self._FLOOR}, got "
                f"{float(logs.min().exp()):g}; use Sticks for smaller values"
            )
        raw = excess + torch.log(-torch.expm1(-excess))  # This inverts softplus without overflow.
        overwrite(self.raw_a, raw[0])
        overwrite(self.raw_b, raw[1])

    def _as_masks(self) -> StickMasks:
        options = self.temperature, self.prior, self.objective(), self.max_keep_rate
        return StickMasks(self.raw_a, self.raw_b, *options, softplus_floor=self._FLOOR)


SticksLike: TypeAlias = Sticks | Callable[..., Sticks]


def make_sticks(
    sticks: SticksLike,
    width: int,
    max_depth: int,
    *,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    **options: object,
) -> Sticks:
    """Return the sticks that a stack's arguments describe. An instance keeps its own options."""
    max_depth = _checks.integer("max_depth", max_depth)
    made: object = sticks
    if callable(sticks) and not isinstance(sticks, nn.Module):
        made = sticks(width, max_depth, device=device, dtype=dtype, **options)
    if not isinstance(made, Sticks):
        raise TypeError(
            f"sticks must be a subclass of fastsb.nn.Sticks or an instance of one, got "
            f"{type(made).__name__}; derive your class from it"
        )
    if (made.width, len(made.log_a)) != (width, max_depth):
        raise ValueError(
            f"sticks must have the stack's width {width} and max_depth {max_depth}, got "
            f"{made.width} and {len(made.log_a)}; give both the same sizes, or pass the class"
        )
    return made.to(device, dtype) if made is sticks else made
