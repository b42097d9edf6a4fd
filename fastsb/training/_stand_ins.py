"""Copies of a model that each leave out a fold, for data too small to spare any rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import UnsupportedError
from fastsb._structure import disagreement
from fastsb.nn import (
    Ensemble,
    Sticks,
    copy_of,
    members_of,
    row_tensors,
    sample_outputs,
    searchable_sticks,
    takes_num_samples,
    trace_call,
)
from fastsb.training._row_hashes import Pair
from fastsb.training._seeding import restoring_generators
from fastsb.training._sources import ArraySource, Source
from fastsb.training._threads import LayerSizes

_FOLDS, _MOST_ROWS = 5, 256
# This limits the multiplications of the largest layer, on all the rows.
_MOST_MULTIPLICATIONS = 1 << 24
_MEMBERS = 2  # Two members stand in for a whole ensemble, as they show how far members disagree.


class StandIn(NamedTuple):
    """A copy of the model that trains without one fold of the rows.

    Attributes:
        network: The copy, which starts as the model does and has the model's own sticks.
        held_out: The rows of its fold.
        row_map: The row that it trains on in place of each, so that it never sees its fold.
    """

    network: nn.Module
    held_out: Pair
    row_map: Tensor


def _copy_without_hooks(network: nn.Module, sticks: Sequence[Sticks]) -> nn.Module:
    """Copy the network without its hooks.

    A hook watches the user's network, and must not see a copy's calls.
    """
    registries = [r for module in network.modules() for r in _compat.hook_registries(module)]
    copy = copy_of(network, [*sticks, *registries])
    for module in {*copy.modules()} - {*sticks}:
        _compat.drop_hooks(module)
    return copy


def _is_cheap_to_copy(model: nn.Module, source: ArraySource) -> bool:
    """Return whether a copy is small, has no Python state, and computes the same without hooks."""
    x, network = source.example[0], members_of(model)[0]
    if LayerSizes(model).multiplications(x) > _MOST_MULTIPLICATIONS:
        return False
    # The hooks of pruning and of weight norm leave such a tensor, which would not learn in a copy.
    attributes = (value for module in network.modules() for value in vars(module).values())
    if any(isinstance(value, Tensor) and not value.is_leaf for value in attributes):
        return False
    try:
        plain = _copy_without_hooks(network, [])
        with torch.no_grad():
            trace_call(plain, x, **({"num_samples": 1} if takes_num_samples(plain) else {}))
    except (UnsupportedError, TypeError, RuntimeError):  # deepcopy refuses locks and open files.
        return False
    if not any(map(_compat.has_hooks, network.modules())):
        return True
    with restoring_generators(network, row_tensors(x)[0].device):
        outputs = [row_tensors(sample_outputs(module, x, 1, seed=0)) for module in (network, plain)]
    return not disagreement(outputs[1], outputs[0], 1e-4, every_row=True)


def make_stand_ins(model: nn.Module, source: Source) -> list[StandIn]:
    """Return a stand-in for each fold, or none if the model is to leave out some rows itself."""
    if not isinstance(source, ArraySource) or source.rows > _MOST_ROWS:
        return []
    if not _is_cheap_to_copy(model, source):
        return []
    members, sticks, stand_ins = members_of(model), searchable_sticks(model), []
    originals = (members[i % len(members)] for i in range(_FOLDS * _MEMBERS))
    copies = (_copy_without_hooks(original, sticks) for original in originals)
    for held_out, row_map in source.folds(_FOLDS):
        network = Ensemble(copies.__next__, _MEMBERS) if len(members) > 1 else next(copies)
        stand_ins.append(StandIn(network, held_out, row_map))
    return stand_ins
