"""Finds the share of the FLOPs that gives a measured speed-up."""

import math
from collections.abc import Callable

from torch import nn

from fastsb.io import latencies
from fastsb.nn import Inputs, copy_of, count_rows

_MOST_TRIALS, _TOLERANCE, _SECONDS = 10, 0.025, 0.4


def _speedup(original: nn.Module, pruned: nn.Module, x: Inputs) -> float:
    models = [m if next(m.parameters()).is_cpu else copy_of(m).cpu() for m in (original, pruned)]
    slow, quick = latencies(models, x, [count_rows(x)], _SECONDS)
    return slow[count_rows(x)] / quick[count_rows(x)]


def check_speedup(original: nn.Module, smallest: nn.Module, x: Inputs, wanted: float) -> None:
    if (fastest := _speedup(original, smallest, x)) < wanted:
        raise ValueError(
            f"speedup must be at most {fastest:.3g}, which was measured with every unit removed "
            f"that can be, got {wanted:g}; lower it, or time a larger batch"
        )


def share_for_speedup(
    original: nn.Module,
    pruned_to: Callable[[float], nn.Module],
    least: float,
    x: Inputs,
    wanted: float,
) -> float:
    """Time models of several sizes on the batch x. Their weights need no refit for that."""
    fastest = _speedup(original, pruned_to(least), x)
    # The time is roughly linear in the share, between the nearest trials on either side.
    trials, small, large = {least: fastest}, (least, 1 / fastest), (1.0, 1.0)
    for _ in range(_MOST_TRIALS):
        position = (1 / wanted - small[1]) / max(large[1] - small[1], 1e-9)
        share = small[0] + min(max(position, 0.1), 0.9) * (large[0] - small[0])
        trials[share] = measured = _speedup(original, pruned_to(share), x)
        if abs(math.log(measured / wanted)) < _TOLERANCE:
            break
        small, large = (
            ((share, 1 / measured), large) if measured > wanted else (small, (share, 1 / measured))
        )
    return min(trials, key=lambda share: abs(math.log(trials[share] / wanted)))
