"""Any module as its state alone, and loading a file into a model that the user has built."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastsb import _compat
from fastsb._container import Header, Tensors
from fastsb.compression import (
    FloatFormat,
    KeptBlocks,
    PlainLayers,
    format_of,
    removals_of,
    repeat_removals,
    set_format,
)
from fastsb.io import _architecture, _model_file, _old_data
from fastsb.nn import AdaptiveDepth, copy_of, unwrapped

STATE = "state_dict"  # the `type` of such a file's model
_plain = _compat.without_compile_wrappers


def _replacements(model: nn.Module) -> dict[str, Any]:
    """What `compress` put in place of fastsb's layers, outer ones first."""
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) is PlainLayers:
            found[name] = _architecture.Description(module).node
        elif type(module) is KeptBlocks:
            found[name] = {"type": "KeptBlocks", "rates": module.rates}
    return found


def serialise_state(model: nn.Module, reason: str) -> bytes:
    """`reason` says why the file has no architecture."""
    model = unwrapped(model)
    state = {_plain(name): value for name, value in _model_file.dense_state(model).items()}
    rounded = {m.weight.data_ptr() for m in model.modules() if format_of(m)}  # type: ignore[operator]
    node = {
        "type": STATE,
        "class": type(model).__name__,
        "reason": reason,
        "settings": _architecture.settings(model),
        "replaced": _replacements(model),
        "removals": removals_of(model),
        "shapes": {name: [*t.shape] for name, t in state.items() if t.data_ptr() in rounded},
    }
    return _model_file.write(model, {"model": node}, state)


class StoredState(NamedTuple):
    """A network's file, as `load_into` needs it.

    Attributes:
        replaced: By path: the layers that stand there, on the meta device, or the keep rates of the
            blocks that are left.
        own_names: Whether the tensors are named as in the model that was saved, and not as in the
            one that the file rebuilds.
        removals: The channels, heads and blocks that `compress` took out of a converted model.
        has_sure_dtypes: Whether the file's checksum covers the tensors' dtypes.
    """

    tensors: Tensors
    settings: dict[str, str]
    formats: dict[str, FloatFormat]
    replaced: dict[str, nn.Module | list[float]]
    own_names: bool
    removals: dict[str, list[Any]]
    has_sure_dtypes: bool


def read_state(header: Header, tensors: Tensors) -> StoredState:
    node, formats = header["model"], {n: FloatFormat(*f) for n, f in header["packed"].items()}
    removals = {path: [*records] for path, records in node.get("removals", {}).items()}
    common: dict[str, Any] = {"removals": removals, "has_sure_dtypes": not _old_data.is_old(header)}
    if node["type"] != STATE:
        model, rest = _model_file.assemble_with_rest(header, tensors)
        state = model.state_dict() | rest
        return StoredState(
            state, _architecture.settings(model), formats, {}, own_names=False, **common
        )
    shapes = {name: torch.Size(shape) for name, shape in node["shapes"].items()}
    replaced = {
        path: [*map(float, part["rates"])]
        if part["type"] == "KeptBlocks"
        else _architecture.build(part)
        for path, part in node["replaced"].items()
    }
    state = _model_file.unpacked(header, tensors, shapes)
    return StoredState(state, dict(node["settings"]), formats, replaced, own_names=True, **common)


def _replace(holder: nn.Module, stored: StoredState, undo: list[tuple[str, nn.Module]]) -> None:
    """The model is the holder's "model"."""
    for path, part in stored.replaced.items():
        where = f"model.{path}".removesuffix(".")
        try:
            old = holder.get_submodule(where)
        except AttributeError:
            raise ValueError(f"it has no module {path}") from None
        if isinstance(part, list):
            if not isinstance(stack := unwrapped(old), AdaptiveDepth | KeptBlocks):
                raise ValueError(f"{path} must be an AdaptiveDepth, and is a {type(old).__name__}")
            part = KeptBlocks([*stack.blocks][: len(part)], part, stack.adds_residual)
        undo.append((where, old))
        holder.set_submodule(where, part)


def _stored_names(model: nn.Module, stored: StoredState) -> dict[str, str]:
    """For each entry of the model's state_dict, once the two are known to have the same layers."""
    names, like = {name: _plain(name) for name in model.state_dict()}, model
    if not stored.own_names:
        try:
            described = _architecture.Description(model)
        except TypeError as error:
            raise ValueError(f"the file holds layers that run one after another: {error}") from None
        names = {name: described.stored_name(model, name) for name in names}
        like = _architecture.build(described.node)
    own = _architecture.settings(like)
    lazy = any(map(is_lazy, model.parameters()))  # such layers learn their sizes as they load
    for key in () if lazy else own | stored.settings:
        if own.get(key) != stored.settings.get(key):
            found, wanted = own.get(key, "absent"), stored.settings.get(key, "absent")
            raise ValueError(f"{key} must be {wanted}, and is {found}")
    for path, module in model.named_modules():
        for last in getattr(module, "_optional_state", ()):
            name = f"{path}.{last}".removeprefix(".")
            names.pop(name, None)
            names |= {name: _plain(name)} if _plain(name) in stored.tensors else {}
    return names


def _matching_state(model: nn.Module, stored: StoredState, names: dict[str, str]) -> Any:
    state, owners = model.state_dict(), dict[tuple[Any, ...], str]()
    dtypes = {value.dtype for value in stored.tensors.values()}
    for name in sorted(stored.tensors.keys() - names.values()):
        # Among the rebuilt model's names, a layer that runs twice has two.
        if stored.own_names or name.startswith(_architecture.UNUSED):
            raise ValueError(f"it has no {name.removeprefix(_architecture.UNUSED)}")
    for name, stored_name in names.items():
        if (value := stored.tensors.get(stored_name)) is None:
            raise ValueError(f"the file has no {name}")
        own = state.get(name, value)
        if not (stored.has_sure_dtypes and torch.can_cast(value.dtype, own.dtype)):
            _model_file.check_dtype(name, own.dtype, value.dtype)
        if not stored.has_sure_dtypes:
            _old_data.check_half_precision(name, own.dtype, value.dtype, dtypes)
        if is_lazy(own):
            continue
        if own.shape != value.shape:
            raise ValueError(
                f"{name} must have shape {tuple(value.shape)}, and has {tuple(own.shape)}"
            )
        first = owners.setdefault((own.data_ptr(), own.shape, own.stride()), name)
        if own.data_ptr() and not _same(value, stored.tensors[names[first]]):
            raise ValueError(f"it ties {name} to {first}, and the file does not")
    state.clear()  # and keeps its metadata
    state.update({name: stored.tensors[stored_name] for name, stored_name in names.items()})
    return state


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or bool(((a == b) | (a.isnan() & b.isnan())).all())


def load_into(model: nn.Module, stored: StoredState, source: object) -> nn.Module:
    """Changes nothing unless the whole file fits."""
    if stored.removals:  # those cannot be undone, so a copy goes first
        _load_into(copy_of(model), stored, source)
    return _load_into(model, stored, source)


def _load_into(model: nn.Module, stored: StoredState, source: object) -> nn.Module:
    holder, undo = nn.ModuleDict({"model": unwrapped(model)}), list[tuple[str, nn.Module]]()
    like = next(model.parameters(), torch.empty(0))
    try:
        repeat_removals(holder["model"], stored.removals)
        _replace(holder, stored, undo)
        names = _stored_names(holder["model"], stored)
        state = _matching_state(holder["model"], stored, names)
    except ValueError as error:
        for where, old in reversed(undo):
            holder.set_submodule(where, old)
        raise ValueError(
            f"into must be built as the model in {source} was, and the {type(model).__name__} is "
            f"not: {error}; it is unchanged"
        ) from None
    inner = holder["model"]
    for part in stored.replaced.values():
        if isinstance(part, nn.Module) and not like.is_meta:
            part.to_empty(device=like.device).to(like.dtype)
    inner.load_state_dict(state, assign=like.is_meta)
    for name, stored_name in names.items():
        if form := stored.formats.get(stored_name):
            set_format(inner.get_submodule(name.rpartition(".")[0]), form)
    return (model if inner is unwrapped(model) else inner).eval()
