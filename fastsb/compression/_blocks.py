"""Runs of residual blocks: neighbours that keep their input's shape and have a way round."""

import itertools
from collections.abc import Collection

from torch import nn

from fastsb._structure import Recording
from fastsb.compression._groups import Group, is_within


def _is_residual(recording: Recording, path: str) -> bool:
    """Return whether the block's input reaches its output past all its products."""
    call, *repeats = recording.calls[path]
    state, output = call.state, call.output
    if repeats or state is None or output is None or state.shape != output.shape:
        return False
    if state.integers is not None or not recording.flops(call.operations):
        return False
    pending, seen = [output], {output}
    while pending:
        operation = pending.pop().operation
        if operation is not None and operation.number in call.operations and not operation.flops:
            pending += [value for value in operation.operands if value not in seen]
            seen.update(operation.operands)
    return state in seen


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def find_blocks(
    model: nn.Module, recording: Recording, skipped: Collection[str], refused: Collection[str]
) -> list[Group]:
    """Return the innermost residual blocks that are not `refused`.

    An item of a list comes before a module that is an attribute.
    """
    calls = recording.calls

    def is_item(path: str) -> bool:
        return isinstance(model.get_submodule(_parent(path)), nn.Sequential | nn.ModuleList)

    def overlaps(path: str, others: Collection[str]) -> bool:
        return any(is_within(path, other) or is_within(other, path) for other in others)

    block_paths: list[str] = []
    for path in sorted(filter(None, calls), key=lambda p: (not is_item(p), -p.count("."))):
        is_removable = is_item(path) or calls[path][0].has_one_argument
        is_block = is_removable and any(True for _ in model.get_submodule(path).children())
        if is_block and path not in refused and not overlaps(path, block_paths):
            block_paths += [path] * _is_residual(recording, path)
    blocks, groups = {path for path in block_paths if not overlaps(path, skipped)}, []
    for parent in dict.fromkeys(_parent(path) for path in calls if path in blocks):
        siblings = [path for path in calls if path and _parent(path) == parent]
        container = model.get_submodule(parent)
        for gated, neighbours in itertools.groupby(siblings, blocks.__contains__):
            run = [*neighbours]
            # Code that loops over a list often reads its first item.
            fewest = int(isinstance(container, nn.ModuleList) and len(run) == len(container))
            if gated:
                groups.append(Group(run[0], "blocks", len(run), blocks=run, fewest=fewest))
    return groups
