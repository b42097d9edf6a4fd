"""Mixtures of distributions over classes, which keep only the average of their components."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from fastsb.functional import at_least_float32
from fastsb.nn import Inputs, SampledRows
from fastsb.training._positions import IGNORED
from fastsb.training._predictive import log_shares, rows_per_block, targets_like

_MANY_CLASSES = 32  # torch's softmax is slow along a last axis that is shorter than this.
_LEAST_PROBABILITY = 1e-30  # A smaller sum of probabilities may have lost terms to underflow.


class MixedClasses(NamedTuple):
    log_probs: Tensor  # (B, ..., classes)
    information: Tensor  # (B, ...)


def _mix_log_probs(log_probs: Tensor, log_weights: Tensor | None, axis: int) -> MixedClasses:
    """Mix the components along the first axis. The classes lie along `axis`, which is negative."""
    shares = log_shares(log_weights, log_probs)
    weighted = log_probs.exp() * shares.exp()
    mixed = weighted.sum(0)
    # The information is the mean KL from a component to the mixture, as entropies would cancel.
    if mixed.is_cpu and mixed.numel() and mixed.detach().min() > _LEAST_PROBABILITY:
        mixed = mixed.log()
        log_ratios = log_probs.clamp(min=torch.finfo(mixed.dtype).min) - mixed
    else:
        mixed = (log_probs + shares).logsumexp(0)
        log_ratios = torch.where(log_probs == -math.inf, 0, log_probs - mixed)
    information = (weighted * log_ratios).sum(0).sum(axis).clamp(min=0)
    return MixedClasses(mixed.movedim(axis, -1), information)


def _mix_logits(
    logits: Tensor, log_weights: Tensor | None, log_probs: Callable[[Tensor], Tensor], axis: int
) -> MixedClasses:
    """Mix logits (S, B, ...) in blocks of rows. `log_probs` puts the classes on `axis`."""
    blocks = logits.split(rows_per_block(len(logits) * math.prod(logits.shape[2:]), logits), 1)
    mixed = [_mix_log_probs(log_probs(at_least_float32(b)), log_weights, axis) for b in blocks]
    if len(logits) == 1:
        mixed = [block._replace(information=block.information * 0) for block in mixed]
    return MixedClasses(*(torch.cat(parts).to(logits.dtype) for parts in zip(*mixed, strict=True)))


def _combine(first: MixedClasses, second: MixedClasses, share: float) -> MixedClasses:
    """Return the mixture of two mixtures, of which the second has this share."""
    weights = first.log_probs.new_tensor([1 - share, share])
    both = _mix_log_probs(torch.stack([first.log_probs, second.log_probs]), weights.log(), -1)
    within = torch.lerp(first.information, second.information, share)
    return both._replace(information=both.information + within)


def mix_parts(
    sampled: SampledRows,
    mix: Callable[[Tensor, Tensor | None], MixedClasses],
    log_weights: Tensor | None,
) -> MixedClasses:
    """Reduce the logits with `mix` as they are made. With `log_weights`, a block is one part."""
    whole, start = None, 0
    for block in sampled.blocks:
        total, samples = None, 0
        for part in block:
            mixed = mix(part.components, part.log_weights() if log_weights is None else log_weights)
            samples += len(part.component_of)
            total = (
                mixed if total is None else _combine(total, mixed, len(part.component_of) / samples)
            )
        assert total is not None
        if whole is None:
            whole = MixedClasses(*(t.new_empty(sampled.rows, *t.shape[1:]) for t in total))
        for destination, values in zip(whole, total, strict=True):
            destination[start : start + len(values)] = values
        start += len(total.log_probs)
    assert whole is not None
    return whole


class CategoricalMixture(Categorical):
    """A `torch.distributions.Categorical`, with its `probs`, `log_prob` and `entropy()`."""

    _information: Tensor

    @staticmethod
    def _mix(logits: Tensor, log_weights: Tensor | None) -> MixedClasses:
        if logits.dim() > 3 or logits.shape[2] >= _MANY_CLASSES:
            return _mix_logits(logits, log_weights, lambda block: block.log_softmax(-1), -1)
        return _mix_logits(logits, log_weights, lambda block: block.mT.log_softmax(1), -2)

    @staticmethod
    def _scorer(logits: Tensor, y: Tensor) -> Callable[[float], Tensor]:
        """Return the log-likelihood of `y` under an even mixture of logits (S, B, classes), up to
        a constant, as a function of the temperature."""
        if bool((y == IGNORED).any()):
            logits, y = logits[:, y != IGNORED], y[y != IGNORED]
        rows = rows_per_block(len(logits) * logits.shape[2], logits)
        axis = 2 if logits.shape[2] >= _MANY_CLASSES else 1
        blocks = logits.split(rows, 1)
        labels = [part.expand(len(logits), -1).unsqueeze(axis) for part in y.split(rows)]

        def score(block: Tensor, labels: Tensor, temperature: float) -> Tensor:
            log_probs = (block.movedim(2, axis) / temperature).log_softmax(axis)
            return log_probs.gather(axis, labels).logsumexp(0).sum()

        return lambda temperature: torch.stack(
            [score(*pair, temperature) for pair in zip(blocks, labels, strict=True)]
        ).sum()

    @classmethod
    def _of_mixed(cls, mixed: MixedClasses) -> Self:
        result = cls(logits=mixed.log_probs, validate_args=False)
        result._information = mixed.information
        return result

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log probability of each label. That of -100 is 0, as it does not count."""
        is_ignored = value == IGNORED
        return super().log_prob(value.masked_fill(is_ignored, 0)).masked_fill(is_ignored, 0)

    def mutual_information(self) -> Tensor:
        """Return the part of each row's entropy (B,) that comes from the structures'
        disagreement.
        """
        return self._information


class BernoulliMixture(Bernoulli):
    """A `torch.distributions.Bernoulli` for each label: (B, labels), or (B,) for one."""

    _information: Tensor

    @staticmethod
    def _mix(logits: Tensor, log_weights: Tensor | None) -> MixedClasses:
        def log_probs(block: Tensor) -> Tensor:
            return F.logsigmoid(torch.stack([-block, block], 1))

        logits = logits.squeeze(2) if logits.dim() == 3 else logits
        return _mix_logits(logits, log_weights, log_probs, -logits.dim())

    @staticmethod
    def _scorer(logits: Tensor, y: Tensor) -> Callable[[float], Tensor]:
        """Do as `CategoricalMixture._scorer` does, for targets (B, labels) from 0 to 1."""
        rows = rows_per_block(len(logits) * logits.shape[2], logits)
        blocks = [*zip(logits.split(rows, 1), y.split(rows), strict=True)]

        def score(scaled: Tensor, y: Tensor) -> Tensor:
            on, off = F.logsigmoid(scaled).logsumexp(0), F.logsigmoid(-scaled).logsumexp(0)
            return torch.where(y == IGNORED, 0, y * on + (1 - y) * off).sum()

        return lambda temperature: torch.stack(
            [score(block / temperature, y) for block, y in blocks]
        ).sum()

    @classmethod
    def _of_mixed(cls, mixed: MixedClasses) -> Self:
        result = cls(logits=mixed.log_probs[..., 1] - mixed.log_probs[..., 0], validate_args=False)
        result._information = mixed.information
        return result

    def log_prob(self, value: Inputs) -> Tensor:
        y = targets_like(value, self.logits)
        return super().log_prob(y.clamp(min=0)).masked_fill(y == IGNORED, 0)

    def mutual_information(self) -> Tensor:
        """Return the part of each label's entropy that comes from the structures' disagreement."""
        return self._information
