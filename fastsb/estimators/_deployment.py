"""`save`, `load` and `export_onnx`, for networks and estimators alike."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastsb._files import write_atomically
from fastsb.compression import _model_file, _onnx

if TYPE_CHECKING:
    from fastsb.estimators._base import SBEstimator


def _fitted(model: Any) -> "SBEstimator":
    from sklearn.utils.validation import check_is_fitted

    from fastsb.estimators._base import SBEstimator

    if not isinstance(model, SBEstimator):
        hint = "; pass its best_estimator_" if hasattr(model, "best_estimator_") else ""
        raise TypeError(
            "model must be a torch.nn.Module, an SBRegressor or an SBClassifier, got "
            f"{type(model).__name__}{hint}"
        )
    check_is_fitted(model)
    return model


def save(model: "nn.Module | SBEstimator", path: str | os.PathLike[str]) -> None:
    """Writes a network or a fitted estimator to one file, atomically and without pickle.

    It takes fastsb's models and layers, compressed or not, and torch's common layers. A class of
    your own is stored as the nn.Sequential that its `forward` amounts to, if there is one.
    """
    if isinstance(model, nn.Module):
        return write_atomically(path, _model_file.serialise(model))
    from fastsb.estimators._storage import serialise

    write_atomically(path, serialise(_fitted(model)))


def _assemble(header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Any:
    if header["version"] <= _model_file.NETWORK_VERSION:
        return _model_file.assemble(header, tensors)
    from fastsb.estimators._storage import assemble

    return assemble(header["model"], tensors)


def load(path: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> Any:
    """The network, in eval(), or the estimator that `save` wrote. Nothing in the file is run.

    Raises:
        ValueError: If the file is truncated, damaged, foreign or from a newer fastsb.
    """
    model = _model_file.deserialise(Path(path).read_bytes(), path, _assemble)
    if isinstance(model, nn.Module):
        return model.to(device)
    if torch.device(device).type != "cpu":
        raise ValueError(f"an estimator runs on the CPU, got device={device!r}; leave it out")
    return model


def export_onnx(
    model: "nn.Module | SBEstimator", path: str | os.PathLike[str], example: Any = None
) -> None:
    """Writes what `model` computes in eval() as standard ONNX operators, for any batch size.

    A network's graph maps "input" to "output". `example` is a batch of inputs, and is needed unless
    the network knows their shape, as a compressed one does. An estimator needs none; its graph is
    described in docs/estimators.md. Either is compared with the model in onnxruntime before the
    file is written. Install `fastsb[onnx]` for this.
    """
    if isinstance(model, nn.Module):
        return write_atomically(path, _onnx.export_network(model, example))
    estimator = _fitted(model)
    _onnx.require_onnx()
    from fastsb.estimators._onnx import export_estimator

    write_atomically(path, export_estimator(estimator))
