"""Training checkpoints: one safetensors file with a JSON header. See docs/training.md."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._files import check_replaceable, write_atomically

_KEY, _VERSION = "fastsb.checkpoint", 2
_CURVES = "loss", "validation_loss", "winner_kl"
_MALFORMED = OSError, KeyError, TypeError, ValueError, OverflowError, RecursionError
REMEDY = "pass another checkpoint path, or delete the file to start again"


def fingerprint(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    layout = {name: [str(t.dtype), *t.shape] for name, t in tensors.items()}
    contents = fingerprint(*(tensors[name] for name in sorted(tensors)))
    text = json.dumps([header, layout, contents], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def write(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import save

    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    header = json.loads(json.dumps({"version": _VERSION, **header}))  # as `read` will see it
    header["checksum"] = _checksum(header, copies)
    write_atomically(path, save(copies, {_KEY: json.dumps(header)}))


def _checked(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Format 1 has no checksum, and says nothing of the model but its tensors."""
    sealed = header["version"] != 1 or "checksum" in header
    if sealed and header.pop("checksum") != _checksum(header, tensors):
        raise ValueError("it is damaged: its checksum does not match its contents")
    run, history = dict(header["run"]), dict(header["history"])
    _checks.integer("its seed", run["seed"], 0, 2**63 - 1)
    for name, values in history.items():
        if name not in _CURVES or not isinstance(values, list) or {*map(type, values)} - {float}:
            raise ValueError(f"its history's {name} is not a list of losses")
    described = {part: dict(header.get(part, {})) for part in ("classes", "attributes")}
    outputs = [[float(value) for value in row] for row in header.get("outputs", [])]
    return {"run": run, "history": history, **described, "outputs": outputs}


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    check_replaceable(path)
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        newer = header["version"] > _VERSION
        if not newer:
            header = _checked(header, tensors)
    except (SafetensorError, *_MALFORMED) as error:
        raise ValueError(f"{path} is not a whole fastsb checkpoint ({error}); {REMEDY}") from error
    if newer:
        raise ValueError(
            f"{path} has checkpoint format {header['version']}, and this fastsb reads up to "
            f"{_VERSION}; upgrade fastsb"
        )
    return header, tensors


def check_matches(path: Path, saved: dict[str, Any], expected: dict[str, Any]) -> None:
    for name in sorted(saved.keys() | expected.keys()):
        if saved.get(name) != expected.get(name):
            raise ValueError(
                f"{path} belongs to another run: its {name} is {saved.get(name, 'missing')}, and "
                f"this run's is {expected.get(name, 'missing')}; {REMEDY}"
            )
