"""Training checkpoints: one safetensors file with a JSON header. See docs/training.md."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._container import FileFormat, Header, Tensors
from fastsb._files import check_replaceable, write_atomically

_CURVES = "loss", "validation_loss", "winner_kl"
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


_CHECKPOINT = FileFormat(
    name="checkpoint",
    key="fastsb.checkpoint",
    newest=2,
    checksum=_checksum,
    refusal="is not a whole fastsb checkpoint",
    remedy=REMEDY,
    checked_from=2,
)


def write(path: Path, header: Header, tensors: Tensors) -> None:
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    write_atomically(path, _CHECKPOINT.write({"version": _CHECKPOINT.newest, **header}, copies))


def _checked(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """Format 1 says nothing of the model but its tensors."""
    run, history = dict(header["run"]), dict(header["history"])
    _checks.integer("its seed", run["seed"], 0, 2**63 - 1)
    for name, values in history.items():
        if name not in _CURVES or not isinstance(values, list) or {*map(type, values)} - {float}:
            raise ValueError(f"its history's {name} is not a list of losses")
    described = {part: dict(header.get(part, {})) for part in ("classes", "attributes")}
    outputs = [[float(value) for value in row] for row in header.get("outputs", [])]
    return {"run": run, "history": history, **described, "outputs": outputs}, tensors


def read(path: Path) -> tuple[Header, Tensors]:
    check_replaceable(path)
    return _CHECKPOINT.read(path.read_bytes(), path, _checked)


def check_matches(path: Path, saved: dict[str, Any], expected: dict[str, Any]) -> None:
    for name in sorted(saved.keys() | expected.keys()):
        if saved.get(name) != expected.get(name):
            raise ValueError(
                f"{path} belongs to another run: its {name} is {saved.get(name, 'missing')}, and "
                f"this run's is {expected.get(name, 'missing')}; {REMEDY}"
            )
