"""Tries groups on the example: removing units must compute what closing their gates does.

A model's own code may also hold its sizes, such as its number of heads. The trials find out which
of its integers must shrink with the units.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb._structure import WithoutFastPaths, disagreement, outputs_of, size_attributes
from fastsb.compression._groups import Group, is_within, without_numbers
from fastsb.compression._hooks import add_gates, light_copy, without_units
from fastsb.nn import Inputs

_TOLERANCE = 1e-4  # The tolerance is a share of an output's largest value.
# In each trial, every group draws the share that it keeps from one of these ranges.
_SHARES_KEPT = (0.6, 1.0), (0.2, 0.7), (0.0, 0.0)
_MOST_ATTRIBUTE_TRIALS = 48
# The search starts by shrinking the attributes with these names, and those of the layers.
_LIKELY_SIZES = re.compile(r"(^|_)n?heads?$|^(all_head_size|attn_dim|inner_dim|dim)$")
_NEARLY_ZERO, _NOISE = 1e-3, 0.1


class FixedGates(NamedTuple):
    kept: Tensor

    def values(self) -> Tensor:
        return F.pad(self.kept.float(), (0, 1), value=1.0)[None]


def _candidates(model: nn.Module, group: Group) -> dict[tuple[str, str], int]:
    """Return the integers that might be sizes of the group, with what each unit adds to them."""
    common = group.paths[0]
    while not all(is_within(path, common) for path in group.paths):
        common = common.rpartition(".")[0]
    attributes = {}
    for path, module in model.get_submodule(common).named_modules(prefix=common):
        if not any(is_within(member_path, path) for member_path in group.paths):
            continue
        is_layer = path in group.paths and not any(True for _ in module.children())
        axes = [units for axis, units in group.axes.items() if axis.path == path or not is_layer]
        widths = {len(units): int((units >= 0).sum()) for units in axes}
        for name, value in size_attributes(module).items():
            divides = value % group.size == 0 and any(w % value == 0 for w in widths.values())
            if value in widths or (divides and not is_layer):
                attributes[path, name] = widths.get(value, value) // group.size
    return attributes


def _kept(
    group: Group, trial: int, shares: tuple[float, float], generator: torch.Generator
) -> Tensor:
    """Draw the units of a trial. The first always loses the last unit, and the second the first,
    because a shift along the channels goes wrong only at an end."""
    ranks = torch.rand(group.size, generator=generator, device="cpu")
    ranks[trial % 2 - 1] = 1
    share = float(torch.empty((), device="cpu").uniform_(*shares, generator=generator))
    count = max(min(int(share * group.size), group.size - 1), group.step * group.fewest)
    return (ranks.sort()[0] if group.blocks else ranks).argsort().argsort() < count


class Verifier:
    """Accepts groups as long as they work together with those accepted before.

    Attributes:
        faults: The reason against each group that was not accepted.
    """

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        self._model, self._example = light_copy(model), example
        self.accepted: list[Group] = []
        self.faults: dict[Group, str] = {}
        # A tensor that starts at zero, as an adapter's does, would hide a fault until it trained.
        generator = torch.Generator().manual_seed(0)
        for module in self._model.modules():
            for name, values in [*module.named_parameters(recurse=False)]:
                if (
                    values.numel()
                    and values.is_floating_point()
                    and values.abs().max() < _NEARLY_ZERO
                ):
                    noise = torch.randn(values.shape, generator=generator, device="cpu")
                    setattr(module, name, nn.Parameter(_NOISE * noise))

    def _fault(
        self, groups: Sequence[Group], ranges: Sequence[tuple[float, float]] = _SHARES_KEPT
    ) -> str | None:
        generator = torch.Generator().manual_seed(0)
        trials = (
            [_kept(group, trial, shares, generator) for group in groups]
            for trial, shares in enumerate(ranges)
        )
        return next(filter(None, (self._fault_of(groups, kept) for kept in trials)), None)

    def _fault_of(self, groups: Sequence[Group], kept: list[Tensor]) -> str | None:
        try:
            with WithoutFastPaths():
                got = outputs_of(
                    without_units(light_copy(self._model), groups, kept), self._example
                )
                add_gates(gated := light_copy(self._model), groups, FixedGates(torch.cat(kept)))
                expected = outputs_of(gated, self._example)
        except Exception as error:  # The user's code meets sizes that it does not expect.
            return f"the model does not run without some of them ({error!r})"
        if disagreement(got, expected, _TOLERANCE, every_row=True):
            return "without some of them, the outputs are not those of closed gates"
        return None

    def _attribute_choices(self, group: Group) -> Iterator[set[tuple[str, str]]]:
        """Yield the likeliest attributes, and then ever larger changes to that choice."""
        candidates = [*_candidates(self._model, group)] if group.axes else []
        likely = {
            (path, name)
            for path, name in candidates
            if (path in group.paths and not [*self._model.get_submodule(path).children()])
            or (group.kind == "heads" and _LIKELY_SIZES.search(name))
        }
        for count in range(len(candidates) + 1):
            yield from (
                likely ^ {*flipped} for flipped in itertools.combinations(candidates, count)
            )

    def _set_attributes(self, groups: Sequence[Group], chosen: set[tuple[str, str]]) -> None:
        names = {(without_numbers(path), name) for path, name in chosen}
        for group in groups:
            group_attributes = _candidates(self._model, group).items() if names else ()
            group.attributes = {
                (p, n): size
                for (p, n), size in group_attributes
                if (without_numbers(p), n) in names
            }

    def _find_attributes(self, family: Sequence[Group]) -> bool:
        """Return whether a choice that is not the likeliest works for the first group."""
        choices = self._attribute_choices(family[0])
        likeliest = next(choices)
        for chosen in itertools.islice(choices, _MOST_ATTRIBUTE_TRIALS):
            self._set_attributes(family[:1], chosen)
            if not self._fault(family[:1], _SHARES_KEPT[1:]):
                self._set_attributes(family, chosen)
                return True
        self._set_attributes(family[:1], likeliest)
        return False

    def _accept(self, groups: Sequence[Group], *, may_search: bool = True) -> None:
        """Accept the groups that pass.

        Most models pass with all their groups at once, and otherwise the list is bisected.
        """
        if not groups or not (fault := self._fault([*self.accepted, *groups])):
            self.accepted += groups
            return
        families = [*dict.fromkeys(group.family for group in groups)]
        if len(families) > 1:
            for half in (families[: len(families) // 2], families[len(families) // 2 :]):
                self._accept([group for group in groups if group.family in half])
        elif may_search and self._fault(groups[:1]) and self._find_attributes(groups):
            self._accept(groups, may_search=False)
        elif len(groups) == 1:
            self.faults[groups[0]] = fault
        else:
            for part in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
                self._accept(part, may_search=False)

    def allows_any_order(self, run: Group) -> bool:
        """Return whether other blocks of an accepted run can go than its last ones."""
        positions = torch.arange(run.size, device="cpu")
        trials = (positions < run.fewest) | (positions == run.size - 1), positions != run.fewest
        return not any(self._fault_of([run], [kept]) for kept in trials)

    def accept(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self._set_attributes([group], next(self._attribute_choices(group)))
        self._accept(groups)
