"""Runs of residual blocks: neighbours that keep their input's shape and have a way round."""

import copy
import itertools
from collections.abc import Collection

import torch
from torch import nn

from fastsb.compression._conversion._groups import Group, is_within
from fastsb.compression._conversion._tracing import Call, Calls, first_tensor


@torch.no_grad()
def _is_residual(block: nn.Module, calls: list[Call]) -> bool:
    """Whether the input still reaches the output once every weight matrix is zero."""
    (args, kwargs), y = (calls[0].args, calls[0].kwargs), first_tensor(calls[0].output)
    if len(calls) > 1 or (h := first_tensor(args)) is None or y is None or y.shape != h.shape:
        return False
    if not (h.is_floating_point() and calls[0].flops and any(block.children())):
        return False
    block, generator = copy.deepcopy(block), torch.Generator().manual_seed(0)
    for weight in block.parameters():
        weight.mul_(weight.dim() < 2)
    states = (torch.randn(h.shape, generator=generator, device="cpu") for _ in range(2))
    try:
        first, second = (first_tensor(block(state, *args[1:], **kwargs)) for state in states)
    except (RuntimeError, ValueError, IndexError):  # as with a cache that has grown since
        return False
    return first is not None and second is not None and not torch.allclose(first, second)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def find_blocks(model: nn.Module, calls: Calls, skipped: Collection[str]) -> list[Group]:
    """The innermost ones. An item of a list comes before a module that is an attribute."""

    def is_item(path: str) -> bool:
        return isinstance(model.get_submodule(_parent(path)), nn.Sequential | nn.ModuleList)

    def overlaps(path: str, others: Collection[str]) -> bool:
        return any(is_within(path, other) or is_within(other, path) for other in others)

    found: list[str] = []
    for path in sorted(filter(None, calls), key=lambda p: (not is_item(p), -p.count("."))):
        own = calls[path][0]
        removable = is_item(path) or (len(own.args) == 1 and not own.kwargs)  # for an nn.Identity
        block = model.get_submodule(path)
        if removable and not overlaps(path, found) and _is_residual(block, calls[path]):
            found.append(path)
    blocks, groups = {path for path in found if not overlaps(path, skipped)}, []
    for parent in dict.fromkeys(_parent(path) for path in calls if path in blocks):
        siblings = [path for path in calls if path and _parent(path) == parent]
        container = model.get_submodule(parent)
        for gated, each in itertools.groupby(siblings, blocks.__contains__):
            run = [*each]
            # Code that loops over a list often reads its first item.
            fewest = int(isinstance(container, nn.ModuleList) and len(run) == len(container))
            if gated and len(run) > fewest:
                groups.append(Group(run[0], "blocks", len(run), blocks=run, fewest=fewest))
    return groups
