"""The three kinds of model that `compress` takes, and the smaller ones that thresholds leave."""

import functools
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from fastsb.compression._conversion import GatedModel
from fastsb.compression._lowering import UNPRUNED, lower, lower_within, thresholds
from fastsb.compression._plain import CompressedModel, affine_layers
from fastsb.compression._scoring import disagreement, predictions
from fastsb.compression._shrinking import for_inference, shrink
from fastsb.nn import Inputs, float_copy


def _filter_scores(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each convolution's weight that has a posterior, and the probability that it is not zero.

    Under even prior odds, the Savage-Dickey ratio gives odds of N(0; 0, 1) / N(0; μ, σ²). Competing
    filters share an index in the file, so they share their best score.
    """
    for layer in affine_layers(model):
        if layer.weight.dim() > 2 and hasattr(layer, "variance"):
            logits = (layer.variance.log() + layer.weight.square() / layer.variance) / 2
            shared = logits.unflatten(0, (-1, layer.group)).amax(1)
            yield layer.weight, shared.sigmoid().repeat_interleave(layer.group, 0)


class Pruner:
    """For a float32 model in eval(), of any graph. The results are of its own class."""

    def __init__(self, model: nn.Module, *, sparse_filters: bool = False) -> None:
        self.model, self._sparse_filters = model, sparse_filters

    def _lowered(self, threshold: float | None) -> nn.Module:
        return lower_within(self.model, threshold)

    @torch.no_grad()
    def pruned(self, threshold: float | None) -> nn.Module:
        """With None, it computes what the model does."""
        small = self._lowered(threshold)
        if self._sparse_filters and threshold:
            for weight, scores in _filter_scores(small):
                weight *= scores >= threshold
        return small

    @functools.cached_property
    def unpruned(self) -> nn.Module:
        """The predictor that a pruned model is compared with."""
        return lower_within(self.model, UNPRUNED)

    @property
    def original(self) -> nn.Module:
        """The model as its user had it."""
        return self.model

    @torch.no_grad()
    def thresholds(self) -> list[float]:
        filters = _filter_scores(self._lowered(None)) if self._sparse_filters else ()
        scores = (score for _, each in filters for score in each.unique().tolist())
        return sorted({*thresholds(self.model), *scores})

    def for_inference(self, small: nn.Module) -> nn.Module:
        return small

    def _mismatch(self, gap: float) -> str:
        return (
            f"{type(self.model).__name__} must compute the same with plain layers in place of "
            f"fastsb's, and differs by {gap:g}; it must not be random in eval()"
        )

    @torch.no_grad()
    def check(self, x: Inputs) -> None:
        try:
            gap = disagreement(predictions(self.pruned(None), x), predictions(self.model, x))
        except AttributeError as error:
            raise TypeError(
                f"{type(self.model).__name__} must only call fastsb's layers, which become plain "
                f"ones, and reads their attributes ({error}); keep what it needs in attributes of "
                "its own"
            ) from error
        if gap:
            raise TypeError(self._mismatch(gap))


class ChainPruner(Pruner):
    """For layers that run one after another, on rows like those of `x`."""

    def __init__(self, model: nn.Module, x: Tensor, *, sparse_filters: bool = False) -> None:
        super().__init__(model, sparse_filters=sparse_filters)
        self._row = x[:1]

    def _chain(self, layers: list[nn.Module]) -> CompressedModel:
        return CompressedModel(self._row.shape[1:], layers).eval()

    def _lowered(self, threshold: float | None) -> nn.Module:
        return self._chain(shrink(lower(self.model, threshold), self._row))

    @functools.cached_property
    def unpruned(self) -> nn.Module:
        return self._chain(for_inference(lower(self.model, UNPRUNED), self._row))

    def for_inference(self, small: nn.Module) -> nn.Module:
        return self._chain(for_inference([*cast(CompressedModel, small).layers], self._row))


class ConvertedPruner(Pruner):
    model: GatedModel

    def _lowered(self, threshold: float | None) -> nn.Module:
        return self.model._pruned(threshold)

    @functools.cached_property
    def unpruned(self) -> nn.Module:
        return float_copy(self.model._reference[0]).to(self.model.gates.scores.device)

    @property
    def original(self) -> nn.Module:
        return self.unpruned

    def thresholds(self) -> list[float]:
        """It has been trained without its closed units, so those never come back."""
        gates = self.model.gates
        return [each for each in gates.thresholds() if each >= gates.threshold]

    def _mismatch(self, gap: float) -> str:
        return (
            f"the {type(self.model.model).__name__} must compute the same without the units whose "
            f"gates are closed, and differs by {gap:g}; convert it with an example like these "
            "rows, or skip the modules whose forward pass depends on the data"
        )
