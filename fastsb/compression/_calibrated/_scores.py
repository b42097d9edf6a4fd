"""Scores every unit by the distance that it saves, over the FLOPs that it costs."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from scipy.optimize import brentq
from sklearn.isotonic import isotonic_regression
from torch import Tensor, nn

from fastsb.compression._calibrated._elimination import Posterior, eliminate
from fastsb.compression._calibrated._readers import Reader, regression
from fastsb.compression._calibrated._rows import Batches
from fastsb.compression._calibrated._statistics import Moments, measure
from fastsb.compression._calibrated._store import Store
from fastsb.compression._choice import ALWAYS
from fastsb.compression._finding import Structure
from fastsb.compression._groups import Group, is_within

# The moments of one pass hold at most this many values, unless one group needs more.
_MOST_VALUES = 1 << 27
_TINY, _BLOCK_GAP = 1e-30, 1e-3


def passes(
    model: nn.Module, groups: Sequence[Group], readers: Sequence[Reader]
) -> Iterator[list[Group]]:
    """Yield the groups whose readers are measured together."""
    sizes = {r.path: Moments.count_values(regression(model, r).matrices()) for r in readers}
    together, paths = list[Group](), set[str]()
    for group in (group for group in groups if not group.blocks):
        more = paths | (group.reads.keys() & sizes.keys())
        if together and more != paths and sum(map(sizes.__getitem__, more)) > _MOST_VALUES:
            yield together
            together, more = [], group.reads.keys() & sizes.keys()
        together.append(group)
        paths = more
    yield together


def _unit_losses(group: Group, order: Tensor, added: Tensor) -> Tensor:
    """Return each unit's loss.

    The losses rise along the order of removal, and the units of one stick have the same loss.
    """
    rising = torch.from_numpy(isotonic_regression(added.numpy())).flip(0)
    stick = torch.arange(group.size, device="cpu") // group.step
    means = rising.new_zeros(group.sticks).index_add(0, stick, rising) / stick.bincount()
    return torch.empty_like(rising).index_copy(
        0, order.flip(0), means[stick] * (1 - 1e-4 * stick / group.sticks)
    )


def _block_score(
    loss: float, cost: float, inner_losses: Tensor, inner_costs: Tensor, is_fixed: Tensor
) -> float:
    """Return the log price of FLOPs from which dropping a block beats thinning it out."""
    unavoidable = cost - float(inner_costs[~is_fixed].sum())
    losses, costs = inner_losses[~is_fixed], inner_costs[~is_fixed]

    def excess(log_price: float) -> float:
        price = math.exp(log_price)
        return (
            float(losses.minimum(price * costs).sum())
            + price * max(unavoidable, 0.01 * cost)
            - loss
        )

    return (
        brentq(excess, -80, 80)
        if excess(-80) < 0 < excess(80)
        else -80.0
        if excess(-80) >= 0
        else 80.0
    )


def _readers_of(groups: Sequence[Group], readers: Sequence[Reader]) -> list[Reader]:
    return [reader for reader in readers if any(reader.path in group.reads for group in groups)]


def store_targets(
    model: nn.Module,
    groups: Sequence[Group],
    readers: Sequence[Reader],
    batches: Batches,
    store: Store,
    step: Callable[[], object],
) -> None:
    """Fill the store as `unit_losses` does, without ranking any units."""
    for together in passes(model, groups, readers):
        measure(model, _readers_of(together, readers), [], batches, store, step)


def unit_losses(
    model: nn.Module,
    groups: Sequence[Group],
    readers: Sequence[Reader],
    batches: Batches,
    store: Store,
    step: Callable[[], object],
) -> dict[Group, Tensor]:
    """Return the distance that removing each unit adds, after the cheaper ones of its group."""
    losses, blocks = {}, [path for group in groups for path in group.blocks]
    for together in passes(model, groups, readers):
        group_readers = _readers_of(together, readers)
        moments, of_blocks = measure(model, group_readers, blocks, batches, store, step)
        for group in groups if blocks else ():
            if group.blocks:
                losses[group] = torch.tensor(
                    [of_blocks[p] for p in group.blocks], device="cpu"
                ).double()
        for group in together:
            posteriors = [
                Posterior(regression(model, reader), moments[reader.path], group.reads[reader.path])
                for reader in group_readers
                if reader.path in group.reads
            ]
            losses[group] = _unit_losses(group, *eliminate(group, posteriors))
            step()
        blocks, moments = [], {}
    return losses


def scores_of(
    structure: Structure, losses: dict[Group, Tensor], free_runs: Sequence[Group]
) -> Tensor:
    """Return the log of each unit's loss over its cost.

    Any block of the `free_runs` may go but a first one that must stay. Others go from the last.
    """
    groups = structure.groups
    savings = structure.flops.savings(torch.ones(sum(g.size for g in groups), device="cpu"))
    costs, scores = dict(zip(groups, savings.split([g.size for g in groups]), strict=True)), {}
    for group in (group for group in groups if not group.blocks):
        scores[group] = ((losses[group] + _TINY) / (costs[group].mean() + _TINY)).log()
        scores[group][losses[group].argsort(descending=True, stable=True)[: group.step]] = ALWAYS
    for group in (group for group in groups if group.blocks):
        group_scores = []
        for path, loss, cost in zip(
            group.blocks, losses[group].tolist(), costs[group].tolist(), strict=True
        ):
            inner = [g for g in groups if g.axes and all(is_within(p, path) for p in g.paths)]
            parts = [
                torch.cat([table[g] for g in inner] or [savings[:0]])
                for table in (losses, costs, scores)
            ]
            group_scores.append(_block_score(loss, cost, parts[0], parts[1], parts[2] == ALWAYS))
        scores[group] = savings.new_tensor(group_scores)
        if group not in free_runs:
            scores[group] = scores[group].flip(0).cummax(0)[0].flip(0)
            scores[group] -= _BLOCK_GAP * torch.arange(group.size, device="cpu")
        scores[group][: group.fewest] = ALWAYS
    return torch.cat([scores[group] for group in groups]).float()
