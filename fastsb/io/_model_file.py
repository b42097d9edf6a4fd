"""Model files: safetensors with a JSON header. See docs/how-it-works/formats.md."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastsb import _checks
from fastsb._container import FileFormat, Header, Tensors, as_json, checksum
from fastsb._structure import NotAChainError, removals_of
from fastsb.io import _architecture, _old_data
from fastsb.io._floats import FloatFormat, format_of, pack, quantise, set_format, unpack
from fastsb.io._hooks import check_unpatched
from fastsb.nn import AdaptiveDepth, unwrapped
from fastsb.training import likelihood_name

# Pruned weights take almost no room, so without this limit a few bytes could ask for any amount of
# memory.
_FREE_WEIGHTS, _WEIGHTS_PER_BYTE = 1 << 27, 1000


def _checksum(header: Header, tensors: Tensors) -> str:
    if _old_data.is_old(header):
        return _old_data.checksum(header, tensors)
    return checksum(
        as_json(header), tensors
    )  # The order of a node's children is that of its layers.


MODEL_FILE = FileFormat(
    name="model file",
    key="fastsb.model",
    newest=6,
    checksum=_checksum,
    refusal="cannot be loaded",
    remedy="copy it again, or write it with fastsb.save",
)


def _narrowed(values: Tensor) -> Tensor:
    small = values.dtype is torch.int64 and bool((values.abs() < 2**15).all())
    return values.short() if small else values


def _number_kind(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype.is_signed, dtype is torch.bool


def check_dtype(name: str, expected: torch.dtype, stored: torch.dtype) -> None:
    """Refuse another kind of number, such as integer weights. The precision may differ."""
    if _number_kind(expected) != _number_kind(stored):
        raise ValueError(f"{name} must have a dtype like {expected}, and is stored as {stored}")


def check_shapes(expected: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    """Raise ValueError unless both have the same names, shapes and kinds of number."""
    for name in sorted(expected.keys() | state.keys()):
        shapes = [
            tuple(part[name].shape) if name in part else "absent" for part in (expected, state)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} must be {shapes[0]}, and is {shapes[1]}")
        # A layer is rebuilt in float32, whether its weights are real or complex.
        if not (expected[name].dtype is torch.float32 and state[name].is_complex()):
            check_dtype(name, expected[name].dtype, state[name].dtype)


def _most_packed(tensors: dict[str, Tensor]) -> int:
    return _FREE_WEIGHTS + _WEIGHTS_PER_BYTE * sum(value.nbytes for value in tensors.values())


def write_estimator(fields: Header, tensors: Tensors) -> bytes:
    header = {"version": MODEL_FILE.newest, "kind": "estimator", "packed": {}, "model": fields}
    return MODEL_FILE.write(header, tensors)


def write(model: nn.Module, header: Header, state: Tensors, *, packs: bool = True) -> bytes:
    """Return the file that holds the model's `state`.

    Weights that `compress` rounded are packed.
    """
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
    common = {"version": MODEL_FILE.newest, "kind": "network", "packed": packed}
    if likelihood := likelihood_name(model):
        common["likelihood"] = likelihood
    return MODEL_FILE.write(common | header, tensors)


def unpacked(header: Header, tensors: Tensors, shapes: dict[str, torch.Size]) -> Tensors:
    """Undo `write`, given the shapes of the packed weights."""
    count = sum(shapes[name].numel() for name in header["packed"])
    if count > (most := _most_packed(tensors)):
        raise ValueError(f"a file of its size holds at most {most:,} weights, got {count:,}")
    tensors = dict(tensors)
    for name, fields in header["packed"].items():
        index, codes = tensors.pop(f"{name}.index"), tensors.pop(f"{name}.codes")
        tensors[name] = unpack(index, codes, shapes[name], FloatFormat(*fields))
    return {n: t.long() if t.dtype is torch.int16 else t.clone() for n, t in tensors.items()}


def serialise(model: nn.Module) -> bytes:
    """Return the model's file with its architecture, or raise TypeError or ValueError if that
    cannot be rebuilt.
    """
    model = unwrapped(model)
    described = _architecture.Description(model)
    check_unpatched(model)
    state = dict(described.tensors)
    try:
        check_shapes(state_of(_architecture.build(described.node)), state)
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
    node = described.node | ({"removals": removals} if removals else {})
    return write(model, {"model": node}, state)


def can_rebuild(model: nn.Module) -> bool:
    """Return whether a file can hold the architecture of all the layers in a chain."""
    try:
        _architecture.Description(model)
    except (_architecture.UnknownLayerError, NotAChainError):
        return False
    return True


def check_storable(model: nn.Module) -> None:
    """Raise TypeError or ValueError if no file could hold even the model's state."""
    dense_state(model)


def state_of(model: nn.Module) -> Tensors:
    """Return the state_dict without the entries that repeat `adds_residual`, which a header has."""
    state = model.state_dict()
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, AdaptiveDepth):
            state.pop(f"{path}.blocks_add_residual".removeprefix("."), None)
    return state


def dense_state(model: nn.Module) -> Tensors:
    state = state_of(model)
    for name, value in state.items():
        _checks.tensor(f"the state_dict's {name}", value)
        if value.is_meta or is_lazy(value):
            raise ValueError(
                f"{name} must have values, and is on the meta device or not yet initialised; load "
                "the weights, or run the model once"
            )
    return state


def assemble_with_rest(header: Header, tensors: Tensors) -> tuple[nn.Module, Tensors]:
    """Return the model, and the tensors that it has no place for."""
    model = _architecture.build(header["model"])
    expected = state_of(model)
    state = unpacked(header, tensors, {name: value.shape for name, value in expected.items()})
    unused = [n for n in state.keys() - expected.keys() if n.startswith(_architecture.UNUSED)]
    rest = {name: state.pop(name) for name in unused}
    check_shapes(expected, state)
    expected.update(state)  # The state's metadata tells the layers that it needs no migration.
    model.load_state_dict(expected, assign=True)
    for name, fields in header["packed"].items():
        set_format(model.get_submodule(name.rpartition(".")[0]), FloatFormat(*fields))
    return model.cpu().eval(), rest
