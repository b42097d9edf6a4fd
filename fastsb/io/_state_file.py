"""Any module as its state alone, and loading a file into a model that the user has built."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastsb import _compat
from fastsb._attributes import Plain
from fastsb._container import Header, Tensors
from fastsb._structure import removals_of, repeat_removals
from fastsb._types import Json, JsonObject
from fastsb.io import _architecture, _model_file, _module_records, _old_data
from fastsb.io._floats import FloatFormat, format_of, set_format
from fastsb.nn import (
    AdaptiveDepth,
    KeptBlocks,
    PlainLayers,
    ScheduledModule,
    adopt_stored_layouts,
    adopting_residuals,
    copy_of,
    find_variational,
    unwrapped,
)

STATE = "state_dict"  # This is the `type` of the model in such a file.
_plain = _compat.without_compile_wrappers


def _replacements(model: nn.Module) -> JsonObject:
    """Return the modules that `compress` put in place of fastsb's layers, outer ones first."""
    replacements = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) is PlainLayers:
            replacements[name] = _architecture.Description(module).node
        elif type(module) is KeptBlocks:
            replacements[name] = {"type": "KeptBlocks", "rates": module.rates}
    return replacements


def _tied_names(state: Tensors) -> dict[str, str]:
    """Return the first name of each tensor that has several, by its later ones."""
    firsts, tied = dict[tuple[object, ...], str](), {}
    for name, value in state.items():
        key = value.data_ptr(), value.shape, value.stride(), value.dtype
        if value.numel() and (first := firsts.setdefault(key, name)) != name:
            tied[name] = first
    return tied


def serialise_state(model: nn.Module, reason: str) -> bytes:
    """Return a file with the model's state alone. `reason` says why it has no architecture."""
    model = unwrapped(model)
    state = {_plain(name): value for name, value in _model_file.dense_state(model).items()}
    tied = _tied_names(state)
    state = {name: value for name, value in state.items() if name not in tied}
    rounded = {m.weight.data_ptr() for m in model.modules() if format_of(m)}  # type: ignore[operator]
    node = {
        "type": STATE,
        "class": type(model).__name__,
        "reason": reason,
        "modules": _module_records.describe(model),
        "replaced": _replacements(model),
        "removals": removals_of(model),
        "tied": tied,
        "shapes": {name: [*t.shape] for name, t in state.items() if t.data_ptr() in rounded},
    }
    return _model_file.write(model, {"model": node}, state)


class StoredState(NamedTuple):
    """A network's file, as `load_into` needs it.

    Attributes:
        modules: The classes and attributes of the modules. A state in format 4 has none.
        old_settings: What a state in format 4 has instead.
        replaced: By path: the layers that stand there, on the meta device, or the keep rates of the
            blocks that are left.
        own_names: Whether the tensors are named as in the model that was saved, and not as in the
            one that the file rebuilds.
        removals: The channels, heads and blocks that `compress` took out of a converted model.
        has_sure_dtypes: Whether the file's checksum covers the tensors' dtypes.
    """

    tensors: Tensors
    modules: _module_records.Records
    old_settings: dict[str, str] | None
    formats: dict[str, FloatFormat]
    replaced: dict[str, nn.Module | list[float]]
    own_names: bool
    removals: dict[str, list[Json]]
    has_sure_dtypes: bool


def read_state(header: Header, tensors: Tensors) -> StoredState:
    node, formats = header["model"], {n: FloatFormat(*f) for n, f in header["packed"].items()}
    removals = {path: [*records] for path, records in node.get("removals", {}).items()}
    common: JsonObject = {"removals": removals, "has_sure_dtypes": not _old_data.is_old(header)}
    if node["type"] != STATE:
        model, rest = _model_file.assemble_with_rest(header, tensors)
        state = _model_file.state_of(model) | rest
        modules = _module_records.describe(model)
        return StoredState(state, modules, None, formats, {}, own_names=False, **common)
    shapes = {name: torch.Size(shape) for name, shape in node["shapes"].items()}
    replaced = {
        path: [*map(float, part["rates"])]
        if part["type"] == "KeptBlocks"
        else _architecture.build(part)
        for path, part in node["replaced"].items()
    }
    state = _model_file.unpacked(header, tensors, shapes)
    state |= {name: state[first] for name, first in node.get("tied", {}).items()}
    if _old_data.is_old(header):
        return StoredState(state, {}, dict(node["settings"]), formats, replaced, True, **common)
    modules = _module_records.checked(node["modules"])
    return StoredState(state, modules, None, formats, replaced, own_names=True, **common)


def _replace(holder: nn.Module, stored: StoredState, undo: list[tuple[str, nn.Module]]) -> None:
    """Put the stored replacements into the model, which is the child "model" of `holder`."""
    for path, part in stored.replaced.items():
        where = f"model.{path}".removesuffix(".")
        try:
            old = holder.get_submodule(where)
        except AttributeError:
            raise ValueError(f"it has no module {path}") from None
        if isinstance(part, list):
            if not isinstance(stack := unwrapped(old), AdaptiveDepth | KeptBlocks):
                raise ValueError(f"{path} must be an AdaptiveDepth, and is a {type(old).__name__}")
            part = KeptBlocks([*stack.blocks][: len(part)], part, bool(stack.adds_residual))
        undo.append((where, old))
        holder.set_submodule(where, part)


def _stored_residuals(model: nn.Module, stored: StoredState) -> dict[str, bool]:
    """Return the file's values of `adds_residual`, by the paths that the stacks have in `model`."""
    if stored.old_settings is not None:
        return _old_data.stored_residuals(stored.old_settings)
    residuals = {
        path: bool(record["attributes"]["adds_residual"])
        for path, record in stored.modules.items()
        if "adds_residual" in record.get("attributes", {})
    }
    if stored.own_names or not find_variational(model, AdaptiveDepth):
        return residuals
    prefixes = _described(model).prefixes
    paths = {_plain(p): prefixes[m][:-1] for p, m in model.named_modules() if m in prefixes}
    return {path: residuals[rebuilt] for path, rebuilt in paths.items() if rebuilt in residuals}


def _described(model: nn.Module) -> _architecture.Description:
    try:
        return _architecture.Description(model)
    except TypeError as error:
        raise ValueError(f"the file holds layers that run one after another: {error}") from None


def _compare_modules(model: nn.Module, stored: StoredState) -> list[tuple[nn.Module, str, Plain]]:
    """Raise ValueError if the model's modules differ from the stored ones, and else return the
    attributes to take from the file.
    """
    if stored.old_settings is None:
        return _module_records.compare(model, stored.modules)
    _old_data.check_settings(model, stored.old_settings, _architecture.arguments_of)
    return []


def _stored_names(model: nn.Module, stored: StoredState) -> dict[str, str]:
    """Return the file's name for each entry of the model's state_dict."""
    names = {name: _plain(name) for name in _model_file.state_of(model)}
    if not stored.own_names:
        described = _described(model)
        names = {name: described.stored_name(model, name) for name in names}
        _compare_modules(_architecture.build(described.node), stored)
    for path, module in model.named_modules():
        for last in getattr(module, "_optional_state", ()):
            name = f"{path}.{last}".removeprefix(".")
            names.pop(name, None)
            names |= {name: _plain(name)} if _plain(name) in stored.tensors else {}
    return names


def _matching_state(
    model: nn.Module, stored: StoredState, names: dict[str, str]
) -> dict[str, Tensor]:
    state, owners = _model_file.state_of(model), dict[tuple[Json, ...], str]()
    dtypes = {value.dtype for value in stored.tensors.values()}
    for name in sorted(stored.tensors.keys() - names.values()):
        # A layer that runs twice has two names in the rebuilt model.
        if stored.own_names or name.startswith(_architecture.UNUSED):
            raise ValueError(f"it has no {name.removeprefix(_architecture.UNUSED)}")
    for name, stored_name in names.items():
        if (value := stored.tensors.get(stored_name)) is None:
            raise ValueError(f"the file has no {name}")
        present = state.get(name, value)
        if not (stored.has_sure_dtypes and torch.can_cast(value.dtype, present.dtype)):
            _model_file.check_dtype(name, present.dtype, value.dtype)
        if not stored.has_sure_dtypes:
            _old_data.check_half_precision(name, present.dtype, value.dtype, dtypes)
        if is_lazy(present):
            continue
        if present.shape != value.shape:
            raise ValueError(
                f"{name} must have shape {tuple(value.shape)}, and has {tuple(present.shape)}"
            )
        first = owners.setdefault((present.data_ptr(), present.shape, present.stride()), name)
        if present.data_ptr() and not _same(value, stored.tensors[names[first]]):
            raise ValueError(f"it ties {name} to {first}, and the file does not")
    state.clear()  # Clearing the dict keeps its metadata.
    state.update({name: stored.tensors[stored_name] for name, stored_name in names.items()})
    return state


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or bool(((a == b) | (a.isnan() & b.isnan())).all())


def load_into(model: nn.Module, stored: StoredState, source: object) -> nn.Module:
    """Load the stored state into the model, which is left unchanged unless the whole file fits."""
    # Neither a removal nor a change of the gates can be undone, so a copy goes first.
    if stored.removals or find_variational(model, ScheduledModule):
        _load_into(copy_of(model), stored, source)
    return _load_into(model, stored, source)


def _load_into(model: nn.Module, stored: StoredState, source: object) -> nn.Module:
    holder, undo = nn.ModuleDict({"model": unwrapped(model)}), list[tuple[str, nn.Module]]()
    like = next(model.parameters(), torch.empty(0))
    try:
        repeat_removals(holder["model"], stored.removals, _old_data.upgraded_removal)
        adopt_stored_layouts(holder["model"], stored.tensors)
        with adopting_residuals(holder["model"], _stored_residuals(holder["model"], stored)):
            _replace(holder, stored, undo)
            adjusted = _compare_modules(holder["model"], stored) if stored.own_names else []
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
    for module, name, value in adjusted:
        vars(module)[name] = value
    for name, stored_name in names.items():
        if form := stored.formats.get(stored_name):
            set_format(inner.get_submodule(name.rpartition(".")[0]), form)
    return (model if inner is unwrapped(model) else inner).eval()
