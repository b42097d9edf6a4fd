"""Opens the converted models of release 0.2.0, which found fewer groups and described them by the
sides of layers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb._structure import Axis, axes_of_side, size_attributes
from fastsb.compression._choice import ALWAYS
from fastsb.compression._gates import Gates
from fastsb.compression._groups import Group
from fastsb.io import HEAD_COUNTS, HEAD_WIDTHS


class LayerSide(NamedTuple):
    """A pickled group has these in place of axes. `side` is "in" or "out"."""

    path: str
    side: str


def upgrade_groups(model: nn.Module, groups: Sequence[Group]) -> None:
    for group in (group for group in groups if "reads" not in vars(group)):
        sides = cast(dict[LayerSide, Tensor], group.axes)
        group.reads = {path: units for (path, side), units in sides.items() if side == "in"}
        group.axes, group.attributes = {}, {}
        for (path, side), units in sides.items():
            for key, side_axes in axes_of_side(model.get_submodule(path), side, units).items():
                group.axes[Axis(path, *key)] = side_axes
        if group.kind == "heads":
            width = min(map(len, sides.values()))
            sizes = dict.fromkeys(HEAD_COUNTS, group.size) | dict.fromkeys(HEAD_WIDTHS, width)
            for name, value in size_attributes(model.get_submodule(group.name)).items():
                if sizes.get(name) == value:
                    group.attributes[group.name, name] = value // group.size


def _is_of_known_kind(model: nn.Module, group: Group) -> bool:
    """Return whether release 0.2.0 could have gated this group.

    It gated torch's own layers, and heads whose queries had keys of their own.
    """
    layers = [model.get_submodule(axis.path) for axis in group.axes]
    is_plain = all(
        type(m).__module__.startswith("torch.nn") and not [*m.children()] for m in layers
    )
    widths = {len(units) for units in group.axes.values()}
    return is_plain and (group.kind != "heads" or widths <= {min(widths), 3 * min(widths)})


def stored_groups(
    gates: Gates, model: nn.Module, state: Mapping[str, Tensor], prefix: str
) -> list[bool] | None:
    """Return which groups a state with fewer gates has. It is None for any other state.

    The state does not name them. They are the whole families whose units and sticks add up to its
    own, and in which the units that must stay have their score.
    """
    scores, sticks = state.get(f"{prefix}scores"), state.get(f"{prefix}log_a")
    if scores is None or sticks is None or len(scores) >= len(gates.scores):
        return None
    families: dict[str, list[Group]] = {}
    for group in gates.groups:
        families.setdefault(group.family, []).append(group)
    known = {name for name, members in families.items() if _is_of_known_kind(model, members[0])}
    # The likeliest choice differs from the known kinds in the fewest families.
    changes = (c for count in range(4) for c in itertools.combinations(families, count))
    for changed in itertools.islice(changes, 5000):
        groups = [group for group in gates.groups if group.family in known ^ {*changed}]
        sizes = [group.size for group in groups]
        if (sum(sizes), sum(group.sticks for group in groups)) == (len(scores), len(sticks)):
            counts = [
                int(group_flags.sum()) for group_flags in torch.eq(scores, ALWAYS).split(sizes)
            ]
            if not any(counts) or counts == [int(group.least_kept().sum()) for group in groups]:
                return [group in groups for group in gates.groups]
    return None
