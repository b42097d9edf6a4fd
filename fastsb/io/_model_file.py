"""Model files: safetensors with a JSON header. See docs/model-file.md."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from fastsb._container import FileFormat, as_json
from fastsb.compression import FloatFormat, format_of, pack, quantise, set_format, unpack
from fastsb.io import _architecture
from fastsb.io._hooks import check_unpatched

NETWORK_VERSION = 1  # the later ones hold estimators
# Pruned weights take next to no room, so a few bytes could ask for any amount of memory.
_FREE_WEIGHTS, _WEIGHTS_PER_BYTE = 1 << 27, 1000


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(as_json([header["model"], header["packed"]]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


MODEL_FILE = FileFormat(
    name="model file",
    key="fastsb.model",
    newest=3,
    checksum=_checksum,
    refusal="cannot be loaded",
    remedy="copy it again, or write it with fastsb.save",
)


def _narrowed(values: Tensor) -> Tensor:
    small = values.dtype is torch.int64 and bool((values.abs() < 2**15).all())
    return values.short() if small else values


def check_shapes(expected: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    for name in sorted(expected.keys() | state.keys()):
        shapes = [
            tuple(part[name].shape) if name in part else "absent" for part in (expected, state)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} must be {shapes[0]}, and is {shapes[1]}")


def _most_packed(tensors: dict[str, Tensor]) -> int:
    return _FREE_WEIGHTS + _WEIGHTS_PER_BYTE * sum(value.nbytes for value in tensors.values())


def serialise(model: nn.Module, packed_weights: bool = True) -> bytes:
    check_unpatched(model)
    state: dict[str, Tensor] = {}
    header: dict[str, Any] = {"version": NETWORK_VERSION, "packed": {}}
    header["model"] = json.loads(as_json(_architecture.describe(model, state)))
    try:
        check_shapes(_architecture.build(header["model"]).state_dict(), state)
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
        form = forms.get(value.data_ptr()) if value.dtype is torch.float32 else None
        # Weights that were trained further no longer fit their format, and are stored whole.
        if (
            packed_weights
            and form
            and value.isfinite().all()
            and torch.equal(quantise(value, form), value)
        ):
            header["packed"][name] = list(form)
            tensors[f"{name}.index"], tensors[f"{name}.codes"] = pack(value, form)
        else:
            tensors[name] = _narrowed(value.cpu()).clone(memory_format=torch.contiguous_format)
    if sum(state[name].numel() for name in header["packed"]) > _most_packed(tensors):
        return serialise(model, packed_weights=False)
    return MODEL_FILE.write(header, tensors)


def assemble(header: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    model = _architecture.build(header["model"])
    expected = model.state_dict()
    packed = sum(expected[name].numel() for name in header["packed"])
    if packed > (most := _most_packed(tensors)):
        raise ValueError(f"a file of its size holds at most {most:,} weights, got {packed:,}")
    for name, fields in header["packed"].items():
        form, shape = FloatFormat(*fields), expected[name].shape
        index, codes = tensors.pop(f"{name}.index"), tensors.pop(f"{name}.codes")
        tensors[name] = unpack(index, codes, shape, form)
        set_format(model.get_submodule(name.rpartition(".")[0]), form)
    check_shapes(expected, tensors)
    state = {n: t.long() if t.dtype is torch.int16 else t.clone() for n, t in tensors.items()}
    model.load_state_dict(state, assign=True)
    return model.cpu().eval()


def deserialise(data: bytes) -> nn.Module:
    return MODEL_FILE.read(data, "the data", assemble)
