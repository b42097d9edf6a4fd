"""Model files: safetensors with a JSON header. See docs/model-file.md."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastsb.compression import _architecture, _floats
from fastsb.compression._patches import check_unpatched
from fastsb.compression._plain import format_of, set_format

_KEY, NETWORK_VERSION, ESTIMATOR_VERSION = "fastsb.model", 1, 3
_REMEDY = "copy or save it again"
# Pruned weights take next to no room, so a few bytes could ask for any amount of memory.
_FREE_WEIGHTS, _WEIGHTS_PER_BYTE = 1 << 27, 1000


def _as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=lambda number: number.item())


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(_as_json([header["model"], header["packed"]]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _narrowed(values: Tensor) -> Tensor:
    small = values.dtype is torch.int64 and bool((values.abs() < 2**15).all())
    return values.short() if small else values


def check_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    expected = model.state_dict()
    for name in sorted(expected.keys() | state.keys()):
        shapes = [
            tuple(part[name].shape) if name in part else "absent" for part in (expected, state)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} must be {shapes[0]}, and is {shapes[1]}")


def _most_packed(tensors: dict[str, Tensor]) -> int:
    return _FREE_WEIGHTS + _WEIGHTS_PER_BYTE * sum(value.nbytes for value in tensors.values())


def seal(header: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    from safetensors.torch import save

    return save(tensors, {_KEY: _as_json({**header, "checksum": _checksum(header, tensors)})})


def serialise(model: nn.Module, pack: bool = True) -> bytes:
    check_unpatched(model)
    state: dict[str, Tensor] = {}
    header: dict[str, Any] = {"version": NETWORK_VERSION, "packed": {}}
    header["model"] = json.loads(_as_json(_architecture.describe(model, state)))
    try:
        check_state(_architecture.build(header["model"]), state)
        if any(value.is_meta for value in state.values()):
            raise ValueError("it is on the meta device")
    except ValueError as error:
        raise ValueError(
            f"the model could not be rebuilt from its file ({error}); give each layer just the "
            "tensors that its constructor makes, for example with torch.nn.utils.prune.remove"
        ) from error
    forms = {m.weight.data_ptr(): form for m in model.modules() if (form := format_of(m))}  # type: ignore[operator]
    tensors = {}
    for name, value in state.items():
        form = forms.get(value.data_ptr()) if pack and value.dtype is torch.float32 else None
        # Weights that were trained further no longer fit their format, and are stored whole.
        if form and value.isfinite().all() and torch.equal(_floats.quantise(value, form), value):
            header["packed"][name] = list(form)
            tensors[f"{name}.index"], tensors[f"{name}.codes"] = _floats.pack(value, form)
        else:
            tensors[name] = _narrowed(value.cpu()).clone(memory_format=torch.contiguous_format)
    if sum(state[name].numel() for name in header["packed"]) > _most_packed(tensors):
        return serialise(model, pack=False)
    return seal(header, tensors)


def _parse(data: bytes, source: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    if data[8:9] != b"{":
        pickled = data.startswith((b"PK", b"\x80"))
        hint = "it looks like a pickle, which fastsb never loads" if pickled else "see fastsb.save"
        raise ValueError(f"{source} is not a fastsb model file; {hint}")
    try:
        tensors = load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__")
        header = json.loads(metadata[_KEY]) if _KEY in (metadata or {}) else None
        newer = header is not None and header["version"] > ESTIMATOR_VERSION
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{source} is truncated or damaged ({error}); {_REMEDY}") from error
    if header is None:
        training = "fastsb.checkpoint" in (metadata or {})
        kind = "a training checkpoint, for fit" if training else "another program's safetensors"
        raise ValueError(f"{source} is not a fastsb model file, but {kind}; see fastsb.save")
    if newer:
        raise ValueError(
            f"{source} has model format {header['version']}, and this fastsb reads up to "
            f"{ESTIMATOR_VERSION}; upgrade fastsb"
        )
    return header, tensors


def assemble(header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    model = _architecture.build(header["model"])
    expected = model.state_dict()
    packed = sum(expected[name].numel() for name in header["packed"])
    if packed > (most := _most_packed(tensors)):
        raise ValueError(f"a file of its size holds at most {most:,} weights, got {packed:,}")
    for name, fields in header["packed"].items():
        form, parts = (
            _floats.Format(*fields),
            (tensors.pop(f"{name}.{p}") for p in ("index", "codes")),
        )
        tensors[name] = _floats.unpack(next(parts), next(parts), expected[name].shape, form)
        set_format(model.get_submodule(name.rpartition(".")[0]), form)
    check_state(model, tensors)
    state = {n: t.long() if t.dtype is torch.int16 else t.clone() for n, t in tensors.items()}
    model.load_state_dict(state, assign=True)
    return model.cpu().eval()


def deserialise(
    data: bytes, source: object = "the data", build: Callable[..., Any] = assemble
) -> Any:
    header, tensors = _parse(data, source)
    try:
        if header["checksum"] != _checksum(header, tensors):
            raise ValueError("its checksum is wrong")
        return build(header, tensors)
    except Exception as error:  # constructors that are given a file's arguments fail in many ways
        raise ValueError(f"{source} cannot be loaded ({error}); {_REMEDY}") from error
