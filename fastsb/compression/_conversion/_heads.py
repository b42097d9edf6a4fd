"""Attention heads: the outputs of a module's first projections, and the inputs of the next."""

from typing import Any

import torch
from torch import nn

from fastsb.compression._conversion._groups import Group
from fastsb.compression._conversion._tracing import Calls
from fastsb.compression._removal import HEAD_COUNTS, Axis


def _number(module: nn.Module, *names: str) -> int | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def is_attention(module: nn.Module) -> bool:
    """Enclosing modules often repeat the number of heads, but hold no projections themselves."""
    projects = any(isinstance(child, nn.Linear) for child in module.children())
    named = any(word in type(module).__name__.lower() for word in ("attention", "attn"))
    counts = _number(module, *HEAD_COUNTS, "head_dim") is not None
    return projects and counts and (named or not any(map(is_attention, module.children())))


def _heads(path: str, module: nn.Module, linears: dict[str, Any]) -> Group | None:
    """`linears` are those that run from the module's start: q, k and v, or all three in one."""
    for count in (3, 1):
        if len(linears) <= count:
            continue
        *makers, reader = [*linears][: count + 1]
        width = linears[reader].in_features
        heads = _number(module, *HEAD_COUNTS) or width // (_number(module, "head_dim") or 1)
        fits = all(linears[maker].out_features == 3 * width // count for maker in makers)
        if fits and heads and width % heads == 0:
            units = torch.arange(heads, device="cpu").repeat_interleave(width // heads)
            axes = {Axis(maker, "out"): units.repeat(3 // count) for maker in makers}
            return Group(path, "heads", heads, axes | {Axis(reader, "in"): units})
    return None


def find_heads(model: nn.Module, calls: Calls) -> tuple[list[Group], dict[str, str]]:
    """The groups, and by label the reasons against others."""
    modules = {path: model.get_submodule(path) for path in calls}
    linears = {path: m for path, m in modules.items() if isinstance(m, nn.Linear)}
    groups: list[Group] = []
    left = {}
    for path, module in reversed(modules.items()):  # an inner module comes before its owner
        if not is_attention(module):
            continue
        label, start = Group(path, "heads", 0).label, calls[path][0].start
        later = {name: m for name, m in linears.items() if calls[name][0].start > start}
        if isinstance(module, nn.MultiheadAttention):
            left[label] = "nn.MultiheadAttention needs heads that add up to its input's width"
        elif not (group := _heads(path, module, later)):
            left[label] = "its first linear layers are not query, key and value of one size"
        elif not any(group.axes.keys() & other.axes.keys() for other in groups):
            groups.insert(0, group)
    return groups, left
