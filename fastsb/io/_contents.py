"""What a model file holds: an estimator, a network with its architecture, or a state alone."""

from typing import Self

from torch import nn

import fastsb
from fastsb._container import Header, Tensors
from fastsb._structure import NotAChainError
from fastsb._types import AnyModule
from fastsb._warnings import warn
from fastsb.io import _old_data
from fastsb.io._architecture import UnknownLayerError
from fastsb.io._model_file import MODEL_FILE, assemble_with_rest, serialise
from fastsb.io._state_file import STATE, load_into, read_state, serialise_state
from fastsb.training import note_likelihood


class Storable:
    """A mixin that lets objects other than modules be saved and loaded.

    The stored "type" names a public class of `fastsb`.
    """

    def _to_stored(self) -> tuple[Header, Tensors]:
        raise NotImplementedError

    @classmethod
    def _from_stored(cls, fields: Header, tensors: Tensors) -> Self:
        raise NotImplementedError

    def _to_onnx(self) -> bytes:
        raise NotImplementedError


def serialise_any(model: nn.Module) -> bytes:
    """Return the model's file, with its architecture if that can be rebuilt, and otherwise with its
    state alone.
    """
    try:
        return serialise(model)
    except (NotAChainError, UnknownLayerError) as error:
        return serialise_state(model, getattr(error, "cause", str(error)))
    # These errors come from layers that only seemed to be storable.
    except (TypeError, ValueError) as error:
        data = serialise_state(model, str(error).partition(";")[0])
        warn(
            f"this file will load only with into=, a model that is set up in the same way: {error}"
        )
        return data


def _estimator(header: Header, tensors: Tensors) -> Storable:
    name = header["model"]["type"]
    kind = getattr(fastsb, name) if name in fastsb.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, Storable)):
        raise ValueError(f"it holds a {name}, which this fastsb does not know")
    return kind._from_stored(header["model"], tensors)


def deserialise(
    data: bytes, source: object = "the data", *, into: nn.Module | None = None
) -> AnyModule:
    likelihood = None

    def build(header: Header, tensors: Tensors) -> AnyModule:
        nonlocal likelihood
        likelihood = str(header["likelihood"]) if "likelihood" in header else None
        if _old_data.is_old(header):
            header = _old_data.upgraded(header)
        node = header["model"]
        if header["kind"] == "estimator":
            return _estimator(header, tensors)
        if into is not None:
            return read_state(header, tensors)
        if node["type"] == STATE:
            return (
                f"{source} holds the state of a {node['class']} and not its architecture "
                f"({node['reason']}); build one, and pass it as load(path, into=model)"
            )
        return assemble_with_rest(header, tensors)[0]

    loaded = MODEL_FILE.read(data, source, build)
    if isinstance(loaded, str):
        raise ValueError(loaded)
    if into is not None and isinstance(loaded, Storable):
        raise ValueError(f"into is for networks, and {source} holds an estimator; leave it out")
    model = loaded if into is None else load_into(into, loaded, source)
    note_likelihood(model, likelihood)
    return model
