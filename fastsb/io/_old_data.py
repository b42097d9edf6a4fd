"""Opens model files of formats 1 to 5. Nothing here is used to write one."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy

import fastsb.models
import fastsb.nn
from fastsb import _compat
from fastsb._container import Header, Tensors, as_bytes, as_json
from fastsb._structure import Record, axes_of_side, is_layer
from fastsb.training import BernoulliLikelihood, CategoricalLikelihood, GaussianLikelihood

_VERSIONS, _ESTIMATOR_VERSIONS = range(1, 6), (2, 3, 5)
# Format 1 predates these constructor arguments, and format 4 omits them at these values.
_OMITTED_ARGUMENTS: dict[type[nn.Module], dict[str, object]] = {
    fastsb.nn.AdaptiveStack: {"max_keep_rate": 1.0},
    fastsb.nn.ResidualLayers: {"activation": "leaky_relu", "layer_norm": False},
    fastsb.nn.AdaptiveDepth: {"adds_residual": False, "min_keep_rate": 0.0},
    fastsb.nn.LWTALinear: {"unit_gates": False},
    fastsb.models.ConvNet: {"pooling": "max"},
    GaussianLikelihood: {"outputs": None},
    BernoulliLikelihood: {"temperature": 1.0},
    CategoricalLikelihood: {"temperature": 1.0, "class_dim": None},
}
# A removal of heads changed the attributes with these names, if they had the old size.
HEAD_COUNTS = "num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads"
HEAD_WIDTHS = "all_head_size", "attn_dim", "inner_dim", "dim"


def is_old(header: Header) -> bool:
    return header["version"] in _VERSIONS


def checksum(header: Header, tensors: Tensors) -> str:
    """Return the checksum of formats 1 to 5.

    The checksum of these formats omits the version and the tensors' names, dtypes and shapes.

    It is shorter than that of format 6, so a newer file whose version was lowered cannot match it.
    """
    digest = hashlib.sha256(as_json([header["model"], header["packed"]]).encode())
    for name in sorted(tensors):
        digest.update(as_bytes(tensors[name]).data)
    return digest.hexdigest()[:16]


def upgraded(header: Header) -> Header:
    """Return the header with the `kind` that its version implies."""
    kind = "estimator" if header["version"] in _ESTIMATOR_VERSIONS else "network"
    return header | {"kind": kind}


def check_half_precision(
    name: str, expected: torch.dtype, stored: torch.dtype, in_file: set[torch.dtype]
) -> None:
    """Refuse a tensor in one 16-bit format if the model and other stored tensors have the other."""
    if {expected, stored} == {torch.float16, torch.bfloat16} and expected in in_file:
        raise ValueError(f"{name} must have the dtype {expected}, and is stored as {stored}")


def check_settings(
    model: nn.Module,
    stored: Mapping[str, str],
    arguments_of: Callable[[nn.Module], Mapping[str, object]],
) -> None:
    """Compare a model with format 4's `settings`: the classes and arguments of known layers."""
    if any(map(is_lazy, model.parameters())):  # Such layers learn their sizes as they load.
        return
    classes, arguments = {}, {}
    for path, module in model.named_modules():
        path = _compat.without_compile_wrappers(path) or "the top"
        if is_layer(module):
            classes[f"the class at {path}"] = type(module).__name__
        for name, value in arguments_of(module).items():
            arguments[f"{name} at {path}"] = as_json(value)
    settings = classes | arguments
    for key in {**classes, **stored}:
        if settings.get(key) != stored.get(key):
            wanted, got = stored.get(key, "absent"), settings.get(key, "absent")
            raise ValueError(f"{key} must be {wanted}, and is {got}")


def stored_residuals(settings: Mapping[str, str]) -> dict[str, bool]:
    """Return the values of `adds_residual` in format 4's `settings`, by the modules' paths."""
    parts = ((*key.partition(" at "), value) for key, value in settings.items())
    return {
        "" if path == "the top" else path: json.loads(value)
        for name, _, path, value in parts
        if name == "adds_residual"
    }


def upgraded_removal(model: nn.Module, stored: Header) -> Record:
    """Convert a removal of format 4 to today's form.

    Format 4 has the sides of layers and the counts of heads, in place of tensors and names.
    """
    if "channels" not in stored:
        return cast(Record, stored)
    record = Record(tensors=[], attributes=[], blocks=stored["blocks"])
    for path, side, old, new in stored["channels"]:
        layer, entries = model.get_submodule(path), torch.empty(old, device="meta")
        for (name, dim), side_axis in axes_of_side(layer, side, entries).items():
            record["tensors"].append((path, name, dim, len(side_axis), new * len(side_axis) // old))
    for path, (size, old, new) in stored["heads"].items():
        record["attributes"] += [(path, name, old, new) for name in HEAD_COUNTS]
        record["attributes"] += [(path, name, old * size, new * size) for name in HEAD_WIDTHS]
    return record


def omitted_arguments(kind: type) -> dict[str, object]:
    """Return the values of the constructor arguments that an old file may leave out."""
    groups = (values for base, values in _OMITTED_ARGUMENTS.items() if issubclass(kind, base))
    return {name: value for values in groups for name, value in values.items()}
