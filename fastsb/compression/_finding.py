"""Finds the groups of units that a model can lose, and what each costs."""

import collections
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fastsb import _compat
from fastsb._structure import Recording, couple, disagreement, open_attention, outputs_of, record
from fastsb.compression._blocks import find_blocks
from fastsb.compression._cost import FlopModel
from fastsb.compression._groups import Group, is_within
from fastsb.compression._hooks import light_copy
from fastsb.compression._verification import Verifier
from fastsb.io import check_unpatched
from fastsb.nn import Inputs, VariationalModule, copy_of


class Structure(NamedTuple):
    """`left` has the reason against each other group, by its label."""

    groups: list[Group]
    left: dict[str, str]
    flops: FlopModel
    has_attention: bool
    recording: Recording

    @property
    def least_flops(self) -> float:
        """Return the share that is left with every gate closed."""
        return float(self.flops(torch.cat([group.least_kept() for group in self.groups])))

    def check_share(self, max_flops: float | None) -> None:
        if max_flops is not None and max_flops < self.least_flops:
            raise ValueError(
                f"max_flops must be at least {self.least_flops:.3g}, which is left with every gate "
                f"closed, got {max_flops:g}; raise it, or gate more of the model"
            )


def check_convertible(model: nn.Module) -> None:
    for path, module in model.named_modules():
        where = f"the {type(module).__name__} at {path or 'the top'}"
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"model must be made of Python modules, and {where} is TorchScript, which cannot "
                "be traced; pass the module that it was made from"
            )
        if isinstance(module, VariationalModule):
            raise TypeError(
                f"model must have no gates or sticks yet, and has {where}; train it and pass it "
                "to fastsb.compress, whose result can be converted"
            )
        if any(is_lazy(p) or p.is_meta for p in module.parameters(recurse=False)):
            raise ValueError(f"model must have its weights, and {where} has none; load them first")
    check_unpatched(model, layers_only=True)


def skipped_paths(model: nn.Module, skip: Iterable[str | nn.Module]) -> list[str]:
    paths, skipped = {module: path for path, module in model.named_modules()}, []
    for entry in [skip] if isinstance(skip, str | nn.Module) else skip:
        if not isinstance(entry, str | nn.Module) or entry not in (*paths, *paths.values()):
            got = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
            raise ValueError(
                f"skip must list modules of the model or their names, got {got}, which is neither; "
                "see model.named_modules()"
            )
        skipped.append(entry if isinstance(entry, str) else paths[entry])
    return skipped


def _objections(
    model: nn.Module, groups: list[Group], skipped: Collection[str]
) -> dict[Group, str]:
    owners = collections.Counter(p for m in model.modules() for p in m.parameters(recurse=False))
    reasons = {group: "there is only one" for group in groups if group.size <= group.fewest}
    for group in groups:
        for path, name, _ in group.axes:
            layer = model.get_submodule(path)
            if any(is_within(path, outer) for outer in skipped):
                reasons[group] = f"{path} is in skip"
            elif isinstance(value := getattr(layer, name), nn.Parameter) and owners[value] > 1:
                reasons[group] = f"the {name} of {path} is shared"
            elif name in _compat.unsaved_buffers(layer):
                reasons[group] = f"they meet the {name} of {path}, which no state_dict holds"
    return reasons


def _recordings(model: nn.Module, example: Inputs) -> list[Recording]:
    """Record the model's calls in eval() and in training.

    A layer that runs only in training, such as an auxiliary head, must still fit the pruned model.
    """
    recordings = [record(model, example)]
    used = {value.owner for op in recordings[0].operations for value in op.operands}
    weights = (name.rpartition(".") for name, p in model.named_parameters() if p.dim() > 1)
    if any((path, name) not in used for path, _, name in weights):
        with suppress(ValueError, TypeError), torch.random.fork_rng([]):
            recordings.append(record(copy_of(model, model.parameters()).train(), example))
    return recordings


def find_structure(
    model: nn.Module, example: Inputs, *, width: bool, depth: bool, skipped: Collection[str]
) -> Structure:
    """Find the groups of units that can be removed.

    The model must be in float32, in eval() and on the CPU. It is not changed.
    """
    name, opened = type(model).__name__, light_copy(model)
    opened.apply(open_attention)
    recordings = _recordings(opened, example)
    recording, outputs = recordings[0], outputs_of(model, example)
    is_finite = not any(t.isnan().any() for t in outputs)
    if not is_finite or disagreement(outputs_of(model, example), outputs, 1e-4, every_row=True):
        raise ValueError(
            f"the {name} must give the same finite outputs twice in eval(), and does not; turn off "
            "what is random in it, and check the example"
        )
    coupling, coupled = couple(opened, recordings), {}
    left = {Group(p, "channels", 0).label: why for p, why in coupling.left.items() if width}
    predicting = {*recording.operations}
    for units in coupling.groups if width else ():
        if any(op in predicting for op, _ in units.shares):
            kind = "heads" if units.are_heads else "channels"
            coupled[Group(units.name, kind, units.size, units.axes, units.reads)] = units
    verifier, refused = Verifier(model, example), _objections(opened, [*coupled], skipped)
    tried, blocks = [group for group in coupled if group not in refused], list[Group]()
    while True:  # If a block cannot go, the one around it may.
        failed = {path for group in verifier.faults for path in group.blocks}
        known = {group.name for group in blocks}
        new = [
            g
            for g in find_blocks(opened, recording, skipped, failed)
            if depth and g.name not in known
        ]
        blocks += new
        verifier.accept(tried + [group for group in new if group.size > group.fewest])
        tried = []
        if not any(group in verifier.faults for group in new):
            break
    groups = [group for group in (*coupled, *blocks) if group in verifier.accepted]
    left |= {group.label: reason for group, reason in (refused | verifier.faults).items()}
    if not groups:
        reasons = "".join(f"\n  {label}: {reason}" for label, reason in left.items())
        raise ValueError(
            f"the {name} has nothing to gate. It needs linear or convolutional layers that feed "
            "each other, attention heads, or residual blocks that are modules; write its layers "
            f"as such, or skip less{reasons}"
        )
    return Structure(
        groups, left, FlopModel(recording, groups, coupled), coupling.has_attention, recording
    )
