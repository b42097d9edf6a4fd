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
from fastsb.io._contents import deserialise
from fastsb.io._hooks import check_unpatched
from fastsb.io._onnx_graph import FlatModel, names_of
from fastsb.io._stored_draws import StoredDraws, check_storable_draws
from fastsb.nn import (
    SAMPLES_PER_CALL,
    Inputs,
    call,
    count_rows,
    float_copy,
    row_outputs,
    row_tensors,
    sample,
    split_rows,
)
from fastsb.training import as_inputs, copy_rows

_OPSET, _CHECKED_ROWS = 18, 9


def open_session(data: bytes) -> Any:
    require_onnx()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def _session(data: bytes, names: Sequence[str] = ("input",)) -> Forward:
    """From the tensors with those names to a list of the outputs."""
    session = open_session(data)
    used = {part.name for part in session.get_inputs()}

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = {n: t.numpy() for n, t in zip(names, tensors, strict=True) if n in used}
        return [*map(torch.from_numpy, session.run(None, feed))]

    return run


def _example(model: nn.Module, example: Any) -> Inputs:
    """Several rows, so that no size is taken for a constant."""
    if example is not None:
        x = as_inputs("example", example, model)
        _checks.integer("the number of rows in example", count_rows(x))
        return compression.repeat_rows(x, _CHECKED_ROWS)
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
            warnings.filterwarnings("ignore", "# The axis name")  # of inputs that share the batch
            yield
    finally:
        logger.setLevel(level)


def trace_to_onnx(model: nn.Module, x: Tensor, input_name: str, output_names: Sequence[str]) -> Any:
    flat = FlatModel(model, x, None, None)
    return _trace(flat, {input_name: x}, output_names, free_lengths=False)


def _trace(
    model: FlatModel, inputs: dict[str, Tensor], output_names: Sequence[str], *, free_lengths: bool
) -> Any:
    """With `free_lengths`, each axis past the rows is free unless the model fixes it."""
    batch, other = torch.export.Dim("batch"), torch.export.Dim.AUTO
    shapes = tuple(
        {0: batch} | dict.fromkeys(range(1, t.dim() if free_lengths else 1), other)
        for t in inputs.values()
    )
    with _quietly():
        program: Any = torch.onnx.export(
            model.eval(),
            (*inputs.values(),),
            input_names=[*inputs],
            output_names=output_names,
            dynamic_shapes=(shapes,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return proto


def _verify(run: Forward, x: Inputs, expected: list[Tensor], row_axis: int) -> None:
    each = zip(*(run(*row_tensors(row)) for row in split_rows(x, 1)), strict=True)
    alone = [torch.cat(rows, row_axis) for rows in each]
    for got, wanted in zip([*run(*row_tensors(x)), *alone], expected * 2, strict=True):
        if gap := compression.disagreement(got.movedim(row_axis, 0), wanted.movedim(row_axis, 0)):
            raise RuntimeError(
                f"onnxruntime's outputs differ from the model's by {gap:g}, so nothing was "
                "written; the model must treat each row alone, and not be random in eval()"
            )


def require_onnx() -> None:
    """Call this before onnxruntime is imported, which is when it reads the variable."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reports to its makers otherwise
    for package in ("onnxruntime", "onnxscript"):
        _checks.installed(package, "onnx", "ONNX export")


def _as_chain(model: nn.Module, x: Inputs) -> nn.Module | None:
    """Plain and smaller layers, if they do the same. The exporter follows hooks and branches."""
    if not isinstance(x, Tensor):
        return None
    try:
        layers = lower(model, None)
        check_unpatched(model)
    except (TypeError, ValueError):
        return None
    model(x.clone())  # its own error for a wrong shape is clearer than a plain layer's
    try:
        for step in (compression.shrink, compression.for_inference, compression.pad_channels):
            layers = step(layers, x[:1])
        return nn.Sequential(*layers)
    except AttributeError:  # a layer, such as an LSTM, returned no tensor
        return None


@torch.no_grad()
def _prepared(
    model: nn.Module, x: Inputs, num_samples: int | None, seed: int
) -> tuple[FlatModel, Any]:
    """What to export, and the model's own outputs."""
    chain = None if num_samples else _as_chain(model, x)
    draws = None if chain is not None else StoredDraws(model)
    if num_samples is None:
        expected = row_outputs(call(model, copy_rows(x)))
    else:
        expected = sample(model, copy_rows(x), num_samples, seed=seed, chunk_size=_CHECKED_ROWS)
    if draws:
        draws.freeze()
    return FlatModel(model if chain is None else chain, x, num_samples, draws), expected


def export_network(model: nn.Module, example: Any, num_samples: int | None, seed: int) -> bytes:
    if num_samples is not None:
        num_samples = _checks.integer("num_samples", num_samples, 1, SAMPLES_PER_CALL)
        check_storable_draws(model)
    model = float_copy(model).cpu()
    with torch.autocast("cpu", enabled=False):
        x = _example(model, example)
        flat, expected = _prepared(model, x, num_samples, seed)
        inputs = dict(zip(names_of("input", x), row_tensors(x), strict=True))
        outputs = [f"output_{n}" if n in inputs else n for n in names_of("output", expected)]
        data = _trace(flat, inputs, outputs, free_lengths=True).SerializeToString()
    _verify(_session(data, [*inputs]), x, row_tensors(expected), row_axis=int(bool(num_samples)))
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
        model_path: From `fastsb.save`.
        onnx_path: From `fastsb.export_onnx`.
        validation: (x, y) to score both on.
        example: A batch of inputs to time, if there is no `validation`; see `export_onnx`.

    Examples:
        >>> net, x = fastsb.models.MLP(8, max_depth=2), torch.randn(4, 8)
        >>> fastsb.save(net, "net.fastsb")
        >>> fastsb.export_onnx(net, "net.onnx", x)
        >>> report = fastsb.io.compare_onnx("net.fastsb", "net.onnx", example=x)
    """
    files = Path(model_path).read_bytes(), Path(onnx_path).read_bytes()
    model = deserialise(files[0], model_path)
    _checks.module("the model in the file", model)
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
