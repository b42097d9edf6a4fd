"""From a trained model to a small one: threshold, shrink, fine-tune, round."""

import bisect
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fastsb.compression import _floats
from fastsb.compression._flops import count_flops, flop_rows
from fastsb.compression._plain import affine_layers, set_format
from fastsb.compression._pruners import ConvertedPruner, Pruner
from fastsb.compression._scoring import LabelledRows, Score
from fastsb.compression._tuning import fine_tuned
from fastsb.nn import Inputs, take_rows

_FIRST_PRECISION = 3  # of a layer with no posterior variance
_CHECKED_ROWS = 33
_ROUNDING_SHARE = 0.25  # of the budget
_ROUNDING_BUDGET = 0.002  # stands for the budget where there is none


def count_weights(model: nn.Module, nonzero: bool = True) -> int:
    weights = [layer.weight for layer in affine_layers(model)]
    return sum(int(w.count_nonzero()) if nonzero else w.numel() for w in weights)


def _first(candidates: list[float], holds: Callable[[float], bool], start: int = 0) -> int:
    """Bisection takes it that what holds at one threshold holds at all higher ones."""
    return bisect.bisect(candidates, False, start, key=holds)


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

    budget: float | None
    tuning: dict[str, Any]
    max_kept: float | None = None
    input_dropout: float = 0.0
    max_flops: float | None = None


class PruningResult(NamedTuple):
    model: Any
    threshold: float
    limit: float  # the most validation error that the budget allows
    before: Score  # of the original


def _small_enough(
    whole: nn.Module, x: Inputs, options: PruningOptions
) -> Callable[[nn.Module], bool]:
    weights, flops = options.max_kept, options.max_flops
    weights = weights and weights * count_weights(whole, nonzero=False)
    flops = flops and flops * count_flops(whole, x)
    return lambda model: (
        (not weights or count_weights(model) <= weights)
        and (not flops or count_flops(model, x) <= flops)
    )


def prune_and_round(
    pruner: Pruner, rows: LabelledRows, training: LabelledRows | None, options: PruningOptions
) -> PruningResult:
    """The steps of `compress` without its report."""
    converted, pruned = isinstance(pruner, ConvertedPruner), pruner.pruned
    start = (before := rows.score(pruner.model)).error
    if not math.isfinite(start):
        raise ValueError("the model's outputs must be finite, and are not; train it again")
    if converted:
        start = min(start, (before := rows.score(pruner.original)).error)
    budget = _ROUNDING_BUDGET if options.budget is None else options.budget
    allowed = budget if rows.classes else budget * start
    limit = start + allowed + 1e-6 * start  # sums in another order round otherwise
    limit = math.inf if options.budget is None else limit

    pruner.check(take_rows(rows.x, slice(_CHECKED_ROWS)))
    candidates, chosen = pruner.thresholds(), 0
    if options.max_kept or options.max_flops:
        small_enough = _small_enough(pruner.unpruned, flop_rows(rows.x), options)
        chosen = min(_first(candidates, lambda t: small_enough(pruned(t))), len(candidates) - 1)
    if options.budget is not None and not options.max_flops:
        chosen = _first(candidates, lambda t: rows.score(pruned(t)).error > limit, chosen + 1) - 1
    small = pruned(threshold := candidates[chosen])
    if training is not None:
        untuned = rows.score(small)
        # A model that was converted and then trained for another task has nothing to teach.
        teaches = converted and rows.classes and before.error < untuned.error
        tuned = fine_tuned(
            small,
            training,
            rmse=start,
            teacher_logits=training.outputs(pruner.original) if teaches else None,
            input_dropout=options.input_dropout,
            **options.tuning,
        )
        small = tuned if rows.score(tuned)[:2] < untuned[:2] else small
    small = pruner.for_inference(small)

    exact = rows.score(small).error
    enough = exact + _ROUNDING_SHARE * max(allowed, 0)
    enough = min(enough, limit) if exact <= limit else enough
    for extra in range(_floats.MOST_PRECISION + 1):
        if rows.score(rounded := _rounded(small, extra)).error <= enough:
            break
    return PruningResult(rounded, threshold, limit, before)
