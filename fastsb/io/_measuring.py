"""Times models, and measures a model file against its ONNX export."""

import os
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from fastsb import _checks
from fastsb._structure import lower
from fastsb.io._contents import deserialise
from fastsb.io._onnx import example_rows, session_function
from fastsb.io._report import Measurements, Report, describe_layers
from fastsb.nn import Inputs, call, repeat_rows
from fastsb.training import Forward, LabelledRows, UnknownTaskError, first_batch

_MOST_ROUNDS, _SECONDS = 15, 0.1  # This much time is spent on each batch size.
# A median needs this many rounds to ignore a disturbed one. They may take this many times as long.
_FEWEST_ROUNDS, _OVERTIME = 3, 10
_BATCH_SIZE = 256


@torch.no_grad()
def latencies(
    models: Sequence[Forward],
    x: Inputs,
    sizes: Iterable[int] = (1, _BATCH_SIZE),
    seconds: float = _SECONDS,
) -> list[dict[int, float]]:
    """Return each model's median milliseconds for each batch size.

    The models take turns, so that all see the same drift of the machine. A model's first call
    allocates its memory, and is never timed. Each later call of a quick model also follows one
    that is not timed, which brings it back into the cache.
    """
    results: list[dict[int, float]] = [{} for _ in models]
    for rows in dict.fromkeys(sizes):
        batch, times = repeat_rows(x, rows), [list[float]() for _ in models]
        start = time.perf_counter()
        for rounds in range(1, _MOST_ROUNDS + 1):
            for model, model_times in zip(models, times, strict=True):
                if not model_times or model_times[-1] <= seconds:
                    call(model, batch)
                model_times.append(_seconds_of_call(model, batch))
            if time.perf_counter() - start > seconds * (
                _OVERTIME if rounds < _FEWEST_ROUNDS else 1
            ):
                break
        for result, model_times in zip(results, times, strict=True):
            result[rows] = 1e3 * statistics.median(model_times)
    return results


def _seconds_of_call(model: Forward, x: Inputs) -> float:
    start = time.perf_counter()
    call(model, x)
    return time.perf_counter() - start


def compare_onnx(
    model_path: str | os.PathLike[str],
    onnx_path: str | os.PathLike[str],
    *,
    validation: tuple[Inputs, Inputs] | None = None,
    example: Inputs = None,
) -> Report:
    """Measures a network's model file against its ONNX export: size, latency and error.

    Args:
        model_path: From `fastsb.save`.
        onnx_path: From `fastsb.export_onnx`.
        validation: (x, y) to score both on, as `fastsb.compress` would.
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
    runs: list[Forward] = [model, session_function(files[1])]
    rows = None
    if validation is not None:
        example = first_batch("validation", validation, model, _BATCH_SIZE)[0]
        with suppress(UnknownTaskError):  # The report then has no errors.
            rows = LabelledRows("validation", validation, model)
    times = latencies(runs, example_rows(model, example))
    layers = describe_layers(nn.Sequential(*lower(model, None)))
    weights, measurements = sum(layer.weights for layer in layers), []
    for run, data, latency in zip(runs, files, times, strict=True):
        error, _, ece = (None, None, None) if rows is None else rows.score(run)
        measurements.append(
            Measurements(error, ece, weights=weights, bytes=len(data), latency=latency)
        )
    whole = tuple(replace(layer, bits=32, precision=23) for layer in layers)
    name = None if rows is None else rows.likelihood._error_name
    return Report(measurements[0], measurements[1], whole, error_name=name)
