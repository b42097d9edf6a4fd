"""Keeps shapes that a Hugging Face config can describe.

A setting of the config controls some groups if building the model with a lower value of it shrinks
just their axes. So no model's class needs to be known.
"""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb._structure import Axis, disagreement, outputs_of
from fastsb.compression._cost import FlopModel
from fastsb.compression._groups import Group, removal
from fastsb.compression._hooks import light_copy
from fastsb.nn import Inputs

_HEAD_COUNT = re.compile(r"heads?$")
# A setting is the names of the nested configs that lead to it, and then its own name.
Setting = tuple[tuple[str, ...], str]


class Knob(NamedTuple):
    """Groups of one size, all of which keep the same number of units.

    Attributes:
        per_unit: The value of each setting is this times that number.
        fixed: Settings that the config would otherwise derive from those.
        counts: The numbers that the config accepts, in rising order.
    """

    groups: list[Group]
    per_unit: dict[Setting, int]
    fixed: dict[Setting, int]
    counts: list[int]

    def values(self, count: int) -> dict[Setting, int]:
        return self.fixed | {setting: count * size for setting, size in self.per_unit.items()}


def _configs(
    config: object, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], object]]:
    yield path, config
    for name, value in vars(config).items():
        if hasattr(value, "to_dict"):
            yield from _configs(value, (*path, name))


def set_values(config: object, values: Mapping[Setting, int]) -> None:
    parts = dict(_configs(config))
    for (path, name), value in values.items():
        setattr(parts[path], name, value)


def _built(model: nn.Module, values: Mapping[Setting, int]) -> nn.Module | None:
    """Return the stock model without weights, as it loads from the config with these values."""
    config = copy.deepcopy(cast(Inputs, model.config))
    try:
        set_values(config, values)
        with torch.device("meta"):
            return type(model)(type(config).from_dict(config.to_dict()))
    except Exception:  # A config refuses a value in any way that it likes.
        return None


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def check_has_config(model: nn.Module) -> None:
    stock = _built(model, {}) if hasattr(getattr(model, "config", None), "to_dict") else None
    if stock is None or _shapes(stock) != _shapes(model):
        raise ValueError(
            f"uniform=True needs a Hugging Face model that its config describes, got a "
            f"{type(model).__name__}; pass that model itself, or leave uniform out"
        )


def _controlled(
    model: nn.Module, groups: Sequence[Group], values: Mapping[Setting, int], count: int
) -> list[Group]:
    """Return the groups that have `count` units under these values, if nothing else changes."""
    if (stock := _built(model, values)) is None:
        return []
    shapes, expected = _shapes(stock), {name: [*shape] for name, shape in _shapes(model).items()}

    def key(axis: Axis) -> str:
        return f"{axis.path}.{axis.name}"

    changed = [
        g
        for g in groups
        if all(shapes.get(key(a), ())[a.dim : a.dim + 1] != (len(u),) for a, u in g.axes.items())
    ]
    for group in changed:
        for axis, units in group.axes.items():
            if key(axis) in expected:
                expected[key(axis)][axis.dim] -= int((units >= count).sum())
    return changed if {name: [*shape] for name, shape in shapes.items()} == expected else []


def _proposals(
    model: nn.Module, group: Group
) -> Iterator[tuple[dict[Setting, int], dict[Setting, int]]]:
    """Yield settings that may be multiples of the group's size, with any that must be fixed."""
    widths = {int((units >= 0).sum()) for units in group.axes.values()}
    for path, config in _configs(model.config):
        knob_values = {
            (path, name): (value or group.size) // group.size
            for name, value in vars(config).items()
            if bool(_HEAD_COUNT.search(name)) == (group.kind == "heads") and name[0] != "_"
            if value is None or (type(value) is int and value > 1 and value % group.size == 0)
            if any(width % (value or group.size) == 0 for width in widths)
        }
        for count in (1, 2) if group.kind == "heads" else (1,):
            for chosen in itertools.combinations(knob_values, count):
                yield (per_unit := {setting: knob_values[setting] for setting in chosen}), {}
                if group.kind == "heads" and getattr(config, "head_dim", None) is None:
                    width = min(width for width in widths if width > group.size)
                    yield (
                        per_unit,
                        {(path, "head_dim"): width // group.size // min(per_unit.values())},
                    )


def _computes_the_same(model: nn.Module, knob: Knob, count: int, x: Inputs) -> bool:
    """Return whether the config describes what the pruned model computes.

    Shapes cannot tell, as narrower heads would give the same shapes as fewer heads do.
    """
    kept = {group: torch.arange(group.size, device="cpu") < count for group in knob.groups}
    small = removal(model, knob.groups, kept.values()).apply(light_copy(model))
    describe(small, [knob], kept)
    return loads_as_stock(small, x)


def find_knobs(model: nn.Module, groups: Sequence[Group], x: Inputs) -> list[Knob]:
    knobs, left = list[Knob](), [group for group in groups if not group.blocks]
    for group in {(g.family, g.size): g for g in left}.values():
        alike = [other for other in left if other.size == group.size]
        for per_unit, fixed in _proposals(model, group) if group in left else ():
            knob = Knob([], per_unit, fixed, [*range(group.step, group.size, group.step)])
            trial = max(count for count in range(1, group.size) if group.size % count == 0)
            controlled = _controlled(model, alike, knob.values(trial), trial)
            if group in controlled and _computes_the_same(
                model, knob._replace(groups=controlled), trial, x
            ):
                counts = [
                    n
                    for n in knob.counts
                    if group.step > 1 or _controlled(model, controlled, knob.values(n), n)
                ]
                knobs.append(Knob(controlled, per_unit, fixed, [*counts, group.size]))
                left = [other for other in left if other not in controlled]
                break
    return knobs


def describe(small: nn.Module, knobs: Sequence[Knob], kept: Mapping[Group, Tensor]) -> None:
    """Update the config of the pruned model."""
    for knob in knobs:
        if (count := int(kept[knob.groups[0]].sum())) < knob.groups[0].size:
            set_values(small.config, knob.values(count))


def loads_as_stock(small: nn.Module, x: Inputs) -> bool:
    """Return whether the stock class computes the same from the model's config and state."""
    config = cast(Inputs, small.config)
    try:
        with torch.random.fork_rng([]), torch.device("cpu"):
            stock = type(small)(type(config).from_dict(config.to_dict()))
        stock.load_state_dict(small.state_dict(), assign=True)
        got, expected = (outputs_of(model.eval(), x) for model in (stock, small))
        return not disagreement(got, expected, 1e-5, every_row=True)
    except Exception:  # The class refuses a config or a state in any way that it likes.
        return False


class TiedFlops(FlopModel):
    """The FLOPs as a function of gates that each stand for several units.

    Args:
        index: The gate of each unit. The one past the last is always open.
    """

    def __init__(self, flops: FlopModel, index: Tensor) -> None:
        self._flops, self._index = flops, index

    def __call__(self, gates: Tensor) -> Tensor:
        return self._flops(torch.cat([gates.double(), gates.new_ones(1).double()])[self._index])


def tie(
    groups: Sequence[Group],
    knobs: Sequence[Knob],
    runs: Sequence[Group],
    losses: Mapping[Group, Tensor],
) -> tuple[list[Group], Tensor, dict[Group, Tensor]]:
    """Return a group for each knob and each run of blocks, each unit's gate, and the gates' losses.

    A knob has a gate for each step between the counts that its config accepts.
    """
    tied, gates, tied_losses, first = list[Group](), dict[Group, Tensor](), {}, 0
    for knob in knobs:
        bounds, total = (
            torch.tensor(knob.counts, device="cpu"),
            torch.zeros(len(knob.counts), device="cpu").double(),
        )
        for group in knob.groups:
            ranks = losses[group].argsort(descending=True, stable=True).argsort()
            gates[group] = first + (level_of_unit := torch.bucketize(ranks, bounds, right=True))
            total.index_add_(0, level_of_unit, losses[group])
        tied.append(Group(knob.groups[0].name, "heads", len(bounds)))
        tied_losses[tied[-1]], first = total, first + len(bounds)
    for run in runs:
        gates[run], tied_losses[run] = first + torch.arange(run.size, device="cpu"), losses[run]
        tied.append(run)
        first += run.size
    index = [gates.get(g, torch.full((g.size,), first, device="cpu")) for g in groups]
    return tied, torch.cat(index), tied_losses
