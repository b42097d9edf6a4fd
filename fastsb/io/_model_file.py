"""Model files: safetensors with a JSON header. See docs/how-it-works/formats.md."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastsb import _checks
from fastsb._container import FileFormat, Header, Tensors, as_json
from fastsb.compression import (
    FloatFormat,
    format_of,
    pack,
    quantise,
    removals_of,
    set_format,
    unpack,
)
from fastsb.io import _architecture
from fastsb.io._hooks import check_unpatched
from fastsb.nn import unwrapped

ESTIMATOR_VERSIONS = 2, 3, 5  # the others hold networks, in format 1 where that will do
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
    newest=5,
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


def write(model: nn.Module, header: Header, state: Tensors, *, packs: bool = True) -> bytes:
    """`state` is the model's. Weights that `compress` rounded are packed."""
    forms = {m.weight.data_ptr(): form for m in model.modules() if (form := format_of(m))}  # type: ignore[operator]
    packed, tensors = {}, {}
    for name, value in state.items():
        form = forms.get(value.data_ptr()) if packs and value.dtype is torch.float32 else None
        # Weights that were trained further no longer fit their format, and are stored whole.
        if form and value.isfinite().all() and torch.equal(quantise(value, form), value):
            packed[name] = list(form)
            tensors[f"{name}.index"], tensors[f"{name}.codes"] = pack(value, form)
        else:
            tensors[name] = _narrowed(value.cpu()).clone(memory_format=torch.contiguous_format)
    if sum(state[name].numel() for name in packed) > _most_packed(tensors):
        return write(model, header, state, packs=False)
    return MODEL_FILE.write({"version": header["version"], "packed": packed} | header, tensors)


def unpacked(header: Header, tensors: Tensors, shapes: dict[str, torch.Size]) -> Tensors:
    """Undoes `write`, given the shapes of the packed weights."""
    count = sum(shapes[name].numel() for name in header["packed"])
    if count > (most := _most_packed(tensors)):
        raise ValueError(f"a file of its size holds at most {most:,} weights, got {count:,}")
    tensors = dict(tensors)
    for name, fields in header["packed"].items():
        index, codes = tensors.pop(f"{name}.index"), tensors.pop(f"{name}.codes")
        tensors[name] = unpack(index, codes, shapes[name], FloatFormat(*fields))
    return {n: t.long() if t.dtype is torch.int16 else t.clone() for n, t in tensors.items()}


def serialise(model: nn.Module) -> bytes:
    """With its architecture. Raises TypeError or ValueError if no file can rebuild that."""
    model = unwrapped(model)
    described = _architecture.Description(model)
    check_unpatched(model)
    state = dict(described.tensors)
    try:
        check_shapes(_architecture.build(described.node).state_dict(), state)
        if any(value.is_meta for value in state.values()):
            raise ValueError("it is on the meta device")
    except ValueError as error:
        raise ValueError(
            f"the model could not be rebuilt from its file ({error}); give each layer just the "
            "tensors that its constructor makes, for example with torch.nn.utils.prune.remove"
        ) from error
    for name, value in dense_state(model).items():
        state.setdefault(described.stored_name(model, name), value)
    removals = removals_of(model)
    first = described.fits_format_1 and len(state) == len(described.tensors) and not removals
    node = described.node | ({"removals": removals} if removals else {})
    return write(model, {"version": 1 if first else 4, "model": node}, state)


def dense_state(model: nn.Module) -> Tensors:
    state = model.state_dict()
    for name, value in state.items():
        _checks.tensor(f"the state_dict's {name}", value)
        if value.is_meta or is_lazy(value):
            raise ValueError(
                f"{name} must have values, and is on the meta device or not yet initialised; load "
                "the weights, or run the model once"
            )
    return state


def assemble_with_rest(header: Header, tensors: Tensors) -> tuple[nn.Module, Tensors]:
    """The model, and the tensors that it has no place for."""
    model = _architecture.build(header["model"])
    expected = model.state_dict()
    state = unpacked(header, tensors, {name: value.shape for name, value in expected.items()})
    unused = [n for n in state.keys() - expected.keys() if n.startswith(_architecture.UNUSED)]
    rest = {name: state.pop(name) for name in unused}
    check_shapes(expected, state)
    model.load_state_dict(state, assign=True)
    for name, fields in header["packed"].items():
        set_format(model.get_submodule(name.rpartition(".")[0]), FloatFormat(*fields))
    return model.cpu().eval(), rest
