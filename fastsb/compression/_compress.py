"""`compress`: its checks, and the order of its steps. See docs/how-it-works/pruning.md."""

import functools
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastsb import _checks
from fastsb._structure import plausible_rows
from fastsb._warnings import warn
from fastsb.compression._candidates import Candidates
from fastsb.compression._convert import LR
from fastsb.compression._gated_model import GatedModel
from fastsb.compression._judging import Judge, Metric
from fastsb.compression._pruning import Goal, prune
from fastsb.compression._reporting import BudgetError as BudgetError
from fastsb.compression._reporting import check_goal, with_report
from fastsb.compression._tuning import Tuning
from fastsb.functional import without_autocast
from fastsb.io import check_storable, check_unpatched
from fastsb.nn import Inputs, count_rows, float_copy, map_rows, unwrapped, warn_of_dead_layers
from fastsb.training import LabelledRows, Likelihood, UnknownTaskError, first_batch

_BUDGET, _RANDOM_ROWS = 0.002, 9


def _check_converted(model: nn.Module) -> None:
    for path, part in model.named_modules():
        if isinstance(part, GatedModel) and path:
            raise TypeError(
                f"model must be what fastsb.convert returned, got a {type(model).__name__} that "
                f"holds it at {path}; convert the whole model, and skip the other parts"
            )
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


def _meet_share(model: GatedModel, max_flops: float | None) -> None:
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
    gates.settle(max_flops or gates.max_flops)


def _inputs(model: nn.Module, sources: dict[str, Inputs], rows: int, *, any_form: bool) -> Inputs:
    """Return a batch of inputs from the first of the `sources` that has one, or None.

    With `any_form`, the validation data are for a metric, and need not be pairs.
    """
    for name, data in sources.items():
        if data is not None:
            with suppress(*(TypeError, ValueError) if any_form and name == "validation" else ()):
                return first_batch(name, data, model, rows)[0]
    return None


def compress(
    model: nn.Module,
    validation: Inputs = None,
    *,
    train: Inputs = None,
    likelihood: Likelihood | None = None,
    metric: Metric | None = None,
    budget: float | None = _BUDGET,
    max_kept: float | None = None,
    max_flops: float | None = None,
    round_weights: bool | None = None,
    sparse_filters: bool = False,
    timing: bool = True,
    epochs: int = 10,
    batch_size: int = 128,
    lr: float = LR,
    input_dropout: float = 0.0,
    seed: int | None = None,
    progress: bool | None = None,
) -> Inputs:
    """A smaller float32 copy of `model`. Print its `.report`.

    Layers that run one after another become a `CompressedModel`. Any other model keeps its class,
    with plain modules in place of fastsb's, and its file is loaded with `into`. A model from
    `fastsb.convert` becomes the user's own again, with smaller tensors and fewer blocks.

    Args:
        model: Any module with SB-LWTA layers or adaptive stacks, or a converted one. It is not
            changed.
        validation: Rows that the model was not trained on: (x, y), a Dataset or a DataLoader, as
            in `fit`. They choose the threshold and check the budget. Without them, only what is
            closed or beyond a share is removed.
        train: Such rows to fine-tune on after pruning. The result is kept if it validates better.
            A converted classifier that has lost accuracy also learns from the original's logits.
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
        round_weights: Whether to round the weights to few bits, which makes the file smaller and
            the model no faster. By default, those are rounded whose posterior gives a precision.
        sparse_filters: Also prune single weights of `LWTAConv2d`, by their signal-to-noise ratio.
            That too makes only the file smaller.
        timing: Whether the report times one row and one batch on the CPU.
        batch_size: Of the scoring, the timing and the fine-tuning. A DataLoader has its own.
        epochs, lr, seed, progress: Of the fine-tuning, as in `fit`. A converted model with
            attention takes a twentieth of `lr`.
        input_dropout: The share of the inputs that fine-tuning drops at random.

    Raises:
        BudgetError: If the result misses `budget` or a share. Its `model` is that result.
        ValueError: If an error is needed and the task is not known.

    Examples:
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
    epochs, batch_size = (
        _checks.integer("epochs", epochs, 0),
        _checks.integer("batch_size", batch_size),
    )
    lr, timing = _checks.positive("lr", lr), _checks.boolean("timing", timing)
    input_dropout = _checks.number("input_dropout", input_dropout, 0.0, 1.0)
    options = {"epochs": epochs, "seed": seed, "progress": _checks.progress(progress)}
    _check_scoring(validation, likelihood, metric, goal.budget)
    _check_converted(model := unwrapped(model))
    weight = next(model.parameters(), torch.empty(0))
    with without_autocast(weight), torch.autocast("cpu", enabled=False):  # The CPU is timed.
        if not isinstance(model, GatedModel):
            check_unpatched(model, layers_only=True)
            check_storable(model)
        model = float_copy(model)
        warn_of_dead_layers(model)
        sources = {"validation": validation, "train": train}
        counted = x = _inputs(model, sources, batch_size, any_form=metric is not None)
        if isinstance(model, GatedModel):
            _meet_share(model, goal.max_flops)
            goal = goal._replace(max_flops=goal.max_flops or model.gates.max_flops)
            lr *= model.gates._fit_defaults["lr"] / LR
            if model._example is not None:
                counted = map_rows(lambda tensor: tensor.to(weight.device), model._example)
        elif x is None and (counted := plausible_rows(model, _RANDOM_ROWS)) is not None:
            counted = counted.to(weight.device)
        x = counted if x is None else x
        if input_dropout and not (isinstance(x, Tensor) and x.is_floating_point()):
            raise ValueError(
                f"input_dropout={input_dropout:g} needs one floating-point tensor of inputs, got "
                "others; leave it out"
            )
        labelled = functools.partial(
            LabelledRows, model=model, likelihood=likelihood, batch_size=batch_size
        )
        rows = tuning = None
        if validation is not None and metric is None:
            # Without a budget or fine-tuning, the error would only be reported.
            with suppress(*(UnknownTaskError,) if goal.budget is None and train is None else ()):
                rows = labelled("validation", validation)
        if train is not None and epochs:
            options |= {"lr": lr} | (
                {} if isinstance(train, DataLoader) else {"batch_size": batch_size}
            )
            tuning = Tuning(labelled("train", train), options, input_dropout)
        candidates = Candidates(
            model, x, sparse_filters=_checks.boolean("sparse_filters", sparse_filters)
        )
        if x is not None:
            candidates.check(x)
        judge = Judge(
            candidates.original, x, rows, metric and (lambda each: metric(each, validation))
        )
        pruned = prune(candidates, judge, counted, goal, tuning)
        sizes = (1, count_rows(x)) if timing and x is not None else ()
        small = with_report(pruned, candidates, judge, counted, x, sizes)
    remedy = "fine-tune for more epochs" if tuning else "pass training rows to fine-tune on"
    check_goal(small, goal, limit=pruned.limit, remedy=remedy)
    return small
