"""A group: the units under one set of sticks, and what removing some of them takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastsb.compression._removal import Axis, Removal

# Matrix kernels run whole vectors of channels, so a wide group keeps a multiple of this many.
_MULTIPLE, _WIDE = 8, 32


@dataclass(eq=False)
class Group:
    """Attributes:
    name: The path of the layer that makes the channels, of the attention, or of the first block.
    kind: "channels", "heads" or "blocks".
    size: The number of units. A unit is a head, a block, or channels that must go together.
    axes: For each channel of an axis that the group reaches, its unit, or -1.
    blocks: The paths of a run of blocks.
    fewest: The number of units that always stay.
    """

    name: str
    kind: str
    size: int
    axes: dict[Axis, Tensor] = field(default_factory=dict)
    blocks: Sequence[str] = ()
    fewest: int = 1

    @property
    def label(self) -> str:
        return f"the {self.kind} {'from' if self.blocks else 'of'} {self.name or 'the model'}"

    @property
    def step(self) -> int:
        """So many units, neighbours by rank, share a stick and open or close together."""
        return _MULTIPLE if self.kind == "channels" and self.size >= _WIDE else 1

    @property
    def sticks(self) -> int:
        return -(-self.size // self.step)

    @property
    def paths(self) -> list[str]:
        return [*self.blocks, *(axis.path for axis in self.axes)]


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def removal(groups: Sequence[Group], kept: Iterable[Tensor]) -> Removal:
    """`kept` says of each group which units stay."""
    result = Removal({}, {}, [])
    for group, stays in zip(groups, kept, strict=True):
        if stays.all():
            continue
        padded = torch.cat([stays, stays.new_ones(1)])
        for axis, units in group.axes.items():
            result.channels[axis] = padded[units] & result.channels.get(axis, True)
        if group.kind == "heads":
            size = min(map(len, group.axes.values())) // group.size
            result.heads[group.name] = [size, group.size, int(stays.sum())]
        result.blocks.extend(path for k, path in enumerate(group.blocks) if not stays[k])
    result.blocks.reverse()
    return result
