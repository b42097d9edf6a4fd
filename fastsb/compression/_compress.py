"""From a trained model to a small one: threshold, shrink, fine-tune, round."""

import bisect
import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.compression import _floats
from fastsb.compression._lowering import UNPRUNED, lower, thresholds
from fastsb.compression._model_file import deserialise, serialise
from fastsb.compression._patches import check_unpatched
from fastsb.compression._plain import CompressedModel, affine_layers, set_format
from fastsb.compression._report import Measures, Report, describe_layers
from fastsb.compression._scoring import Rows, disagreement, latencies
from fastsb.compression._shrinking import for_inference, shrink
from fastsb.functional._common import without_autocast
from fastsb.nn._sticks import find_variational
from fastsb.nn._summary import warn_of_dead_layers
from fastsb.nn._user_models import float_copy
from fastsb.training import fit

_FIRST_PRECISION = 3  # of a layer with no posterior variance
_CHECKED_ROWS = 33
_ROUNDING_SHARE = 0.25  # of the budget


class BudgetError(ValueError):
    """No model met the budget. `model` is the nearest one, with its report."""

    model: CompressedModel


def _count(model: nn.Module, nonzero: bool = True) -> int:
    weights = [layer.weight for layer in affine_layers(model)]
    return sum(int(w.count_nonzero()) if nonzero else w.numel() for w in weights)


def _pruned(model: nn.Module, threshold: float | None, x: Tensor) -> CompressedModel:
    return CompressedModel(x.shape[1:], shrink(lower(model, threshold), x[:1])).eval()


@torch.no_grad()
def _check_lowering(model: nn.Module, x: Tensor) -> None:
    if gap := disagreement(_pruned(model, None, x)(x.clone()), model(x.clone())):
        raise TypeError(
            f"{type(model).__name__} must compute what its layers do one after another, and "
            f"differs from them by {gap:g}; write it as an nn.Sequential"
        )


def _threshold(model: nn.Module, rows: Rows, limit: float, most_weights: float) -> float:
    """The largest within the limit of error, or if more, the least within that of weights.

    Bisection takes the error to rise with the threshold, and ends on one that it has checked.
    """
    candidates = thresholds(model)

    def first(holds: Any, start: int) -> int:
        return bisect.bisect(
            candidates, False, start, key=lambda t: holds(_pruned(model, t, rows.x))
        )

    least = 0 if most_weights == math.inf else first(lambda m: _count(m) <= most_weights, 0)
    least = min(least, len(candidates) - 1)
    return candidates[first(lambda m: rows.score(m).error > limit, least + 1) - 1]


def _fine_tuned(
    model: CompressedModel, rows: Rows, dropout: float, rmse: float, options: dict[str, Any]
) -> CompressedModel:
    """A copy, trained with its pruned weights held at zero."""
    model = copy.deepcopy(model).requires_grad_()
    hooks = [w.register_hook((w != 0).mul) for w in (m.weight for m in affine_layers(model))]
    noisy = nn.Sequential(nn.Dropout(dropout), model)
    fit(noisy, rows.likelihood(rmse), rows.x, rows.y, num_samples=1, distributed=False, **options)
    for hook in hooks:
        hook.remove()
    return model


@torch.no_grad()
def _rounded(model: CompressedModel, extra: int) -> CompressedModel:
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


class Plan(NamedTuple):
    """The checked options of `compress`. `tuning` has those of `fit`."""

    budget: float
    max_kept: float | None
    input_dropout: float
    tuning: dict[str, Any]


class Reduced(NamedTuple):
    model: CompressedModel
    threshold: float
    limit: float  # the most validation error that the budget allows
    weights_before: int


def reduce(original: nn.Module, rows: Rows, training: Rows | None, plan: Plan) -> Reduced:
    """The steps of `compress` without its report, for a float32 model in eval()."""
    start = rows.score(original).error
    if not math.isfinite(start):
        raise ValueError("the model's outputs must be finite, and are not; train it again")
    allowed = plan.budget if rows.classes else plan.budget * start
    limit = start + allowed + 1e-6 * start  # sums in another order round otherwise

    whole = nn.Sequential(*lower(original, UNPRUNED))
    if nested := find_variational(whole):
        raise TypeError(
            f"fastsb's layers must not be inside an adaptive block, got {type(nested[0]).__name__} "
            "in one; save the model without compressing it"
        )
    serialise(whole)  # a layer that no file can hold fails now, not after the work
    _check_lowering(original, rows.x[:_CHECKED_ROWS])
    weights = _count(whole, nonzero=False)
    most_weights = math.inf if plan.max_kept is None else plan.max_kept * weights
    threshold = _threshold(original, rows, limit, most_weights)
    small = _pruned(original, threshold, rows.x)
    if training is not None:
        tuned = _fine_tuned(small, training, plan.input_dropout, start, plan.tuning)
        small = min(small, tuned, key=lambda candidate: rows.score(candidate)[:2])
    small = CompressedModel(small.row_shape, for_inference(list(small.layers), rows.x[:1])).eval()

    exact = rows.score(small).error
    enough = exact + _ROUNDING_SHARE * max(allowed, 0)
    enough = min(enough, limit) if exact <= limit else enough
    for extra in range(_floats.MOST_PRECISION + 1):
        if rows.score(rounded := _rounded(small, extra)).error <= enough:
            break
    return Reduced(rounded, threshold, limit, weights)


def _measured(
    model: CompressedModel, original: nn.Module, rows: Rows, threshold: float
) -> CompressedModel:
    """The model as its file loads, with the report."""
    data, x = serialise(model), rows.x
    loaded: Any = deserialise(data)
    unpruned = CompressedModel(x.shape[1:], for_inference(lower(original, UNPRUNED), x[:1])).eval()
    scores = rows.score(original), rows.score(loaded.to(x.device))
    *slow, quick = latencies([original.cpu(), unpruned.cpu(), loaded.cpu()], x)
    best = {size: min(times[size] for times in slow) for size in quick}
    sizes = _count(unpruned, nonzero=False), len(serialise(unpruned))
    before = Measures(scores[0].error, scores[0].ece, *sizes, best)
    after = Measures(scores[1].error, scores[1].ece, _count(loaded), len(data), quick)
    loaded.report = Report(before, after, describe_layers(loaded), threshold)
    return loaded.to(x.device)


def _check_met(model: CompressedModel, limit: float, max_kept: float | None, tuned: bool) -> None:
    report = model.report
    form = ".4g" if report.before.ece is None else ".2%"
    if max_kept is not None and report.weights_kept > max_kept:
        cause = f"the highest threshold keeps {report.weights_kept:.2%} of the weights"
        message = f"max_kept={max_kept:g} cannot be met: {cause}; raise it"
    elif report.after.error > limit:
        remedy = "fine-tune for more epochs" if tuned else "pass training rows to fine-tune on"
        message = (
            f"the budget cannot be met: with {report.weights_kept:.2%} of the weights the "
            f"validation error is {report.after.error:{form}}, and the limit is {limit:{form}}; "
            f"raise budget{' or max_kept' * (max_kept is not None)}, or {remedy}"
        )
    else:
        return
    error = BudgetError(message)
    error.model = model
    raise error


def compress(
    model: nn.Module,
    validation: tuple[Any, Any],
    *,
    train: tuple[Any, Any] | None = None,
    budget: float = 0.002,
    max_kept: float | None = None,
    epochs: int = 10,
    batch_size: int = 128,
    lr: float = 2e-3,
    input_dropout: float = 0.0,
    seed: int | None = None,
    progress: bool | None = None,
) -> CompressedModel:
    """A pruned float32 copy of `model`, with weights rounded to few bits. Print its `.report`.

    Args:
        model: Layers that run one after another: SB-LWTA layers, adaptive stacks and torch's own.
            It is not changed.
        validation: (x, y) that the model was not trained on: class numbers, or a regression's
            targets. They choose the threshold and check the budget.
        train: (x, y) to fine-tune on after pruning. The result is kept if it validates better.
        budget: How far the validation error may rise: 0.002 is 0.2 points of a classifier's error,
            or 0.2% of a regression's RMSE.
        max_kept: Keep at most this share of the weights, even if only fine-tuning can then meet
            the budget.
        epochs, batch_size, lr, seed, progress: Of the fine-tuning, as in `fit`.
        input_dropout: The share of the inputs that fine-tuning drops at random.

    Raises:
        BudgetError: If the result misses `budget` or `max_kept`. Its `model` is that result.
    """
    _checks.module("model", model)
    budget, epochs = _checks.number("budget", budget), _checks.integer("epochs", epochs, 0)
    input_dropout = _checks.number("input_dropout", input_dropout, 0.0, 1.0)
    if max_kept is not None and not 0 < _checks.number("max_kept", max_kept) <= 1:
        raise ValueError(f"max_kept must be a share above 0 and at most 1, got {max_kept}")
    progress = _checks.progress(progress)
    tuning = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    plan = Plan(budget, max_kept, input_dropout, tuning | {"progress": progress})
    weight = next(model.parameters(), torch.empty(0))
    with without_autocast(weight), torch.autocast("cpu", enabled=False):  # latency is the CPU's
        check_unpatched(model)
        original = float_copy(model)
        warn_of_dead_layers(original)
        rows = Rows("validation", validation, original)
        training = None if train is None or not epochs else Rows("train", train, original)
        rounded, threshold, limit, _ = reduce(original, rows, training, plan)
        result = _measured(rounded, original, rows, threshold)
    _check_met(result, limit, max_kept, training is not None)
    return result
