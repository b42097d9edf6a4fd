"""Chooses the units that fit in a share of the FLOPs, given a score for each."""

import bisect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb.compression._cost import FlopModel
from fastsb.compression._groups import Group

ALWAYS = 1e4  # This is the score of a unit that must stay.


def _places(groups: Sequence[Group], scores: Tensor) -> tuple[Tensor, list[int]]:
    """Order the sticks by their scores.

    Return the place of each unit's stick, and each place's group.
    """
    sticks, owners = [], list[int]()
    for g, (group, group_scores) in enumerate(
        zip(groups, scores.split([g.size for g in groups]), strict=True)
    ):
        ranks = group_scores.argsort(descending=True, stable=True).argsort()
        sticks.append(len(owners) + ranks // group.step)
        owners += [g] * group.sticks
    stick = torch.cat(sticks)
    order = scores.new_zeros(len(owners)).scatter_reduce(
        0, stick, scores, "amax", include_self=False
    )
    order = order.argsort(descending=True, stable=True)
    return order.argsort()[stick], [owners[i] for i in order.tolist()]


def choose(
    groups: Sequence[Group],
    flops: FlopModel,
    scores: Tensor,
    share: float,
    *,
    fills_up: bool = True,
    least_score: float = -math.inf,
) -> tuple[Tensor, float]:
    """Return scores and a threshold that keep the best units, with at most `share` of the FLOPs.

    The first unit that does not fit may be a whole block. With `fills_up`, cheaper ones that come
    after it then take the room, unless they score below `least_score`. Only their scores change,
    and those of the units that tie at the threshold.
    """
    place, owners = _places(groups, scores)
    fewest, most = (int(place[scores >= s].unique().numel()) for s in (ALWAYS, least_score))
    count = bisect.bisect(range(most + 1), share, fewest, key=lambda n: float(flops(place < n)))
    kept = place < (count := max(count - 1, fewest))
    threshold = float(scores[kept].min()) if count else ALWAYS
    full, costs = set[int](), None
    for index in range(count, most if fills_up else 0):
        if owners[index] in full:
            continue
        units, costs = place == index, flops.savings(kept) if costs is None else costs
        # A unit within a block that is gone costs nothing, and is of no use either.
        if costs[units].sum() > 0 and flops(kept | units) <= share:
            kept, costs = kept | units, None if groups[owners[index]].blocks else costs
        else:
            full.add(owners[index])
    at = scores.new_tensor(threshold)
    below = at.nextafter(scores.new_tensor(-math.inf))
    return torch.where(kept, scores.maximum(at), scores.minimum(below)), threshold
