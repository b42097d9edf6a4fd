"""Takes channels, heads and blocks out of a model of any class, in place."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
AFFINE = (nn.Linear, *CONVOLUTIONS)
PER_CHANNEL = (_compat.NormBase, nn.PReLU)
# The names that attention modules and stacks of layers commonly give to their sizes.
HEAD_COUNTS = "num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads"
_HEAD_WIDTHS = "all_head_size", "attn_dim", "inner_dim", "dim"
_BLOCK_COUNTS = "num_layers", "n_layers", "num_hidden_layers"
# A plain list on the model, so that it needs nothing of fastsb's.
_RECORD = "_fastsb_removals"


class Axis(NamedTuple):
    """The "in" or "out" channels of the layer at `path`."""

    path: str
    side: str


def is_depthwise(layer: Any) -> bool:
    return isinstance(layer, CONVOLUTIONS) and (
        1 < layer.groups == layer.in_channels == layer.out_channels
    )


def conv_groups(layer: Any) -> int:
    """Each must keep the same positions. A depthwise layer loses whole groups instead."""
    return layer.groups if isinstance(layer, CONVOLUTIONS) and not is_depthwise(layer) else 1


def _size_name(layer: nn.Module, side: str) -> str:
    if isinstance(layer, AFFINE):
        return f"{side}_features" if isinstance(layer, nn.Linear) else f"{side}_channels"
    if isinstance(layer, PER_CHANNEL):
        return "num_parameters" if isinstance(layer, nn.PReLU) else "num_features"
    raise ValueError(f"a {type(layer).__name__} has no channels to remove")


def axis_size(layer: nn.Module, side: str) -> int:
    return getattr(layer, _size_name(layer, side))


def _select(layer: nn.Module, name: str, dim: int, kept: Tensor) -> None:
    if (old := getattr(layer, name, None)) is not None:
        new = old.detach().index_select(dim, kept.nonzero()[:, 0].to(old.device))
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)


def _keep_channels(layer: Any, side: str, kept: Tensor) -> None:
    """A weight's first axis has all of one side's channels, and its second one group's."""
    count, name = int(kept.sum()), _size_name(layer, side)
    if is_depthwise(layer):
        layer.in_channels = layer.groups = count
        _select(layer, "weight", 0, kept)
    elif (side == "out") != getattr(layer, "transposed", False):
        _select(layer, "weight", 0, kept)
    else:
        _select(layer, "weight", 1, kept[: len(kept) // conv_groups(layer)])
    for each in ("bias", "running_mean", "running_var") if side == "out" else ():
        _select(layer, each, 0, kept)
    setattr(layer, name, count)


def _update(holder: Any, names: Iterable[str], old: int, new: int) -> None:
    for name in names:
        if type(value := getattr(holder, name, None)) is int and value == old:
            setattr(holder, name, new)


def _remove_block(model: nn.Module, path: str) -> None:
    model.get_submodule(path)
    outer, _, name = path.rpartition(".")
    parent: Any = model.get_submodule(outer)
    if not isinstance(parent, nn.Sequential | nn.ModuleList):
        return setattr(parent, name, nn.Identity().train(parent.training))
    owner = model.get_submodule(outer.rpartition(".")[0])
    for holder in (owner, getattr(owner, "config", None)):
        _update(holder, _BLOCK_COUNTS, len(parent), len(parent) - 1)
    if [*_compat.children(parent)] == [*map(str, range(len(parent)))]:
        del parent[int(name)]  # and numbers the others afresh
    else:
        delattr(parent, name)


class Removal(NamedTuple):
    """Attributes:
    channels: For each axis, which of them stay.
    heads: For each attention module: the size of a head, and their number before and after.
    blocks: Those that go, the last of a container first.
    """

    channels: dict[Axis, Tensor]
    heads: dict[str, list[int]]
    blocks: list[str]

    def apply(self, model: nn.Module) -> nn.Module:
        # A grouped layer could pass for a depthwise one between its two sides, so "out" is first.
        for (path, side), kept in sorted(self.channels.items(), key=lambda c: c[0].side == "in"):
            _keep_channels(model.get_submodule(path), side, kept)
        for path, (size, old, new) in self.heads.items():
            _update(model.get_submodule(path), HEAD_COUNTS, old, new)
            _update(model.get_submodule(path), _HEAD_WIDTHS, old * size, new * size)
        for path in self.blocks:
            _remove_block(model, path)
        sizes = [[*axis, len(kept), int(kept.sum())] for axis, kept in self.channels.items()]
        record = {"channels": sizes, "heads": self.heads, "blocks": self.blocks}
        setattr(model, _RECORD, [*vars(model).get(_RECORD, ()), record])
        return model


def removals_of(model: nn.Module) -> dict[str, list[Any]]:
    """As JSON: by path, the sizes that each removal left, in order."""
    found = {path: vars(module).get(_RECORD) for path, module in model.named_modules()}
    return {_compat.without_compile_wrappers(p): each for p, each in found.items() if each}


def _first_channels(model: nn.Module, axis: Axis, old: int, new: int) -> Tensor:
    layer = model.get_submodule(axis.path)
    if (size := axis_size(layer, axis.side)) != old:
        raise ValueError(f"{axis.path} must have {old} {axis.side}puts, and has {size}")
    groups, new = conv_groups(layer), _checks.integer("a size", new, 1, old)
    return torch.arange(old, device="cpu") % (old // groups) < new // groups


def repeat_removals(model: nn.Module, removals: dict[str, list[Any]]) -> None:
    """Gives a model the shapes of `removals_of` another, unless it has them already."""
    try:
        for path, records in reversed(removals.items()):
            part = model.get_submodule(path)
            for record in records[len(vars(part).get(_RECORD, ())) :]:
                channels = {
                    Axis(*axis): _first_channels(part, Axis(*axis), old, new)
                    for *axis, old, new in record["channels"]
                }
                Removal(channels, record["heads"], record["blocks"]).apply(part)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it cannot be given the stored sizes ({error})") from None
