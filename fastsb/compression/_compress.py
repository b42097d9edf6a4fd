"""`compress`: its checks, and the order of its steps. See docs/how-it-works/pruning.md."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastsb import _checks
from fastsb._structure import plausible_rows
from fastsb._warnings import warn
from fastsb.compression._calibrated import CalibratedCandidates
from fastsb.compression._candidates import Candidates
from fastsb.compression._convert import LR, default_lr
from fastsb.compression._finding import check_convertible
from fastsb.compression._gated_model import GatedModel
from fastsb.compression._judging import Judge, Metric
from fastsb.compression._pruning import Goal, prune
from fastsb.compression._reporting import BudgetError as BudgetError
from fastsb.compression._reporting import check_goal, quick_batch, with_report
from fastsb.compression._tuning import Tuning
from fastsb.functional import without_autocast
from fastsb.io import Report, check_storable, check_unpatched
from fastsb.nn import (
    UNPRUNED,
    Inputs,
    float_copy,
    map_rows,
    take_rows,
    unwrapped,
    warn_of_dead_layers,
)
from fastsb.training import LabelledRows, Likelihood, UnknownTaskError, first_batch

_BUDGET, _EPOCHS, _BATCH_SIZE, _RANDOM_ROWS = 0.002, 10, 128, 9


def _check_model(model: nn.Module, *, is_calibrated: bool) -> None:
    for path, part in model.named_modules():
        if isinstance(part, GatedModel) and path:
            raise TypeError(
                f"model must be what fastsb.convert returned, got a {type(model).__name__} that "
                f"holds it at {path}; convert the whole model, and skip the other parts"
            )
    if is_calibrated:
        check_convertible(model)
    elif not isinstance(model, GatedModel):
        check_unpatched(model, layers_only=True)
    check_storable(model)
    if isinstance(model, GatedModel) and not model.gates.steps:
        raise ValueError(
            "a converted model must be trained before it is compressed, and its gates have seen "
            "no gradient; pass it to fit, or train it in train() mode in a loop of your own"
        )


def _check_scoring(
    validation: Inputs, likelihood: Likelihood | None, metric: Metric | None, budget: float | None
) -> None:
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be a fastsb.training.Likelihood, got {likelihood!r}; pass a function "
            "as metric="
        )
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function error(model, validation), got {metric!r}")
    if validation is None and metric is None and budget not in (None, _BUDGET):
        raise ValueError(f"budget={budget:g} needs rows to measure the error on; pass validation")


def _check_calibration(
    calibration: Inputs, goal: Goal, speedup: float | None, *, uniform: bool, has_error: bool
) -> None:
    if calibration is None and (speedup is not None or uniform):
        raise ValueError(
            f"{'uniform=True' if uniform else 'speedup'} needs a trained model and inputs to refit "
            "it on; pass calibration"
        )
    if speedup is not None and (goal.max_flops or goal.max_kept):
        raise ValueError("speedup takes the place of max_flops and max_kept; pass only one of them")
    has_budget = has_error and goal.budget is not None
    if calibration is not None and not (speedup or goal.max_flops or goal.max_kept or has_budget):
        raise ValueError(
            "calibration needs a size to aim at, got none; pass max_flops, speedup, or a budget "
            "with validation rows"
        )


def _check_input_dropout(input_dropout: float, x: Inputs) -> None:
    if input_dropout and not (isinstance(x, Tensor) and x.is_floating_point()):
        raise ValueError(
            f"input_dropout={input_dropout:g} needs one floating-point tensor of inputs, got "
            "others; leave it out"
        )


def _example(model: nn.Module, x: Inputs) -> Inputs:
    """Return the rows to count FLOPs on: those that `convert` had, or x, or else random ones."""
    example = model._example if isinstance(model, GatedModel) else None
    if example is None and (x is not None or isinstance(model, GatedModel)):
        return x
    example = plausible_rows(model, _RANDOM_ROWS) if example is None else example
    return map_rows(lambda tensor: tensor.to(next(model.parameters()).device), example)


def _meet_share(model: GatedModel, max_flops: float | None) -> float | None:
    """Close more gates if the run has ended early, or if a smaller share is asked for now."""
    gates = model.gates
    if (
        max_flops is not None
        and max_flops > (gates.max_flops or 1)
        and gates.flops_kept() < max_flops
    ):
        warn(
            f"max_flops={max_flops:g} is more than the {gates.flops_kept():.3g} that the model was "
            "trained with, and closed units do not come back; pass that share to convert"
        )
    gates.settle(share := max_flops or gates.max_flops)
    return share


def _inputs(model: nn.Module, sources: dict[str, Inputs], rows: int, *, any_form: bool) -> Inputs:
    """Return a batch of inputs from the first of the `sources` that has one, or None.

    With `any_form`, the validation data are for a metric, and need not be pairs.
    """
    for name, data in sources.items():
        if data is not None:
            with suppress(*(TypeError, ValueError) if any_form and name == "validation" else ()):
                return first_batch(name, data, model, rows)[0]
    return None


def _or_refitted(
    gated: GatedModel,
    train: LabelledRows,
    judge: Judge,
    progress: bool | str | None,
    small: nn.Module,
    threshold: float | None,
) -> nn.Module:
    """Return the original, refitted with the units that the gates keep, if it validates better."""
    gates, original = gated.gates, gated._plain_module(UNPRUNED)
    chosen = dict(zip(gates.groups, gates.by_group(gates.kept(threshold)), strict=True))
    try:
        calibrated = CalibratedCandidates(
            original, train.data[0], batch_size=_BATCH_SIZE, uniform=False, progress=progress
        )
        with closing(calibrated):
            refitted = calibrated.keeping(chosen)
    except ValueError:  # The rows may be too few, or the original may have been untrained.
        return small
    return min(small, small if refitted is None else refitted, key=judge.error)


def compress(
    model: nn.Module,
    validation: Inputs = None,
    *,
    calibration: Inputs = None,
    train: Inputs = None,
    likelihood: Likelihood | None = None,
    metric: Metric | None = None,
    budget: float | None = _BUDGET,
    max_kept: float | None = None,
    max_flops: float | None = None,
    speedup: float | None = None,
    uniform: bool = False,
    round_weights: bool | None = None,
    sparse_filters: bool = False,
    timing: bool = True,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float = LR,
    input_dropout: float = 0.0,
    seed: int | None = None,
    progress: bool | str | None = None,
) -> Inputs:
    """A smaller float32 copy of `model`. Print its `.report`.

    With `calibration` it takes any trained model, and needs no labels or training. It removes the
    channels, heads and blocks that matter least to the outputs, and refits the weights that are
    left. The result is of your own class, as is that of a model from `fastsb.convert`.

    In a model with fastsb's layers, plain modules take their place. If they run one after another,
    the result is a `CompressedModel`. The file of any other result is loaded with `into`.

    Args:
        model: Any trained module with `calibration`, and else one that is converted or has SB-LWTA
            layers or adaptive stacks. It is not changed.
        validation: Rows that the model was not trained on: (x, y), a Dataset or a DataLoader, as
            in `fit`. They choose the threshold and check the budget. Without them, only what is
            closed or beyond a share is removed.
        calibration: A few hundred or thousand typical inputs, as `x` in `fit`, or a Dataset or a
            DataLoader of them. Up to 16,384 rows are used, and a tenth of them only for the
            report's `distance`. Positions that a mask marks as padding do not count.
        train: Labelled rows to fine-tune on. The result is kept if it validates better.
            A converted model starts from a refit of the original if that validates better, and a
            classifier that has lost accuracy also learns from the original's logits.
        likelihood: It gives the error: the share of wrong classes or labels, the RMSE, or for a
            likelihood of your own its loss. By default it is the one that `fit` trained the model
            with, or else the only one that suits the outputs and the targets.
        metric: A function `error(model, validation)` to use instead. Lower is better.
        budget: How far the validation error may rise: 0.002 is 0.2 points of a classifier's error,
            0.2% of an RMSE, or 0.002 of a loss or a metric. The model's other outputs may then
            move by that share of their variance. None sets no limit, and prunes only what a share
            asks.
        max_kept: Keep at most this share of the weights, even if only fine-tuning can then meet
            the budget.
        max_flops: Keep at most this share of the FLOPs, and prune no further to use up the budget.
            By default it is that of `convert`.
        speedup: With `calibration`, make the model so many times as fast in place of a share. It
            is measured in PyTorch on the CPU, on one batch of the calibration rows.
        uniform: With `calibration`, give a Hugging Face model's layers sizes that its config can
            describe, and update that. The result's `save_pretrained` then works.
        round_weights: Whether to round the weights to few bits, which makes the file smaller and
            the model no faster. By default, those are rounded whose posterior gives a precision.
        sparse_filters: Also prune single weights of `LWTAConv2d`, by their signal-to-noise ratio.
            That too makes only the file smaller.
        timing: Whether the report times one row and one batch on the CPU.
        batch_size: Of the scoring, the timing and the fine-tuning. A DataLoader has its own. By
            default it is 128, and a slow model is timed on fewer rows.
        epochs: Of the fine-tuning on `train`, by default 10. With `calibration` alone it is 0, and
            any more train the result to give the original's outputs and hidden states.
        lr, seed, progress: As in `fit`. A trained model with attention takes a twentieth of `lr`,
            and any other a tenth while it is distilled without labels.
        input_dropout: The share of the inputs that fine-tuning drops at random.

    Raises:
        BudgetError: If the result misses `budget` or a share. Its `model` is that result.
        ValueError: If an error is needed and the task is not known.

    Examples:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
        >>> fastsb.compress(model, calibration=torch.randn(500, 20), max_flops=0.5)[0].out_features
        32
        >>> x = torch.randn(500, 20)
        >>> small = fastsb.compress(fastsb.models.LeNet300(20, 2), (x, (x[:, 0] > 0).long()))
        >>> small.report.after.bytes < small.report.before.bytes
        True
    """
    _checks.module("model", model)
    goal = Goal(
        None if budget is None else _checks.number("budget", budget),
        _checks.share("max_kept", max_kept),
        _checks.share("max_flops", max_flops),
        None if round_weights is None else _checks.boolean("round_weights", round_weights),
    )
    speedup = None if speedup is None else _checks.number("speedup", speedup, 1.0)
    uniform, timing = _checks.boolean("uniform", uniform), _checks.boolean("timing", timing)
    sparse_filters = _checks.boolean("sparse_filters", sparse_filters)
    epochs = (
        _EPOCHS * (train is not None) if epochs is None else _checks.integer("epochs", epochs, 0)
    )
    is_users_batch = batch_size is not None or isinstance(
        validation if calibration is None else calibration, DataLoader
    )
    batch_size = _BATCH_SIZE if batch_size is None else _checks.integer("batch_size", batch_size)
    lr = _checks.positive("lr", lr)
    input_dropout = _checks.number("input_dropout", input_dropout, 0.0, 1.0)
    progress, has_error = _checks.progress(progress), validation is not None or metric is not None
    _check_scoring(validation, likelihood, metric, goal.budget)
    _check_calibration(calibration, goal, speedup, uniform=uniform, has_error=has_error)
    _check_model(model := unwrapped(model), is_calibrated=calibration is not None)
    with ExitStack() as context:
        context.enter_context(without_autocast(next(model.parameters(), torch.empty(0))))
        context.enter_context(torch.autocast("cpu", enabled=False))  # The CPU is timed.
        context.enter_context(torch.inference_mode(False))
        warn_of_dead_layers(model := float_copy(model))
        calibrated = None
        if calibration is None:
            sources = {"validation": validation, "train": train}
            x = _inputs(model, sources, batch_size, any_form=metric is not None)
            if isinstance(model, GatedModel):
                goal = goal._replace(max_flops=_meet_share(model, goal.max_flops))
                lr *= model.gates._fit_defaults["lr"] / LR
            example = _example(model, x)
            x = example if x is None else x
        else:
            calibrated = CalibratedCandidates(
                model, calibration, batch_size=batch_size, uniform=uniform, progress=progress
            )
            context.callback(calibrated.close)
            x, example = calibrated.x, calibrated.example
            lr *= default_lr(calibrated.structure) / LR
        _check_input_dropout(input_dropout, x)
        labelled = functools.partial(
            LabelledRows, model=model, likelihood=likelihood, batch_size=batch_size
        )
        rows = tuning = None
        if validation is not None and metric is None:
            # Without a budget or fine-tuning, the error would only be reported.
            with suppress(*(UnknownTaskError,) if goal.budget is None and train is None else ()):
                rows = labelled("validation", validation)
        options = {"epochs": epochs, "lr": lr, "seed": seed, "progress": progress}
        if train is not None and epochs:
            options |= {} if isinstance(train, DataLoader) else {"batch_size": batch_size}
            tuning = Tuning(labelled("train", train), options, input_dropout)
        candidates = calibrated or Candidates(model, x, sparse_filters=sparse_filters)
        if x is not None and not calibrated:
            candidates.check(x)
        error = None if metric is None else lambda candidate: metric(candidate, validation)
        judge = Judge(candidates.original, x, rows, error, watches_others=not calibrated)
        timed = x
        if x is not None and not is_users_batch and (timing or speedup):
            timed = take_rows(x, slice(quick_batch(candidates.original, x)))
        if calibrated:
            goal = goal._replace(max_flops=calibrated.prepare(goal.max_flops, speedup, timed))
        improve: Callable[[nn.Module, float | None], nn.Module] | None = None
        if calibrated and epochs and not tuning:
            improve = functools.partial(
                calibrated.distilled, options=options, batch_size=batch_size
            )
        elif isinstance(model, GatedModel) and tuning and judge.error_name:
            improve = functools.partial(_or_refitted, model, tuning.rows, judge, progress)
        pruned = prune(candidates, judge, example, goal, tuning, improve)
        small = with_report(pruned, candidates, judge, example, timed if timing else None)
        if calibrated:
            calibrated.warn_of_overfitting(small, cast(Report, small.report).distance or 0)
    remedy = "fine-tune for more epochs" if epochs else "pass training rows to fine-tune on"
    check_goal(
        small,
        goal,
        limit=pruned.limit,
        remedy="pass epochs" if calibrated and not epochs else remedy,
    )
    return small
