"""ONNX export, checked in onnxruntime."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks, compression
from fastsb.compression import Forward, Measurements, NotAChainError, Report, lower
from fastsb.io._hooks import check_unpatched
from fastsb.io._model_file import MODEL_FILE, assemble
from fastsb.nn import float_copy
from fastsb.training import as_inputs

_OPSET, _CHECKED_ROWS = 18, 9


def open_session(data: bytes) -> Any:
    require_onnx()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def _session(data: bytes) -> Forward:
    session = open_session(data)
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def _example(model: nn.Module, example: Any) -> Tensor:
    """Several rows, so that no size is taken for a constant."""
    if example is not None:
        x = as_inputs("example", example, model)
        _checks.integer("the number of rows in example", len(x))
        return x[torch.arange(_CHECKED_ROWS) % len(x)].contiguous()
    shape = getattr(model, "row_shape", None)
    with suppress(NotAChainError, IndexError):
        width = getattr(compression.layers_of(model)[0], "in_features", None)
        shape = shape or (None if width is None else (width,))
    if shape is None:
        raise ValueError(
            f"the shape of the input cannot be read from a {type(model).__name__}; pass an "
            "example batch"
        )
    return torch.randn(_CHECKED_ROWS, *shape, generator=torch.Generator().manual_seed(0))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals, and about packages that it does not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def trace_to_onnx(model: nn.Module, x: Tensor, input_name: str, output_names: Sequence[str]) -> Any:
    with _quietly():
        program: Any = torch.onnx.export(
            nn.Sequential(model).eval(),
            (x,),
            input_names=[input_name],
            output_names=output_names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto


def _verify(run: Forward, x: Tensor, expected: Tensor) -> None:
    alone = torch.cat([run(row) for row in x.split(1)])
    for got in (run(x), alone):
        if gap := compression.disagreement(got, expected):
            raise RuntimeError(
                f"onnxruntime's outputs differ from the model's by {gap:g}, so nothing was "
                "written; the model must treat each row alone, and not be random in eval()"
            )


def require_onnx() -> None:
    """Call this before onnxruntime is imported, which is when it reads the variable."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reports to its makers otherwise
    for package in ("onnxruntime", "onnxscript"):
        _checks.installed(package, "onnx", "ONNX export")


def _simplified(model: nn.Module, row: Tensor) -> nn.Module:
    """Plain and smaller layers, if they do the same. The exporter follows hooks and branches."""
    try:
        check_unpatched(model)
    except (TypeError, ValueError):
        return model
    with suppress(NotAChainError):
        layers = compression.shrink(lower(model, None), row)
        return nn.Sequential(*compression.for_inference(layers, row))
    return model


def export_network(model: nn.Module, example: Any) -> bytes:
    model = float_copy(model).cpu()
    with torch.autocast("cpu", enabled=False):
        x = _example(model, example)
        with torch.no_grad():
            expected = model(x.clone())
        _checks.floating("the model's output", expected)
        data = trace_to_onnx(_simplified(model, x[:1]), x, "input", ["output"]).SerializeToString()
    _verify(_session(data), x, expected)
    return data


def compare_onnx(
    model_path: str | os.PathLike[str],
    onnx_path: str | os.PathLike[str],
    *,
    validation: tuple[Any, Any] | None = None,
    example: Any = None,
) -> Report:
    """Measures a network's model file against its ONNX export: size, latency and error.

    Args:
        validation: (x, y) to score both on.
        example: A batch of inputs to time, if there is no `validation`; see `export_onnx`.

    >>> print(fastsb.io.compare_onnx("net.fastsb", "net.onnx", validation=(x, y)))
    """
    files = Path(model_path).read_bytes(), Path(onnx_path).read_bytes()
    model = MODEL_FILE.read(files[0], model_path, assemble)
    runs: list[Forward] = [model, _session(files[1])]
    rows = None if validation is None else compression.LabelledRows("validation", validation, model)
    times = compression.latencies(runs, _example(model, example) if rows is None else rows.x)
    layers = compression.describe_layers(nn.Sequential(*lower(model, None)))
    weights, found = sum(layer.weights for layer in layers), []
    for run, data, latency in zip(runs, files, times, strict=True):
        error, _, ece = (None, None, None) if rows is None else rows.score(run)
        found.append(Measurements(error, ece, weights=weights, bytes=len(data), latency=latency))
    whole = tuple(replace(layer, bits=32, precision=23) for layer in layers)
    return Report(found[0], found[1], whole)
