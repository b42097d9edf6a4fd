"""A group: the units under one set of sticks, and what removing some of them takes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastsb._structure import Axis, Removal

# Matrix kernels run whole vectors of channels, so a wide group keeps a multiple of this many.
_CHANNEL_MULTIPLE, _MIN_WIDE_GROUP = 8, 32


@dataclass(eq=False)
class Group:
    """Units that can be removed, with every tensor axis that they are coupled to.

    Attributes:
        name: The path of the layer that makes the channels, of the attention, or of the first
            block.
        kind: "channels", "heads" or "blocks".
        size: The number of units. A unit is a block, or channels that must go together, as those of
            a head do, or of all the heads that share a key and a value.
        axes: For each entry along an axis of a tensor, its unit, or -1.
        reads: The same for each input channel of the layers that read the units, by path.
        attributes: How much each unit adds to an integer, by its module's path and its name.
        blocks: The paths of a run of blocks.
        fewest: The number of sticks whose units always stay.
    """

    name: str
    kind: str
    size: int
    axes: dict[Axis, Tensor] = field(default_factory=dict)
    reads: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[tuple[str, str], int] = field(default_factory=dict)
    blocks: Sequence[str] = ()
    fewest: int = 1

    @property
    def label(self) -> str:
        return f"the {self.kind} {'from' if self.blocks else 'of'} {self.name or 'the model'}"

    @property
    def family(self) -> str:
        """Return a label that is the same for the groups at the same place in repeated blocks."""
        return without_numbers(self.label)

    @property
    def step(self) -> int:
        """Return how many units, neighbours by rank, share a stick and open or close together."""
        return _CHANNEL_MULTIPLE if self.kind == "channels" and self.size >= _MIN_WIDE_GROUP else 1

    @property
    def sticks(self) -> int:
        return -(-self.size // self.step)

    @property
    def paths(self) -> list[str]:
        return [*dict.fromkeys([*self.blocks, *(axis.path for axis in self.axes)])]

    def least_kept(self) -> Tensor:
        return torch.arange(self.size, device="cpu") < self.step * self.fewest


def without_numbers(path: str) -> str:
    return re.sub(r"(?<=[. ])\d+(?=\.|$)", "*", f" {path}")


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def removal(model: nn.Module, groups: Sequence[Group], kept: Iterable[Tensor]) -> Removal:
    """Return what to remove from the model.

    `kept` has a mask of the units that stay for each group.
    """
    result = Removal({}, {}, [])
    for group, stays in zip(groups, kept, strict=True):
        if not (removed := int((~stays).sum())):
            continue
        padded = torch.cat([stays, stays.new_ones(1)])
        for axis, units in group.axes.items():
            result.entries[axis] = padded[units] & result.entries.get(axis, True)
        for (path, name), per_unit in group.attributes.items():
            old = result.attributes.get((path, name), getattr(model.get_submodule(path), name))
            result.attributes[path, name] = old - removed * per_unit
        result.blocks.extend(path for k, path in enumerate(group.blocks) if not stays[k])
    result.blocks.reverse()
    return result
