"""`compress`: the steps of `fastsb.compression`, measured on the file that `fastsb.io` writes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks, compression
from fastsb.compression import (
    UNPRUNED,
    CompressedModel,
    GatedModel,
    LabelledRows,
    Measurements,
    lower,
)
from fastsb.functional import without_autocast
from fastsb.io import UnknownLayerError, check_unpatched, deserialise, serialise, serialise_any
from fastsb.nn import find_variational, float_copy, unwrapped, warn_of_dead_layers

_LR = 2e-3


def _pruner(model: nn.Module, x: Any, sparse_filters: bool) -> compression.Pruner:
    """If no file could hold the result, that fails now, not after the work."""
    if isinstance(model, GatedModel):
        return compression.ConvertedPruner(model)
    try:
        whole = nn.Sequential(*lower(model, UNPRUNED))
        is_plain = not find_variational(whole) and not compression.changing_hooks(model)
        if isinstance(x, Tensor) and is_plain:
            serialise(whole)
            model = compression.without_watchers(model)
            return compression.ChainPruner(model, x, sparse_filters=sparse_filters)
    except (compression.NotAChainError, UnknownLayerError):
        pass
    serialise_any(model)
    return compression.Pruner(model, sparse_filters=sparse_filters)


def _measured(
    result: compression.PruningResult, pruner: compression.Pruner, rows: LabelledRows
) -> Any:
    """The model as its file loads, with the report."""
    model, threshold, _, old = result
    data, x, device = serialise_any(model), rows.x, rows.y.device
    unpruned, converted = pruner.unpruned, isinstance(pruner, compression.ConvertedPruner)
    into = None if isinstance(model, CompressedModel) else model if converted else pruner.model
    loaded = deserialise(data, into=copy.deepcopy(into))
    references, new = dict.fromkeys([pruner.original, unpruned]), rows.score(loaded.to(device))
    flops = [compression.count_flops(m, compression.flop_rows(x)) for m in (unpruned, loaded)]
    *slow, quick = compression.latencies([m.cpu() for m in (*references, loaded)], x)
    before = Measurements(
        old.error,
        old.ece,
        weights=compression.count_weights(unpruned, nonzero=False),
        bytes=len(serialise_any(unpruned)),
        latency={size: min(times[size] for times in slow) for size in quick},
        flops=flops[0],
    )
    weights = compression.count_weights(loaded)
    after = Measurements(
        new.error, new.ece, weights=weights, bytes=len(data), latency=quick, flops=flops[1]
    )
    kind = compression.PortableReport if converted else compression.Report
    loaded.report = kind(before, after, compression.describe_layers(loaded), threshold)
    return loaded.to(device)


def _check_met(
    model: Any, options: compression.PruningOptions, *, limit: float, remedy: str
) -> None:
    report, max_kept, max_flops = model.report, options.max_kept, options.max_flops
    form = ".4g" if report.before.ece is None else ".2%"
    if max_kept is not None and report.weights_kept > max_kept:
        cause = f"the highest threshold keeps {report.weights_kept:.2%} of the weights"
        message = f"max_kept={max_kept:g} cannot be met: {cause}; raise it"
    elif max_flops is not None and report.flops_kept > max_flops:
        cause = f"the highest threshold keeps {report.flops_kept:.2%} of the FLOPs"
        message = f"max_flops={max_flops:g} cannot be met: {cause}; raise it"
    elif report.after.error > limit:
        shares = " or max_kept" * bool(max_kept) + " or max_flops" * bool(max_flops)
        message = (
            f"the budget cannot be met: with {report.weights_kept:.2%} of the weights the "
            f"validation error is {report.after.error:{form}}, and the limit is {limit:{form}}; "
            f"raise budget{shares}, or {remedy}"
        )
    else:
        return
    error = compression.BudgetError(message)
    error.model = model
    raise error


def _check_converted(model: nn.Module) -> None:
    for path, part in model.named_modules():
        if isinstance(part, GatedModel) and path:
            raise TypeError(
                f"model must be what fastsb.convert returned, got a {type(model).__name__} that "
                f"holds it at {path}; convert the whole model, and skip the other parts"
            )
    if isinstance(model, GatedModel) and not model.gates.stage:
        raise ValueError(
            "a converted model must be trained before it is compressed, and its gates have seen "
            "no gradient; pass it to fit, or train it in train() mode in a loop of your own"
        )


def compress(
    model: nn.Module,
    validation: tuple[Any, Any],
    *,
    train: tuple[Any, Any] | None = None,
    budget: float | None = 0.002,
    max_kept: float | None = None,
    max_flops: float | None = None,
    sparse_filters: bool = False,
    epochs: int = 10,
    batch_size: int = 128,
    lr: float = _LR,
    input_dropout: float = 0.0,
    seed: int | None = None,
    progress: bool | None = None,
) -> Any:
    """A pruned float32 copy of `model`, with weights rounded to few bits. Print its `.report`.

    Layers that run one after another become a `CompressedModel`. Any other model keeps its class,
    with plain modules in place of fastsb's, and its file is loaded with `into`. A model from
    `fastsb.convert` becomes the user's own again, with smaller tensors and fewer blocks.

    Args:
        model: Any module with SB-LWTA layers or adaptive stacks, or a converted one. It is not
            changed.
        validation: (x, y) that the model was not trained on, with x as in `fit`: class numbers, or
            a regression's targets. They choose the threshold and check the budget.
        train: (x, y) to fine-tune on after pruning. The result is kept if it validates better. A
            converted classifier that has lost accuracy also learns from the original's logits.
        budget: How far the validation error may rise: 0.002 is 0.2 points of a classifier's error,
            or 0.2% of a regression's RMSE. None sets no limit, and prunes only what a share asks.
        max_kept: Keep at most this share of the weights, even if only fine-tuning can then meet
            the budget.
        max_flops: Prune to this share of the FLOPs and no further; by default, that of `convert`.
        sparse_filters: Also prune single weights of `LWTAConv2d`, by their signal-to-noise ratio.
            That makes the file smaller, and the model no faster.
        epochs, batch_size, lr, seed, progress: Of the fine-tuning, as in `fit`. A converted model
            with attention takes a twentieth of `lr`.
        input_dropout: The share of the inputs that fine-tuning drops at random.

    Raises:
        BudgetError: If the result misses `budget` or a share. Its `model` is that result.

    Examples:
        >>> x = torch.randn(500, 20)
        >>> small = fastsb.compress(fastsb.models.LeNet300(20, 2), (x, (x[:, 0] > 0).long()))
        >>> small.report.after.bytes < small.report.before.bytes
        True
    """
    _checks.module("model", model)
    budget = None if budget is None else _checks.number("budget", budget)
    epochs = _checks.integer("epochs", epochs, 0)
    input_dropout = _checks.number("input_dropout", input_dropout, 0.0, 1.0)
    max_kept, max_flops = _checks.share("max_kept", max_kept), _checks.share("max_flops", max_flops)
    _check_converted(model := unwrapped(model))
    if isinstance(model, GatedModel):
        lr = _checks.positive("lr", lr) * model.gates._fit_defaults["lr"] / _LR
        max_flops = max_flops or model.gates.max_flops
    tuning = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    tuning["progress"] = _checks.progress(progress)
    weight = next(model.parameters(), torch.empty(0))
    with without_autocast(weight), torch.autocast("cpu", enabled=False):  # latency is the CPU's
        plain = model._pruned(None) if isinstance(model, GatedModel) else model
        check_unpatched(plain, layers_only=True)
        original = float_copy(model)
        warn_of_dead_layers(original)
        rows = LabelledRows("validation", validation, original)
        training = None if train is None or not epochs else LabelledRows("train", train, original)
        if input_dropout and not (isinstance(rows.x, Tensor) and rows.x.is_floating_point()):
            raise ValueError(
                f"input_dropout={input_dropout:g} needs one floating-point tensor of inputs, got "
                "others; leave it out"
            )
        pruner = _pruner(original, rows.x, _checks.boolean("sparse_filters", sparse_filters))
        options = compression.PruningOptions(budget, tuning, max_kept, input_dropout, max_flops)
        pruned = compression.prune_and_round(pruner, rows, training, options)
        result = _measured(pruned, pruner, rows)
    remedy = "fine-tune for more epochs" if training else "pass training rows to fine-tune on"
    _check_met(result, options, limit=pruned.limit, remedy=remedy)
    return result
