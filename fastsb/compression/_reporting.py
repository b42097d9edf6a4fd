"""Measures the result of `compress` as its file loads, and checks it against what was asked."""

import copy
from typing import cast

from torch import nn

from fastsb._structure import count_flops, count_weights, flop_rows
from fastsb.compression._candidates import Candidates
from fastsb.compression._judging import Judge
from fastsb.compression._pruning import Goal, Pruned
from fastsb.io import (
    Measurements,
    PortableReport,
    Report,
    describe_layers,
    deserialise,
    latencies,
    serialise_any,
)
from fastsb.models import CompressedModel
from fastsb.nn import Inputs, count_rows
from fastsb.training import Score, likelihood_name, note_likelihood

_MOST_TIMED_FLOPS = 5e10  # One core takes about half a second for these.


class BudgetError(ValueError):
    """No model met the budget. `model` is the nearest one, with its report."""

    model: Inputs


def _measure(
    model: nn.Module, score: Score | None, size: int, x: Inputs, *, is_pruned: bool
) -> Measurements:
    error, _, ece = score or (None, None, None)
    flops = None if x is None else count_flops(model, flop_rows(x))
    return Measurements(error, ece, count_weights(model, nonzero=is_pruned), size, {}, flops)


def quick_batch(model: nn.Module, x: Inputs) -> int:
    """Return the rows of x, halved until a pass over them takes little work."""
    rows, per_row = count_rows(x), count_flops(model, flop_rows(x))
    while rows > 1 and rows * per_row > _MOST_TIMED_FLOPS:
        rows //= 2
    return rows


def with_report(
    pruned: Pruned,
    candidates: Candidates,
    judge: Judge,
    x: Inputs,
    timed: Inputs,
) -> nn.Module:
    """Return the pruned model with its report.

    The FLOPs are counted on rows of `x`. The batch `timed` and one row are timed, if given.
    """
    source, unpruned = candidates.model, candidates.unpruned
    is_converted, device = candidates.gateable_flops is not None, next(source.parameters()).device
    note_likelihood(pruned.model, likelihood_name(source))
    data, into = (
        serialise_any(pruned.model),
        pruned.model if is_converted else copy.deepcopy(source),
    )
    model = deserialise(data, into=None if isinstance(pruned.model, CompressedModel) else into)
    note_likelihood(model.to(device), likelihood_name(source))
    before = _measure(unpruned, pruned.before, len(serialise_any(unpruned)), x, is_pruned=False)
    after = _measure(model, judge.score(model), len(data), x, is_pruned=True)
    drift = judge.drift(model) if judge.has_other_outputs else None
    if timed is not None:
        sizes = 1, count_rows(timed)
        references = dict.fromkeys([candidates.original, unpruned])
        *slow, quick = latencies([m.cpu() for m in (*references, model)], timed, sizes)
        before.latency.update({size: min(times[size] for times in slow) for size in quick})
        after.latency.update(quick)
    gateable, distance = candidates.gateable_flops, candidates.distance(model)
    model.report = (PortableReport if is_converted else Report)(
        before,
        after,
        describe_layers(model),
        pruned.threshold,
        judge.error_name,
        gateable,
        drift,
        distance,
    )
    return model.to(device)


def check_goal(model: nn.Module, goal: Goal, *, limit: float, remedy: str) -> None:
    report, max_kept, max_flops = cast(Report, model.report), goal.max_kept, goal.max_flops
    form = ".2%" if report.error_name == "error" else ".4g"
    if max_kept is not None and report.weights_kept > max_kept:
        cause = f"the highest threshold keeps {report.weights_kept:.2%} of the weights"
        message = f"max_kept={max_kept:g} cannot be met: {cause}; raise it"
    elif max_flops is not None and (report.flops_kept or 0) > max_flops:
        cause = f"the highest threshold keeps {report.flops_kept:.2%} of the FLOPs"
        message = f"max_flops={max_flops:g} cannot be met: {cause}; raise it"
    elif report.after.error is not None and report.after.error > limit:
        shares = " or max_kept" * bool(max_kept) + " or max_flops" * bool(max_flops)
        message = (
            f"the budget cannot be met: with {report.weights_kept:.2%} of the weights the "
            f"validation error is {report.after.error:{form}}, and the limit is {limit:{form}}; "
            f"raise budget{shares}, or {remedy}"
        )
    else:
        return
    error = BudgetError(message)
    error.model = model
    raise error
