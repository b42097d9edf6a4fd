"""The structure of a checkpoint's header, which is checked as the file is read."""

import copy
import dataclasses
from types import UnionType
from typing import TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from fastsb import _checks
from fastsb._container import Header
from fastsb.training._keep_rate import DropoutProbe
from fastsb.training._row_hashes import PassesState
from fastsb.training._spread import SpreadEstimate

CURVES = "loss", "validation_loss", "winner_kl"


class _Epoch(TypedDict):
    steps: int
    loss_sum: float
    weight_sum: int
    winner_kl_sum: float
    generator_states: dict[str, object]


class _Fallback(TypedDict):
    step: int
    errors: list[float]
    lr_scale: float | None


class _Course(TypedDict):
    steps: int
    held_out_steps: int
    has_stand_ins: bool
    search: dict[str, object] | None
    fallback: _Fallback
    probe: DropoutProbe
    spread: SpreadEstimate


# Each part has its type, and the empty value that stands for it in a file that lacks it.
_PARTS: dict[str, tuple[object, object]] = {
    "run": (dict[str, object], {}),
    "history": (dict[str, list[float]], {}),
    "classes": (dict[str, str], {}),
    "attributes": (dict[str, str], {}),
    "outputs": (list[list[float]], []),
    "probe": (str, ""),
    "units": (dict[str, list[list[float]]], {}),
    "passes": (list[dict[str, PassesState]], []),
    "epoch": (_Epoch, {}),
    "course": (_Course, {}),
    "depth_search": (dict[str, object], {}),
}


def _has_type(value: object, kind: object) -> bool:
    """Return whether a JSON value has this type. A record must have exactly its class's fields."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_has_type(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(v, arguments[1]) for v in value.values())
    if is_typeddict(kind) or dataclasses.is_dataclass(kind):
        fields = get_type_hints(kind)
        return (
            isinstance(value, dict)
            and value.keys() == fields.keys()
            and all(_has_type(value[name], fields[name]) for name in fields)
        )
    if type(value) is int and kind in (int, float):
        return 0 <= value < 2**64  # Every integer is a count, a seed or a hash.
    return kind is object or type(value) is kind


def checked_header(header: Header) -> Header:
    """Return the header with all of its parts, or raise ValueError if one has the wrong form."""
    parts = {name: header.get(name, copy.copy(empty)) for name, (_, empty) in _PARTS.items()}
    for name, (kind, empty) in _PARTS.items():
        if parts[name] != empty and not _has_type(parts[name], kind):
            raise ValueError(f"its entry {name!r} does not have the form that fastsb writes")
    for name, state in parts["epoch"].get("generator_states", {}).items():
        if name not in ("numpy", "python") and not isinstance(state, str):
            raise ValueError(f"the state of its generator {name!r} is not hexadecimal text")
    _checks.integer("its seed", header["run"]["seed"], 0, 2**63 - 1)
    for name in header["history"]:
        _checks.choice("each curve of its history", name, CURVES)
    return header | parts
