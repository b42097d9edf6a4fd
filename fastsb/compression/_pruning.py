"""The steps from a model with scores to a small one: choose, remove, repair and round."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from fastsb._structure import count_flops, count_weights, flop_rows
from fastsb.compression._candidates import Candidates
from fastsb.compression._judging import Judge
from fastsb.compression._rounding import layers_to_round, rounded
from fastsb.compression._tuning import Tuning, fine_tuned
from fastsb.io import MOST_PRECISION
from fastsb.nn import Inputs
from fastsb.training import Score

_ROUNDING_SHARE = 0.25  # Rounding may use this much of the budget.
_USUAL_BUDGET = 0.002  # This value stands in for the budget if the user gave none.


class Goal(NamedTuple):
    """The checked options of `compress` that say what is wanted."""

    budget: float | None
    max_kept: float | None = None
    max_flops: float | None = None
    round_weights: bool | None = None


class Pruned(NamedTuple):
    """The result of pruning.

    Attributes:
        limit: The most error that the budget allows.
        before: The original's score.
    """

    model: nn.Module
    threshold: float | None
    limit: float
    before: Score | None


def _first(thresholds: Sequence[float], holds: Callable[[float], bool], start: int = 0) -> int:
    """Return the index of the first threshold at which `holds` is true.

    The bisection assumes that it stays true at higher ones.
    """
    if start >= len(thresholds) or holds(thresholds[start]):
        return start
    return bisect.bisect(thresholds, False, start + 1, key=holds)


def _size_test(whole: nn.Module, x: Inputs, goal: Goal) -> Callable[[nn.Module], bool]:
    weights = goal.max_kept and goal.max_kept * count_weights(whole, nonzero=False)
    flops = goal.max_flops and x is not None and goal.max_flops * count_flops(whole, flop_rows(x))
    return lambda model: (
        (not weights or count_weights(model) <= weights)
        and (not flops or count_flops(model, flop_rows(x)) <= flops)
    )


def _choose(
    candidates: Candidates, judge: Judge, x: Inputs, goal: Goal, limit: float
) -> float | None:
    """Return the least threshold that meets the shares, or else the highest within the budget."""
    thresholds, chosen = candidates.thresholds(), 0
    if goal.max_kept or goal.max_flops:
        is_small = _size_test(candidates.unpruned, x, goal)
        chosen = min(
            _first(thresholds, lambda t: is_small(candidates.shapes_at(t))), len(thresholds) - 1
        )
    elif math.isinf(limit) and judge.error_name is None:
        return None
    if math.isfinite(limit) and not goal.max_flops:
        most_drift = judge.drift(candidates.model) + max(goal.budget or 0, _USUAL_BUDGET)

        def is_too_far(threshold: float) -> bool:
            model = candidates.at(threshold)
            return judge.error(model) > limit or judge.drift(model) > most_drift

        chosen = _first(thresholds, is_too_far, chosen + 1) - 1
    return thresholds[chosen]


def _repaired(
    small: nn.Module, candidates: Candidates, judge: Judge, tuning: Tuning, before: Score | None
) -> nn.Module:
    """Return the fine-tuned model if it validates better, and else the given one."""
    untuned, original = judge.score(small), candidates.original
    # A model that was converted and then trained for another task has nothing to teach.
    teaches = candidates.gateable_flops is not None and bool(
        before and untuned and before[0] < untuned[0]
    )
    is_needed = teaches or judge.has_other_outputs
    tuned = fine_tuned(small, tuning, original if is_needed else None, distils=teaches)
    score = judge.score(tuned)
    return small if untuned and score and untuned[:2] <= score[:2] else tuned


def _round(small: nn.Module, judge: Judge, goal: Goal, allowed: float, limit: float) -> nn.Module:
    if not layers_to_round(small, goal.round_weights):
        return small
    if (exact := judge.score(small)) is None:
        return rounded(small, goal.round_weights, None)
    enough = exact.error + _ROUNDING_SHARE * max(allowed, 0)
    enough = min(enough, limit) if exact.error <= limit else enough
    most_drift = judge.drift(small) + _ROUNDING_SHARE * _USUAL_BUDGET
    for extra in range(MOST_PRECISION + 1):
        model = rounded(small, goal.round_weights, extra)
        if judge.error(model) <= enough and judge.drift(model) <= most_drift:
            break
    return model


def prune(
    candidates: Candidates,
    judge: Judge,
    x: Inputs,
    goal: Goal,
    tuning: Tuning | None = None,
    improve: Callable[[nn.Module, float | None], nn.Module] | None = None,
) -> Pruned:
    """Take the steps of `compress` but its report. The FLOPs are counted on rows of `x`.

    `improve` gets the pruned model and its threshold, and returns the one to go on with.
    """
    before, allowed, limit = judge.original_score, 0.0, math.inf
    if before is not None:
        start = before.error
        if candidates.original is not candidates.model:
            if not math.isfinite(of_gated := judge.error(candidates.model)):
                raise ValueError("the model's outputs must be finite, and are not; train it again")
            start = min(start, of_gated)
        allowed = judge.allowance(_USUAL_BUDGET if goal.budget is None else goal.budget, start)
        # Sums in another order round otherwise.
        limit = math.inf if goal.budget is None else start + allowed + 1e-6 * abs(start)
    small = candidates.at(threshold := _choose(candidates, judge, x, goal, limit))
    if improve is not None:
        small = improve(small, threshold)
    if tuning is not None:
        small = _repaired(small, candidates, judge, tuning, before)
    small = _round(candidates.for_inference(small), judge, goal, allowed, limit)
    return Pruned(small, threshold, limit, before)
