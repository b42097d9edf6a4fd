"""`save`, `load` and `export_onnx`, for networks and for whatever says how it is stored."""

import os
from pathlib import Path

import torch
from torch import nn

from fastsb import _checks
from fastsb._files import write_atomically
from fastsb._types import AnyModule, Pytree
from fastsb.io._contents import Storable, deserialise, serialise_any
from fastsb.io._model_file import write_estimator
from fastsb.io._onnx import export_network, require_onnx
from fastsb.io._onnx_int8 import QuantisationReport


def _storable(model: object) -> Storable:
    if not isinstance(model, Storable):
        hint = "; pass its best_estimator_" if hasattr(model, "best_estimator_") else ""
        raise TypeError(
            "model must be a torch.nn.Module, an SBRegressor or an SBClassifier, got "
            f"{type(model).__name__}{hint}"
        )
    return model


def save(model: nn.Module | Storable, path: str | os.PathLike[str]) -> None:
    """Writes any module or a fitted estimator to one file, atomically and without pickle.

    fastsb's models and layers and torch's common ones are stored with their architecture, and so is
    a class of your own that runs them one after another. Of any other module the file holds the
    state, for `load(path, into=...)`. Your hooks are not called, and the model is not changed.

    Args:
        model: Wrappers from `torch.compile` and DDP are dropped.
        path: A file that is there is replaced, and keeps its permissions.

    Examples:
        >>> fastsb.save(fastsb.models.LeNet5(), "lenet.fastsb")
    """
    if isinstance(model, nn.Module):
        return write_atomically(path, serialise_any(model))
    write_atomically(path, write_estimator(*_storable(model)._to_stored()))


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    into: nn.Module | None = None,
) -> AnyModule:
    """The network, in eval(), or the estimator that `save` wrote. Nothing in the file is run.

    Args:
        device: Where a network goes. By default, `into` stays where it is.
        into: A model that is built as the saved one was. It takes the stored values, and any plain
            layers or smaller shapes that `compress` made, and is returned. A branching model of
            your own needs this. Its modules' classes and the plain attributes that they compute
            with must be those of the saved model.

    Raises:
        ValueError: If the file is truncated, damaged, foreign or from a newer fastsb, or if `into`
            does not match it. `into` is then unchanged.

    Examples:
        >>> fastsb.save(fastsb.models.MLP(8), "net.fastsb")
        >>> fastsb.load("net.fastsb")(torch.zeros(1, 8)).shape
        torch.Size([1, 1])
    """
    if into is not None:
        _checks.module("into", into)
    model = deserialise(Path(path).read_bytes(), path, into=into)
    if isinstance(model, nn.Module):
        return model if into is not None and device == "cpu" else model.to(device)
    if torch.device(device).type != "cpu":
        raise ValueError(f"an estimator runs on the CPU, got device={device!r}; leave it out")
    return model


def export_onnx(
    model: nn.Module | Storable,
    path: str | os.PathLike[str],
    example: Pytree = None,
    *,
    num_samples: int | None = None,
    seed: int = 0,
    int8: bool = False,
) -> QuantisationReport | None:
    """Writes what `model` computes in eval() as standard ONNX operators.

    The graph is compared with the model in onnxruntime before the file is written, at the example's
    size and at others. An axis, such as the rows or a sequence's length, is free if the two agree
    there. Otherwise it is fixed at the example's size, with a warning unless the model needs that
    size too. An estimator's graph is described in docs/guides/deploy.md. Install `fastsb[onnx]`.

    Args:
        example: A batch of inputs, unless the network knows their shape, as a compressed one does.
            The graph's inputs are "input", or "input_0", "input_1", ... for a tuple, or a mapping's
            keys. Its outputs are named likewise.
        num_samples: Store so many sampled networks. The outputs are then those of
            `fastsb.sample(model, x, num_samples, seed=seed)`, (num_samples, B, ...).
        int8: Quantise a network's graph with onnxruntime, and return a report of how far that
            moves the outputs. It needs an `example` of real rows. A convolutional network takes
            its ranges from them, so give that a hundred or more.

    Examples:
        >>> net = fastsb.models.MLP(8, max_depth=2)
        >>> fastsb.export_onnx(net, "net.onnx", torch.randn(4, 8), num_samples=8)
    """
    if not isinstance(model, nn.Module):
        _storable(model)
        if num_samples is not None:
            raise ValueError(
                f"num_samples is for networks, got {num_samples} with an estimator, whose graph "
                "has its uncertainty already; leave it out"
            )
    if _checks.boolean("int8", int8) and (
        example is None or num_samples or not isinstance(model, nn.Module)
    ):
        raise ValueError(
            "int8=True needs a network, an example of real rows and no num_samples; pass a batch "
            "of typical inputs as example"
        )
    require_onnx()
    if isinstance(model, nn.Module):
        data, report = export_network(model, example, num_samples, _checks.seed(seed), int8=int8)
        write_atomically(path, data)
        return report
    write_atomically(path, model._to_onnx())
    return None
