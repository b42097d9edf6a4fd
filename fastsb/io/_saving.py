"""`save`, `load` and `export_onnx`, for networks and for whatever says how it is stored."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

import fastsb
from fastsb._container import Header, Tensors
from fastsb._files import write_atomically
from fastsb.io._model_file import MODEL_FILE, NETWORK_VERSION, assemble, serialise
from fastsb.io._onnx import export_network, require_onnx


class Storable:
    """What is no network says how it is stored. Its "type" names a public class of `fastsb`."""

    def _to_stored(self) -> tuple[Header, Tensors]:
        raise NotImplementedError

    @classmethod
    def _from_stored(cls, fields: Header, tensors: Tensors) -> Self:
        raise NotImplementedError

    def _to_onnx(self) -> bytes:
        raise NotImplementedError


def _storable(model: Any) -> Storable:
    if not isinstance(model, Storable):
        hint = "; pass its best_estimator_" if hasattr(model, "best_estimator_") else ""
        raise TypeError(
            "model must be a torch.nn.Module, an SBRegressor or an SBClassifier, got "
            f"{type(model).__name__}{hint}"
        )
    return model


def save(model: nn.Module | Storable, path: str | os.PathLike[str]) -> None:
    """Writes a network or a fitted estimator to one file, atomically and without pickle.

    It takes fastsb's models and layers, compressed or not, and torch's common layers. A class of
    your own is stored as the nn.Sequential that its `forward` amounts to, if there is one.

    >>> fastsb.save(model, "model.fastsb")
    """
    if isinstance(model, nn.Module):
        return write_atomically(path, serialise(model))
    fields, tensors = _storable(model)._to_stored()
    header = {"version": MODEL_FILE.newest, "packed": {}, "model": fields}
    write_atomically(path, MODEL_FILE.write(header, tensors))


def _assemble(header: Header, tensors: Tensors) -> Any:
    if header["version"] <= NETWORK_VERSION:
        return assemble(header, tensors)
    name = header["model"]["type"]
    kind = getattr(fastsb, name) if name in fastsb.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, Storable)):
        raise ValueError(f"it holds a {name}, which this fastsb does not know")
    return kind._from_stored(header["model"], tensors)


def load(path: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> Any:
    """The network, in eval(), or the estimator that `save` wrote. Nothing in the file is run.

    Raises:
        ValueError: If the file is truncated, damaged, foreign or from a newer fastsb.
    """
    model = MODEL_FILE.read(Path(path).read_bytes(), path, _assemble)
    if isinstance(model, nn.Module):
        return model.to(device)
    if torch.device(device).type != "cpu":
        raise ValueError(f"an estimator runs on the CPU, got device={device!r}; leave it out")
    return model


def export_onnx(
    model: nn.Module | Storable, path: str | os.PathLike[str], example: Any = None
) -> None:
    """Writes what `model` computes in eval() as standard ONNX operators, for any batch size.

    A network's graph maps "input" to "output". `example` is a batch of inputs, and is needed unless
    the network knows their shape, as a compressed one does. An estimator needs none; its graph is
    described in docs/estimators.md. Either is compared with the model in onnxruntime before the
    file is written. Install `fastsb[onnx]` for this.
    """
    if not isinstance(model, nn.Module):
        _storable(model)
    require_onnx()
    data = export_network(model, example) if isinstance(model, nn.Module) else model._to_onnx()
    write_atomically(path, data)
