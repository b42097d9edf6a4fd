"""The smaller models that a model's scores lead to, one for each threshold."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor, nn

from fastsb import _structure
from fastsb._structure import affine_layers, for_inference, lower, lower_within
from fastsb.compression._gated_model import GatedModel
from fastsb.io import can_rebuild
from fastsb.models import CompressedModel
from fastsb.nn import UNPRUNED, Inputs, find_variational, take_rows

_CHECKED_ROWS = 33


def _filter_scores(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each bank of filters with a posterior, and each weight's probability of not being zero.

    Under even prior odds, the Savage-Dickey ratio gives odds of N(0; 0, 1) / N(0; μ, σ²). Competing
    filters share an index in the file, so they share their best score.
    """
    for layer in affine_layers(model):
        if (weight := cast(Tensor, layer.weight)).dim() > 2 and hasattr(layer, "variance"):
            variance, group = cast(Tensor, layer.variance), cast(int, layer.group)
            logits = (variance.log() + weight.square() / variance) / 2
            yield (
                weight,
                logits.unflatten(0, (-1, group)).amax(1).sigmoid().repeat_interleave(group, 0),
            )


def _is_chain(model: nn.Module, x: Inputs) -> bool:
    """Return whether plain layers in a row compute it, and a file can rebuild those."""
    if not isinstance(x, Tensor) or isinstance(model, GatedModel):
        return False
    with suppress(_structure.NotAChainError):
        whole = nn.Sequential(*lower(model, UNPRUNED))
        is_plain = not find_variational(whole) and not _structure.changing_hooks(model)
        return is_plain and can_rebuild(whole)
    return False


class Candidates:
    """A chain of layers becomes a `CompressedModel`, and any other model keeps its class.

    Args:
        model: A float32 model in eval(), with any `Prunable` modules.
        x: Some of its inputs, if there are any.

    Attributes:
        gateable_flops: The share that the groups can save, if the model is a user's own.
    """

    gateable_flops: float | None = None

    def __init__(self, model: nn.Module, x: Inputs, *, sparse_filters: bool = False) -> None:
        self._row = x[:1] if _is_chain(model, x) else None
        self.model = model if self._row is None else _structure.without_watchers(model)
        self._sparse_filters = sparse_filters
        if isinstance(model, GatedModel):
            self.gateable_flops = 1 - float(model.gates.flops(model.gates.least_kept()))

    def _chain(self, layers: list[nn.Module]) -> CompressedModel:
        return CompressedModel(cast(Tensor, self._row).shape[1:], layers).eval()

    @torch.no_grad()
    def at(self, threshold: float | None) -> nn.Module:
        """Return the model pruned at this threshold.

        Without a threshold, the result computes what the model does.
        """
        if self._row is None:
            small = lower_within(self.model, threshold)
        else:
            small = self._chain(_structure.shrink(lower(self.model, threshold), self._row))
        for weight, scores in _filter_scores(small) if self._sparse_filters and threshold else ():
            weight *= scores >= cast(float, threshold)
        return small

    def shapes_at(self, threshold: float | None) -> nn.Module:
        """Return a model of the same size as `at` does, whose weights may not be repaired."""
        return self.at(threshold)

    def distance(self, small: nn.Module) -> float | None:
        """Return how far a result is from the original, if there are rows without labels."""
        return None

    @functools.cached_property
    def unpruned(self) -> nn.Module:
        """Return the plain model that a pruned one is compared with."""
        if self._row is None:
            return lower_within(self.model, UNPRUNED)
        return self._chain(for_inference(lower(self.model, UNPRUNED), self._row))

    @property
    def original(self) -> nn.Module:
        """Return the model as its user had it."""
        return self.unpruned if isinstance(self.model, GatedModel) else self.model

    @torch.no_grad()
    def thresholds(self) -> list[float]:
        filters = _filter_scores(self.at(None)) if self._sparse_filters else ()
        scores = (
            score for _, filter_scores in filters for score in filter_scores.unique().tolist()
        )
        return sorted({*_structure.thresholds(self.model), *scores})

    def for_inference(self, small: nn.Module) -> nn.Module:
        if self._row is None:
            return small
        return self._chain(for_inference([*cast(CompressedModel, small).layers], self._row))

    def check(self, x: Inputs) -> None:
        """Raise TypeError unless the plain form computes what the model does."""
        name, x = type(self.original).__name__, take_rows(x, slice(_CHECKED_ROWS))
        try:
            got, expected = (_structure.outputs_of(m, x) for m in (self.at(None), self.model))
            gap = _structure.disagreement(got, expected)
        except AttributeError as error:
            raise TypeError(
                f"{name} must only call fastsb's layers, which become plain ones, and reads their "
                f"attributes ({error}); keep what it needs in attributes of its own"
            ) from error
        if gap and isinstance(self.model, GatedModel):
            raise TypeError(
                f"the {name} must compute the same without the units whose gates are closed, and "
                f"differs by {gap:g}; convert it with an example like these rows, or skip the "
                "modules whose forward pass depends on the data"
            )
        if gap:
            raise TypeError(
                f"{name} must compute the same with plain layers in place of fastsb's, and differs "
                f"by {gap:g}; it must not be random in eval()"
            )
