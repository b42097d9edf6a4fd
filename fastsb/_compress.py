"""`compress`: the steps of `fastsb.compression`, measured on the file that `fastsb.io` writes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks, compression
from fastsb.compression import UNPRUNED, CompressedModel, LabelledRows, Measurements, lower
from fastsb.functional import without_autocast
from fastsb.io import UnknownLayerError, check_unpatched, deserialise, serialise, serialise_any
from fastsb.nn import find_variational, float_copy, warn_of_dead_layers


def _is_chain(model: nn.Module, x: Any) -> bool:
    """Whether it becomes plain layers that a file holds. If no file could hold the result, that
    fails now, not after the work."""
    try:
        whole = nn.Sequential(*lower(model, UNPRUNED))
        if isinstance(x, Tensor) and not find_variational(whole):
            serialise(whole)
            return True
    except (compression.NotAChainError, UnknownLayerError):
        pass
    serialise_any(model)
    return False


def _measured(model: nn.Module, original: nn.Module, rows: LabelledRows, threshold: float) -> Any:
    """The model as its file loads, with the report."""
    data, x, device = serialise_any(model), rows.x, rows.y.device
    unpruned: nn.Module
    if isinstance(model, CompressedModel):
        loaded: Any = deserialise(data)
        layers = compression.for_inference(lower(original, UNPRUNED), x[:1])
        unpruned = CompressedModel(x.shape[1:], layers).eval()
    else:
        loaded = deserialise(data, into=copy.deepcopy(original))
        unpruned = compression.lower_within(original, UNPRUNED)
    old, new = rows.score(original), rows.score(loaded.to(device))
    *slow, quick = compression.latencies([original.cpu(), unpruned.cpu(), loaded.cpu()], x)
    best = {size: min(times[size] for times in slow) for size in quick}
    weights, size = compression.count_weights(unpruned, nonzero=False), len(serialise_any(unpruned))
    before = Measurements(old.error, old.ece, weights=weights, bytes=size, latency=best)
    weights = compression.count_weights(loaded)
    after = Measurements(new.error, new.ece, weights=weights, bytes=len(data), latency=quick)
    kept = compression.describe_layers(loaded)
    loaded.report = compression.Report(before, after, kept, threshold)
    return loaded.to(device)


def _check_met(model: Any, limit: float, max_kept: float | None, tuned: bool) -> None:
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
    error = compression.BudgetError(message)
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
) -> Any:
    """A pruned float32 copy of `model`, with weights rounded to few bits. Print its `.report`.

    Layers that run one after another become a `CompressedModel`. Any other model keeps its class,
    with plain modules in place of fastsb's, and its file is loaded with `into`.

    Args:
        model: Any module with SB-LWTA layers or adaptive stacks. It is not changed.
        validation: (x, y) that the model was not trained on, with x as in `fit`: class numbers, or
            a regression's targets. They choose the threshold and check the budget.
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
    tuning = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    tuning["progress"] = _checks.progress(progress)
    weight = next(model.parameters(), torch.empty(0))
    with without_autocast(weight), torch.autocast("cpu", enabled=False):  # latency is the CPU's
        check_unpatched(model)
        original = float_copy(model)
        warn_of_dead_layers(original)
        rows = LabelledRows("validation", validation, original)
        training = None if train is None or not epochs else LabelledRows("train", train, original)
        if input_dropout and not (isinstance(rows.x, Tensor) and rows.x.is_floating_point()):
            raise ValueError(
                f"input_dropout={input_dropout:g} needs one floating-point tensor of inputs, got "
                "others; leave it out"
            )
        chain = _is_chain(original, rows.x)
        options = compression.PruningOptions(budget, tuning, max_kept, input_dropout, chain=chain)
        pruned = compression.prune_and_round(original, rows, training, options)
        result = _measured(pruned.model, original, rows, pruned.threshold)
    _check_met(result, pruned.limit, max_kept, tuned=training is not None)
    return result
