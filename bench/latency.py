"""Latency of models in PyTorch and in onnxruntime, against the first of them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fastsb
from bench.formatting import milliseconds
from fastsb._structure import count_flops, flop_rows
from fastsb.io import latencies, open_session

_COLUMNS = (f"{engine}, batch {n}" for engine in ("PyTorch", "onnxruntime") for n in (1, 256))
HEADER = ["Milliseconds", "FLOPs", *_COLUMNS]


def _in_onnxruntime(model: nn.Module, x: Any) -> Callable[..., Any]:
    with tempfile.TemporaryDirectory() as folder:
        fastsb.export_onnx(model, path := Path(folder) / "model.onnx", x)
        session = open_session(path.read_bytes())

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = kwargs or {"input": args[0]}
        return session.run(None, {name: value.numpy() for name, value in inputs.items()})

    return run


def latency_rows(name: str, models: list[nn.Module], x: Any) -> list[list[str]]:
    """On one thread, in turns."""
    torch.set_num_threads(1)
    sessions = [_in_onnxruntime(model, flop_rows(x)) for model in models]
    times, rows = [latencies(each, x) for each in (models, sessions)], []
    flops = [count_flops(model, flop_rows(x)) for model in models]
    for i, own in enumerate(flops):
        cells = [f"{milliseconds(t[i][n])} ({t[0][n] / t[i][n]:.1f}x)" for t in times for n in t[i]]
        rows.append([name, f"{own / flops[0]:.0%}", *cells])
    return rows
