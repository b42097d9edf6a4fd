"""The stick-breaking posterior over a stack's depth and dropout, and its KL term."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._graph import keeps_method
from fastsb.functional import at_least_float32, draw_structure, stick_kl
from fastsb.kernels.arguments import SticksObjective
from fastsb.kernels.network import StickMasks
from fastsb.kernels.reference import capped_sticks, size_cost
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
# a + b of a stick that is all but surely 0 or 1, and the chance of what is meant not to happen.
_BINARY, _NEVER = 1e-4, 1e-9
# A settled stick is this many times as likely to keep a unit as to drop it, or the reverse.
_SETTLED_ODDS = 1e6
_DROPOUT_CONCENTRATION = 1e3  # This is a + b of the stick that holds a settled keep rate.
_SAME_RATE = 0.9  # Layers whose keep rates are within this factor count as having one.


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
    """(2, K). As a + b goes to 0, a stick is 1 with probability a / (a + b), and otherwise 0."""
    stops = [0 if k < least else 1 / max(most - k + 1, 1) for k in range(max_depth)]
    pairs = [(_BINARY * max(1 - stop, _NEVER), _BINARY * max(stop, _NEVER)) for stop in stops]
    if least and keep_rate < 1:
        pairs[0] = _first_stick(keep_rate)
    return _as_logs(pairs, device)


@functools.lru_cache(maxsize=256)
def _settled_logs(
    depth: int, keep_rate: float, prior: tuple[float, float], max_depth: int, device: torch.device
) -> Tensor:
    opened = [_first_stick(keep_rate), *[_first_stick(1.0)] * depth][:depth]
    return _as_logs([*opened, (1.0, _SETTLED_ODDS), *[prior] * max_depth][:max_depth], device)


def keep_rates(log_a: Tensor, log_b: Tensor, max_keep_rate: float) -> Tensor:
    means = torch.sigmoid(at_least_float32(log_a) - at_least_float32(log_b))
    return means.cumprod(0) * max_keep_rate


class Sticks(OldSticks, VariationalModule):
    """Beta(a_k, b_k) for each of `max_depth` sticks, learned as logarithms: a stack's `sticks`."""

    _objective: tuple[float, float, int] = tuple(SticksObjective())  # type: ignore[assignment]
    # During a search, and while the sticks are held, training draws from these logs (2, K).
    _training_logs: Tensor | None = None
    _is_held = False

    def __init__(
        self,
        width: int,
        max_depth: int,
        *,
        prior: tuple[float, float],
        temperature: float,
        start: tuple[float, float],
        start_depth: int,
        max_keep_rate: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.floating_dtype(dtype)
        self.width, max_depth = width, _checks.integer("max_depth", max_depth)
        self.prior = _checks.positive_pair("prior", prior)
        self.temperature = _checks.positive("temperature", temperature)
        self.start = _checks.positive_pair("start", start)
        self.start_depth = _checks.integer("start_depth", start_depth, 0)
        self.max_keep_rate = _checks.positive("max_keep_rate", max_keep_rate)
        if self.max_keep_rate > 1:
            raise ValueError(f"max_keep_rate must be a probability, at most 1, got {max_keep_rate}")
        self.log_a = nn.Parameter(torch.empty(max_depth, device=device, dtype=dtype))
        self.log_b = nn.Parameter(torch.empty(max_depth, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Only the first sticks start open: were all open, the cost would grow with max_depth."""
        self._write(self._start_logs(self.start, self.start_depth))

    def _start_logs(self, start: tuple[float, float], depth: int) -> Tensor:
        pairs = [start if k < depth else self.prior for k in range(len(self.log_a))]
        return torch.tensor(pairs, dtype=torch.float64, device="cpu").log().T

    def _write(self, logs: Tensor) -> None:
        overwrite(self.log_a, logs[0])
        overwrite(self.log_b, logs[1])

    def distance_from_start(self) -> Tensor:
        """(K,): the larger change of ln a and ln b."""
        logs = torch.stack([self.log_a, self.log_b]).detach().cpu()
        return (logs - self._start_logs(self.start, self.start_depth)).abs().amax(0)

    def is_trained(self, least_change: float = 0.0) -> bool:
        """Return False at the start, during a first search, and if no log has changed so much."""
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
        like = self.log_a
        self._write(_settled_logs(depth, keep_rate, self.prior, len(like), like.device))

    def common_keep_rate(self) -> float | None:
        """Return the rate of the open layers before any cap, or None if they fade by degrees."""
        rates = (self.keep_rates() / self.max_keep_rate).tolist()[: self.depth()] or [1.0]
        return round(rates[0], 3) if rates[-1] >= _SAME_RATE * rates[0] else None

    def hold(self) -> None:
        """Until `release`, training gives the sticks no gradient, and they add no KL term."""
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
        """The first `depth` sticks start open, and the next closed."""
        logs = self._start_logs(_OPEN, depth)
        logs[1, depth : depth + 1] = math.log(self.prior[0] * _ODDS_AGAINST_CLOSED)
        self._write(logs)

    def objective(self) -> SticksObjective:
        return SticksObjective(*self._objective)

    def set_objective(self, **terms: Any) -> None:
        """What `kl` returns; with no `terms`, the paper's. A pickle is to hold a plain tuple."""
        self._objective = (*SticksObjective(**terms),)

    def _as_masks(self) -> StickMasks:
        (log_a, log_b), terms = self._logs(), self.objective()
        return StickMasks(log_a, log_b, self.temperature, self.prior, terms, self.max_keep_rate)

    def concentrations(self) -> tuple[Tensor, Tensor]:
        """a and b, in float32 at least."""
        return at_least_float32(self.log_a).exp(), at_least_float32(self.log_b).exp()

    def keep_rates(self) -> Tensor:
        """E[π_k], the product of the sticks' means a / (a + b) and `max_keep_rate`."""
        return keep_rates(self.log_a, self.log_b, self.max_keep_rate)

    def depth(self) -> int:
        """The number of layers whose keep rate is at least 5% of `max_keep_rate`."""
        return int((self.keep_rates() >= MIN_KEEP_RATE * self.max_keep_rate).sum())

    def kl(self, weight: float) -> Tensor:
        if self._is_held:
            return at_least_float32(self.log_a.new_zeros(()))
        terms, logs = self.objective(), (self.log_a, self.log_b)
        kl = stick_kl(*logs, logs=True, prior=self.prior, weight=weight * terms.kl_scale)
        if not terms.layer_cost:
            return kl
        return kl + weight * size_cost(at_least_float32(logs[0]), at_least_float32(logs[1]), terms)

    def _kl_batch_key(self) -> Hashable | None:
        terms, log_a = self.objective(), self.log_a
        if terms.layer_cost or self._is_held or not keeps_method(self, Sticks, "kl"):
            return None
        return Sticks, *self.prior, terms.kl_scale, log_a.device, log_a.dtype

    @classmethod
    def _batched_kl(cls, modules: Sequence[Self], weight: float) -> Tensor:
        log_a = torch.cat([sticks.log_a for sticks in modules])
        log_b = torch.cat([sticks.log_b for sticks in modules])
        weight *= modules[0].objective().kl_scale
        return stick_kl(log_a, log_b, logs=True, prior=modules[0].prior, weight=weight)

    def forward(self, num_samples: int | None) -> Tensor:
        """Masks (S, K, M): relaxed in training; in eval() hard, or expected for a plain call."""
        if uses_expectations(self, num_samples):
            return self.keep_rates().to(self.log_a.dtype)[None, :, None].expand(1, -1, self.width)
        (log_a, log_b), cap = self._logs(), self.max_keep_rate
        if cap < 1:
            log_a, log_b = capped_sticks(at_least_float32(log_a), at_least_float32(log_b), cap)
        draw = functools.partial(
            draw_structure,
            logs=True,
            width=self.width,
            samples=1 if num_samples is None else num_samples,
            temperature=self.temperature,
            hard=not self.training,
            differentiable=self.training,
            generator=current_generator(),
        )
        masks = draw(log_a, log_b).masks
        if not self.training and is_logging_structures():
            logs = log_a.clone(), log_b.clone()  # FSDP2 frees the parameters after the call.
            log_structure(StructureDraw(self, masks, lambda: draw(*logs).masks))
        return (masks[:, 1:] if cap < 1 else masks).to(self.log_a.dtype)

    def extra_repr(self) -> str:
        cap = f", max_keep_rate={self.max_keep_rate}" * (self.max_keep_rate < 1)
        return f"prior={self.prior}, temperature={self.temperature}{cap}"
