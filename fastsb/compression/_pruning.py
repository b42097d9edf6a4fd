"""From a trained model to a small one: threshold, shrink, fine-tune, round."""

import bisect
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb.compression import _floats
from fastsb.compression._lowering import UNPRUNED, lower, lower_within, thresholds
from fastsb.compression._plain import CompressedModel, affine_layers, set_format
from fastsb.compression._scoring import LabelledRows, disagreement, predictions
from fastsb.compression._shrinking import for_inference, shrink
from fastsb.nn import Inputs, take_rows
from fastsb.training import fit

Lowering = Callable[[float | None], nn.Module]  # from a threshold to the pruned model

_FIRST_PRECISION = 3  # of a layer with no posterior variance
_CHECKED_ROWS = 33
_ROUNDING_SHARE = 0.25  # of the budget


def count_weights(model: nn.Module, nonzero: bool = True) -> int:
    weights = [layer.weight for layer in affine_layers(model)]
    return sum(int(w.count_nonzero()) if nonzero else w.numel() for w in weights)


def _pruned(model: nn.Module, threshold: float | None, x: Tensor) -> CompressedModel:
    return CompressedModel(x.shape[1:], shrink(lower(model, threshold), x[:1])).eval()


@torch.no_grad()
def _check_lowering(model: nn.Module, pruned: Lowering, x: Inputs) -> None:
    name = type(model).__name__
    try:
        gap = disagreement(predictions(pruned(None), x), predictions(model, x))
    except AttributeError as error:
        raise TypeError(
            f"{name} must only call fastsb's layers, which become plain ones, and reads their "
            f"attributes ({error}); keep what it needs in attributes of its own"
        ) from error
    if gap:
        raise TypeError(
            f"{name} must compute the same with plain layers in place of fastsb's, and differs by "
            f"{gap:g}; it must not be random in eval()"
        )


def _threshold(
    candidates: list[float],
    pruned: Lowering,
    rows: LabelledRows,
    *,
    limit: float,
    most_weights: float,
) -> float:
    """The largest within the limit of error, or if more, the least within that of weights.

    Bisection takes the error to rise with the threshold, and ends on one that it has checked.
    """

    def first(holds: Any, start: int) -> int:
        return bisect.bisect(candidates, False, start, key=lambda t: holds(pruned(t)))

    least = 0 if most_weights == math.inf else first(lambda m: count_weights(m) <= most_weights, 0)
    least = min(least, len(candidates) - 1)
    return candidates[first(lambda m: rows.score(m).error > limit, least + 1) - 1]


def _fine_tuned(
    model: nn.Module, rows: LabelledRows, dropout: float, rmse: float, options: dict[str, Any]
) -> nn.Module:
    """A copy, trained with its pruned weights held at zero."""
    model = copy.deepcopy(model).requires_grad_()
    hooks = [w.register_hook((w != 0).mul) for w in (m.weight for m in affine_layers(model))]
    noisy = nn.Sequential(nn.Dropout(dropout), model) if isinstance(rows.x, Tensor) else model
    fit(noisy, rows.likelihood(rmse), rows.x, rows.y, num_samples=1, distributed=False, **options)
    for hook in hooks:
        hook.remove()
    return model


@torch.no_grad()
def _rounded(model: nn.Module, extra: int) -> nn.Module:
    """A copy with each layer in the format that its variance asks for, and `extra` more bits."""
    model = copy.deepcopy(model)
    layers: list[Any] = affine_layers(model)
    for layer in layers:
        weight, precision = layer.weight, _FIRST_PRECISION
        if hasattr(layer, "variance") and weight.any():
            precision = _floats.precision_for(float(layer.variance[weight != 0].mean()))
        precision = min(precision + extra, _floats.MOST_PRECISION)
        form = _floats.choose_format(weight, precision, getattr(layer, "group", 1))
        weight.copy_(_floats.quantise(weight, form))
        set_format(layer, form)
    return model


class PruningOptions(NamedTuple):
    """The checked options of `compress`. `tuning` has those of `fit`."""

    budget: float
    tuning: dict[str, Any]
    max_kept: float | None = None
    input_dropout: float = 0.0
    chain: bool = True  # or else the result is of the model's own class


class PruningResult(NamedTuple):
    model: Any
    threshold: float
    limit: float  # the most validation error that the budget allows
    weights_before: int


def prune_and_round(
    original: nn.Module, rows: LabelledRows, training: LabelledRows | None, options: PruningOptions
) -> PruningResult:
    """The steps of `compress` without its report, for a float32 model in eval()."""
    start = rows.score(original).error
    if not math.isfinite(start):
        raise ValueError("the model's outputs must be finite, and are not; train it again")
    allowed = options.budget if rows.classes else options.budget * start
    limit = start + allowed + 1e-6 * start  # sums in another order round otherwise

    def pruned(threshold: float | None) -> nn.Module:
        if options.chain:
            return _pruned(original, threshold, rows.x)
        return lower_within(original, threshold)

    whole = nn.Sequential(*lower(original, UNPRUNED)) if options.chain else pruned(UNPRUNED)
    _check_lowering(original, pruned, take_rows(rows.x, slice(_CHECKED_ROWS)))
    weights = count_weights(whole, nonzero=False)
    most = math.inf if options.max_kept is None else options.max_kept * weights
    threshold = _threshold(thresholds(original), pruned, rows, limit=limit, most_weights=most)
    small = pruned(threshold)
    if training is not None:
        tuned = _fine_tuned(small, training, options.input_dropout, start, options.tuning)
        small = min(small, tuned, key=lambda candidate: rows.score(candidate)[:2])
    if isinstance(small, CompressedModel):
        small = CompressedModel(small.row_shape, for_inference([*small.layers], rows.x[:1])).eval()

    exact = rows.score(small).error
    enough = exact + _ROUNDING_SHARE * max(allowed, 0)
    enough = min(enough, limit) if exact <= limit else enough
    for extra in range(_floats.MOST_PRECISION + 1):
        if rows.score(rounded := _rounded(small, extra)).error <= enough:
            break
    return PruningResult(rounded, threshold, limit, weights)
