"""From a trained model to a small one: threshold, shrink, fine-tune, round."""

import bisect
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb.compression import _floats
from fastsb.compression._conversion import GatedModel
from fastsb.compression._flops import count_flops, flop_rows
from fastsb.compression._lowering import UNPRUNED, lower, lower_within, thresholds
from fastsb.compression._plain import CompressedModel, affine_layers, set_format
from fastsb.compression._scoring import LabelledRows, disagreement, predictions
from fastsb.compression._shrinking import for_inference, shrink
from fastsb.nn import Inputs, float_copy, take_rows
from fastsb.training import fit

Lowering = Callable[[float | None], nn.Module]  # from a threshold to the pruned model

_FIRST_PRECISION = 3  # of a layer with no posterior variance
_CHECKED_ROWS = 33
_ROUNDING_SHARE = 0.25  # of the budget
_ROUNDING_BUDGET = 0.002  # stands for the budget where there is none


def count_weights(model: nn.Module, nonzero: bool = True) -> int:
    weights = [layer.weight for layer in affine_layers(model)]
    return sum(int(w.count_nonzero()) if nonzero else w.numel() for w in weights)


def _pruned(model: nn.Module, threshold: float | None, x: Tensor) -> CompressedModel:
    return CompressedModel(x.shape[1:], shrink(lower(model, threshold), x[:1])).eval()


@torch.no_grad()
def _check_lowering(model: nn.Module, pruned: Lowering, x: Inputs) -> None:
    name = type(model).__name__
    if isinstance(model, GatedModel):
        if gap := disagreement(predictions(pruned(None), x), predictions(model, x)):
            raise TypeError(
                f"the {type(model.model).__name__} must compute the same without the units whose "
                f"gates are closed, and differs by {gap:g}; convert it with an example like these "
                "rows, or skip the modules whose forward pass depends on the data"
            )
        return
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


def _first(candidates: list[float], holds: Callable[[float], bool], start: int = 0) -> int:
    """Bisection takes it that what holds at one threshold holds at all higher ones."""
    return bisect.bisect(candidates, False, start, key=holds)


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

    budget: float | None
    tuning: dict[str, Any]
    max_kept: float | None = None
    input_dropout: float = 0.0
    chain: bool = True  # or else the result is of the model's own class
    max_flops: float | None = None


class PruningResult(NamedTuple):
    model: Any
    threshold: float
    limit: float  # the most validation error that the budget allows
    weights_before: int


def unpruned(model: nn.Module, x: Inputs, chain: bool) -> nn.Module:
    """The predictor that a pruned model is compared with. A chain's is for x's shape."""
    if isinstance(model, GatedModel):
        return float_copy(model._reference[0]).to(model.gates.scores.device)
    if chain:
        return CompressedModel(x.shape[1:], for_inference(lower(model, UNPRUNED), x[:1])).eval()
    return lower_within(model, UNPRUNED)


def _candidates(model: nn.Module) -> list[float]:
    """A converted model has been trained without its closed units, so those never come back."""
    if not isinstance(model, GatedModel):
        return thresholds(model)
    return [each for each in model.gates.thresholds() if each >= model.gates.threshold]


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
    original: nn.Module, rows: LabelledRows, training: LabelledRows | None, options: PruningOptions
) -> PruningResult:
    """The steps of `compress` without its report, for a float32 model in eval()."""
    start, whole = rows.score(original).error, unpruned(original, rows.x, options.chain)
    if not math.isfinite(start):
        raise ValueError("the model's outputs must be finite, and are not; train it again")
    if isinstance(original, GatedModel):
        start = min(start, rows.score(whole).error)
    budget = _ROUNDING_BUDGET if options.budget is None else options.budget
    allowed = budget if rows.classes else budget * start
    limit = start + allowed + 1e-6 * start  # sums in another order round otherwise
    limit = math.inf if options.budget is None else limit

    def pruned(threshold: float | None) -> nn.Module:
        if isinstance(original, GatedModel):
            return original._pruned(threshold)
        if options.chain:
            return _pruned(original, threshold, rows.x)
        return lower_within(original, threshold)

    _check_lowering(original, pruned, take_rows(rows.x, slice(_CHECKED_ROWS)))
    candidates, chosen = _candidates(original), 0
    if options.max_kept or options.max_flops:
        small_enough = _small_enough(whole, flop_rows(rows.x), options)
        chosen = min(_first(candidates, lambda t: small_enough(pruned(t))), len(candidates) - 1)
    if options.budget is not None and not options.max_flops:
        chosen = _first(candidates, lambda t: rows.score(pruned(t)).error > limit, chosen + 1) - 1
    small = pruned(threshold := candidates[chosen])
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
    return PruningResult(rounded, threshold, limit, count_weights(whole, nonzero=False))
