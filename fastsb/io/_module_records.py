"""Records each module's class, attributes and hooks, by which `load(into=)` compares models."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TypedDict

from torch import Tensor, jit, nn
from torch.nn.modules.lazy import LazyModuleMixin

from fastsb import _compat
from fastsb._attributes import (
    NotPlainError,
    Plain,
    as_plain,
    function_name,
    is_from,
    own_attributes,
)
from fastsb._structure import changing_hooks, is_layer
from fastsb.io._attribute_use import AttributeUse
from fastsb.nn import AdaptiveDepth

# Attributes with these names change how a model trains, where it runs or how it returns its
# results. They do not change the numbers that it computes in eval().
_INCIDENTAL = re.compile(
    r"dropout|pdrop|(^|_)(path|dir|file|device|dtype)$|gradient_checkpointing"
    r"|^(use_cache|return_dict|output_attentions|output_hidden_states)$"
)
# These are such attributes in torch's and fastsb's layers, or are replaced by stored tensors.
_INCIDENTAL_IN_LAYERS = {
    *("momentum", "sparse", "scale_grad_by_freq", "enable_nested_tensor", "use_nested_tensor"),
    *("prior", "temperature", "start", "start_depth", "initialisation"),
}
_MAX_CHARACTERS = 200  # A longer value, such as a vocabulary, is stored as its hash.


class ModuleRecord(TypedDict, total=False):
    """The entry of one module in a file's header.

    Attributes:
        type: The name of its class, if it is torch's or fastsb's layer or has no parameters. Any
            other class may be renamed and remain the same model.
        attributes: Its plain attributes that a call of the model reads, and those of an object
            that it holds, such as "config.hidden_size".
        patches: The names of its replaced `forward` and of hooks that may change its output.
    """

    type: str
    attributes: dict[str, Plain]
    patches: list[str]


Records = dict[str, ModuleRecord]


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's modules by their paths.

    A compiled module takes the place of its wrapper.
    """
    named = model.named_modules(remove_duplicate=False)
    return {_compat.without_compile_wrappers(path): module for path, module in named}


def _is_from_library(module: nn.Module) -> bool:
    return is_from(module, "torch.", "fastsb.")


def _candidates(module: nn.Module, read: set[str], seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yield the attributes that may decide what the module computes."""
    values = own_attributes(module)
    if isinstance(module, nn.Sequential):
        yield "the order of the layers", [*_compat.children(module)]
    if _is_from_library(module):
        names = read | {*inspect.signature(type(module).__init__).parameters}
        names -= _INCIDENTAL_IN_LAYERS | (
            {"p"} if isinstance(module, _compat.DropoutBase) else set()
        )
        if isinstance(module, AdaptiveDepth) and module.adds_residual is None:
            names -= {"adds_residual"}  # The stack's first call will decide this attribute.
        yield from ((n, v) for n, v in values.items() if n in names and not n.startswith("_"))
        return
    for base in type(module).__mro__:
        for name, value in vars(base).items() if base is not nn.Module else ():
            if isinstance(value, int | float | str) and not name.startswith("_"):
                values.setdefault(name, value)
    for name, value in values.items():
        if name not in read:
            continue
        is_object = hasattr(value, "__dict__") and not (
            callable(value) or isinstance(value, Tensor)
        )
        if not is_object or not (fields := {n for n in vars(value) if n in read}):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            public = sorted(field for field in fields if not field.startswith("_"))
            yield from ((f"{name}.{field}", vars(value)[field]) for field in public)


def _attributes(module: nn.Module, read: set[str], seen: set[int]) -> dict[str, Plain]:
    attributes = {}
    for name, value in _candidates(module, read, seen):
        if name == "forward" or _INCIDENTAL.search(name.rpartition(".")[2]):
            continue
        with suppress(NotPlainError):
            attributes[name] = plain = as_plain(value)
            if len(text := json.dumps(plain, sort_keys=True)) > _MAX_CHARACTERS:
                attributes[name] = (
                    f"a value of hash {hashlib.sha256(text.encode()).hexdigest()[:16]}"
                )
    # A lazy module learns these attributes from its input or from the file.
    if isinstance(module, LazyModuleMixin):
        for name in ("in_features", "in_channels", "num_features"):
            attributes.pop(name, None)
    return attributes


def _replaced_forward(module: nn.Module) -> list[str]:
    is_replaced = "forward" in vars(module) and not isinstance(module, jit.ScriptModule)
    return [function_name(module.forward)] if is_replaced else []


def _describe(model: nn.Module, use: AttributeUse) -> Records:
    records, seen, modules = Records(), set[int](), _modules(model)
    for path, module in modules.items():
        record = records[path] = ModuleRecord()
        parent, _, name = path.rpartition(".")
        is_used = (
            name in use.read or _is_from_library(modules[parent]) or name.isdigit() or not path
        )
        is_stateless = not (_compat.children(module) or [*module.parameters()])
        if is_layer(module) or (is_stateless and is_used):
            record["type"] = (getattr(type(module), "cls_to_become", None) or type(module)).__name__
        if attributes := _attributes(module, use.read, seen):
            record["attributes"] = attributes
    return records


def describe(model: nn.Module) -> Records:
    """Return the records by the modules' paths, without running any of the model's code."""
    records, hooks = _describe(model, AttributeUse(model)), changing_hooks(model)
    for path, module in _modules(model).items():
        own_hooks = [] if isinstance(module, LazyModuleMixin) else hooks.get(module, [])
        if patches := [*_replaced_forward(module), *map(function_name, own_hooks)]:
            records[path]["patches"] = patches
    return {path: record for path, record in records.items() if record}


def checked(records: Records) -> Records:
    """Return the records of a file's header. One of another structure raises an error."""
    for record in records.values():
        parts = record.get("attributes", {}), record.get("patches", [])
        if [*map(type, parts)] != [dict, list]:
            raise ValueError("its record of a module is malformed")
    return records


def _is_same(first: Plain, second: Plain) -> bool:
    # The second comparison makes NaN equal to itself.
    return first == second or json.dumps(first) == json.dumps(second)


def compare(model: nn.Module, stored: Records) -> list[tuple[nn.Module, str, Plain]]:
    """Raise ValueError at the first difference from the model that the records describe.

    An attribute that only one of them has is skipped, since versions of a library differ in those.

    Returns:
        The attributes that were adjusted in use, each as its module, name and stored value.
    """
    use, modules, adjusted = AttributeUse(model), _modules(model), []
    records = _describe(model, use)
    for path in records | stored:
        where = path or "the top"
        present, wanted = records.get(path, ModuleRecord()), stored.get(path, ModuleRecord())
        if present.get("type") != wanted.get("type"):
            absent = type(modules[path]).__name__ if path in modules else "absent"
            raise ValueError(
                f"the class at {where} must be {wanted.get('type', 'absent')}, and is "
                f"{present.get('type', absent)}"
            )
        if (module := modules.get(path)) is None:
            continue
        hooks = [function_name(hook.function) for hook in _compat.forward_hooks(module)]
        for patch in wanted.get("patches", []):
            if patch not in (*hooks, *_replaced_forward(module)):
                raise ValueError(f"the module at {where} must have the hook or forward {patch}")
        for name, value in present.get("attributes", {}).items():
            if _is_same(value, expected := wanted.get("attributes", {}).get(name, value)):
                continue
            if not _is_from_library(module):
                is_scalar = all(isinstance(v, int | float) for v in (value, expected))
                if is_scalar and "." not in name and use.is_adjusted_in_use(module, name):
                    adjusted.append((module, name, expected))
                    continue
                if use.changed & {*name.split(".")}:
                    continue
            raise ValueError(
                f"{name} at {where} must be {json.dumps(expected)}, and is {json.dumps(value)}"
            )
    return adjusted
