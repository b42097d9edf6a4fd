"""Takes channels, heads and blocks out of a model of any class, in place."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict, cast

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb._container import Header
from fastsb._structure._attention import open_attention

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_SIZED_BY_TENSORS = (
    *(nn.Linear, *_CONVOLUTIONS, _compat.NormBase),
    *(nn.PReLU, nn.Embedding, nn.MultiheadAttention),
)
# The name of a count of blocks has one of these words, and otherwise only fillers or the path's.
_BLOCK_WORDS, _FILLERS = {"layer", "layers", "blocks", "depth"}, {"n", "num", "hidden", "of"}
# The record is a plain list on the model, so that it needs nothing of fastsb's.
_RECORD = "_fastsb_removals"


class Axis(NamedTuple):
    """An axis of a tensor of the module at `path`. For a norm without any it is `num_features`."""

    path: str
    name: str
    dim: int


class Record(TypedDict):
    """The sizes before and after one removal, and the paths of the blocks that it took out."""

    tensors: list[tuple[str, str, int, int, int]]
    attributes: list[tuple[str, str, int, int]]
    blocks: list[str]


def size_attributes(module: nn.Module) -> dict[str, int]:
    """Return the plain integers of a module whose sizes `keep_entries` does not know about."""
    if isinstance(module, _SIZED_BY_TENSORS):
        return {}
    return {name: value for name, value in vars(module).items() if type(value) is int and value > 1}


def _is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, _CONVOLUTIONS) and layer.groups > 1 and layer.weight.shape[1] == 1


def keep_entries(layer: nn.Module, kept: Mapping[tuple[str, int], Tensor]) -> None:
    """Keep the marked entries along each (name, dim), and update the sizes of torch's layers."""
    is_depthwise = _is_depthwise(layer)
    per_group = len(cast(Tensor, layer.weight)) // cast(int, layer.groups) if is_depthwise else 0
    for (name, dim), stays in kept.items():
        if isinstance(old := getattr(layer, name), int):
            setattr(layer, name, int(stays.sum()))
            continue
        new = old.detach().index_select(dim, stays.nonzero()[:, 0].to(old.device))
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, _CONVOLUTIONS):
        layer.groups = len(layer.weight) // per_group if per_group else layer.groups
        sizes = len(layer.weight), layer.weight.shape[1] * layer.groups
        layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes
    elif isinstance(layer, _compat.NormBase):
        layer.num_features = int(next(iter(kept.values())).sum())
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
    elif isinstance(layer, nn.Embedding):
        layer.num_embeddings, layer.embedding_dim = layer.weight.shape
    elif isinstance(layer, nn.MultiheadAttention):
        packed = layer.in_proj_weight
        width = len(layer.q_proj_weight) if packed is None else len(packed) // 3
        if width < layer.num_heads * layer.head_dim:
            layer.num_heads = width // layer.head_dim
            open_attention(layer)


def axes_of_side(layer: nn.Module, side: str, entries: Tensor) -> dict[tuple[str, int], Tensor]:
    """Spread a value for each "in" or "out" channel of one of torch's layers over its tensors."""
    is_first = (side == "out") != getattr(layer, "transposed", False) or _is_depthwise(layer)
    axes = {("weight", 0): entries}
    if not is_first:
        axes = {("weight", 1): entries[: len(entries) // getattr(layer, "groups", 1)]}
    axes |= {
        (name, 0): entries for name in ("bias", "running_mean", "running_var") if side == "out"
    }
    present = {
        key: key_axes for key, key_axes in axes.items() if getattr(layer, key[0], None) is not None
    }
    return present or {("num_features", 0): entries}


def _settings(model: nn.Module, path: str) -> Iterator[dict[str, object]]:
    """Yield the attributes of the list's owner, and of each `config` from there to the top."""
    parts, seen = path.split(".")[:-1], set[int]()
    yield vars(model.get_submodule(".".join(parts)))
    for count in range(len(parts), -1, -1):
        config = vars(model.get_submodule(".".join(parts[:count]))).get("config")
        if hasattr(config, "__dict__") and id(config) not in seen:
            seen.add(id(config))
            yield vars(config)


def _forget_block(settings: dict[str, object], path: str, index: int, count: int) -> None:
    """Lower the count of the blocks, and shorten the lists that have an entry for each."""
    in_path, counts, is_shared = {*re.split(r"[._]", path)}, dict[str, int](), False
    for name, value in settings.items():
        words = {*name.split("_")}
        if words & _BLOCK_WORDS and isinstance(value, list) and len(value) == count:
            settings[name] = value[:index] + value[index + 1 :]
        if type(value) is not int or not words & _BLOCK_WORDS:
            continue
        if value == count and (others := words - _BLOCK_WORDS - _FILLERS) <= in_path:
            counts[name] = len(others)
        is_shared |= value >= count and "decoder" in words - in_path
    # `decoder_layers` is meant for a decoder, even if `num_layers` has the same value. The latter
    # may also size the decoder's cache, and so it never falls below the former.
    if counts and (max(counts.values()) or not is_shared):
        settings |= {name: count - 1 for name in counts if counts[name] == max(counts.values())}


def _renumber(blocks: Sequence[nn.Module], removed: int) -> None:
    """Lower each attribute that holds its block's position, such as the index into a cache."""
    parts = [dict(block.named_modules()) for block in blocks]
    for path, module in parts[-1].items():
        for name in vars(module):
            values = [vars(part[path]).get(name) if path in part else None for part in parts]
            if all(type(value) is int and value == index for index, value in enumerate(values)):
                for index in range(removed + 1, len(blocks)):
                    setattr(parts[index][path], name, index - 1)


def _remove_block(model: nn.Module, path: str) -> None:
    model.get_submodule(path)
    outer, _, name = path.rpartition(".")
    parent = model.get_submodule(outer)
    if not isinstance(parent, nn.Sequential | nn.ModuleList):
        return setattr(parent, name, nn.Identity().train(parent.training))
    names = [*_compat.children(parent)]
    for settings in _settings(model, outer):
        _forget_block(settings, outer, names.index(name), len(names))
    _renumber([*parent], names.index(name))
    if names == [*map(str, range(len(parent)))]:
        del parent[int(name)]  # Deleting a block renumbers the later ones.
    else:
        delattr(parent, name)


def _size(model: nn.Module, axis: Axis) -> int:
    value = getattr(model.get_submodule(axis.path), axis.name)
    return value if isinstance(value, int) else value.shape[axis.dim]


class Removal(NamedTuple):
    """Describes what to take out of a model.

    Attributes:
        entries: For each axis, which of its entries stay.
        attributes: The new value of each integer, by its module's path and its name.
        blocks: The paths of the blocks to remove, with the last of a container first.
    """

    entries: dict[Axis, Tensor]
    attributes: dict[tuple[str, str], int]
    blocks: list[str]

    def apply(self, model: nn.Module) -> nn.Module:
        record = Record(tensors=[], attributes=[], blocks=self.blocks)
        by_layer: dict[str, dict[tuple[str, int], Tensor]] = {}
        for axis, kept in self.entries.items():
            by_layer.setdefault(axis.path, {})[axis[1:]] = kept
            record["tensors"].append((*axis, len(kept), int(kept.sum())))
        for path, layer_axes in by_layer.items():
            keep_entries(model.get_submodule(path), layer_axes)
        for (path, name), new in self.attributes.items():
            record["attributes"].append((path, name, getattr(model.get_submodule(path), name), new))
            setattr(model.get_submodule(path), name, new)
        for path in self.blocks:
            _remove_block(model, path)
        setattr(model, _RECORD, [*vars(model).get(_RECORD, ()), record])
        return model


def removals_of(model: nn.Module) -> dict[str, list[Record]]:
    """Return the records of each removal in order, by the path of the module that it changed."""
    records = {path: vars(module).get(_RECORD) for path, module in model.named_modules()}
    return {_compat.without_compile_wrappers(p): record for p, record in records.items() if record}


def _repeated(model: nn.Module, record: Record) -> Removal:
    """Return a removal that leaves the recorded sizes, and keeps the first entries."""
    removal = Removal({}, {}, record["blocks"])
    for path, name, dim, old, new in record["tensors"]:
        if (size := _size(model, axis := Axis(path, name, dim))) != old:
            raise ValueError(f"{path}.{name} must have {old} entries on axis {dim}, and has {size}")
        removal.entries[axis] = torch.arange(old, device="cpu") < _checks.integer(
            "a size", new, 1, old
        )
    for path, name, old, new in record["attributes"]:
        if size_attributes(model.get_submodule(path)).get(name) == old:
            removal.attributes[path, name] = _checks.integer("a size", new, 1, old)
    return removal


def repeat_removals(
    model: nn.Module,
    removals: Mapping[str, Sequence[Header]],
    upgraded: Callable[[nn.Module, Header], Record],
) -> None:
    """Give a model the shapes of `removals_of` another, unless it has them already.

    `upgraded` brings a record up to date, given the module that it is about to be applied to.
    """
    try:
        for path, records in reversed([*removals.items()]):
            part = model.get_submodule(path)
            for record in records[len(vars(part).get(_RECORD, ())) :]:
                _repeated(part, upgraded(part, record)).apply(part)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it cannot be given the stored sizes ({error})") from None
