"""Quantises an exported graph to 8-bit integers with onnxruntime, and measures the change."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class QuantisationReport:
    """What `export_onnx(int8=True)` changed, on the example's rows; print it.

    Attributes:
        distance: The mean squared change of an output over its variance, for the one that moved
            most.
        largest_change: The largest change of any one value.
        float_bytes, int8_bytes: The size of the graph before and after.
    """

    distance: float
    largest_change: float
    float_bytes: int
    int8_bytes: int

    def __str__(self) -> str:
        return (
            f"int8 moved the outputs by {self.distance:.2%} of their variance, and one value by "
            f"{self.largest_change:.3g}. The file has {self.int8_bytes:,} bytes in place of "
            f"{self.float_bytes:,}."
        )


class _Feeds:
    """The reader of calibration data that onnxruntime asks for."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds: Iterator[Feed] = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantised(data: bytes, feeds: Sequence[Feed]) -> bytes:
    """Return the graph with int8 weights and products.

    Matrix products find their inputs' ranges as they run. onnxruntime's convolutions are quick only
    with fixed ranges, so a graph that has several takes them from the `feeds`.
    """
    import onnx
    from onnxruntime import quantization

    graph = onnx.load_from_string(data).graph
    kinds, inputs = [node.op_type for node in graph.node], {part.name for part in graph.input}
    with tempfile.TemporaryDirectory(prefix="fastsb-") as folder:
        given, folded, result = (Path(folder) / name for name in ("given", "folded", "result"))
        given.write_bytes(data)
        quantization.quant_pre_process(given, folded, skip_symbolic_shape=True)
        if kinds.count("Conv") > kinds.count("MatMul") + kinds.count("Gemm"):
            used = _Feeds([{name: feed[name] for name in inputs} for feed in feeds])
            options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(folded, result, used, **options)
        else:
            # The quantiser transposes some weights, and older ones then trip over the old shapes.
            model = onnx.load(folded)
            model.graph.ClearField("value_info")
            kinds = ["MatMul", "Gather"]
            quantization.quantize_dynamic(
                model, result, op_types_to_quantize=kinds, per_channel=True
            )
        return result.read_bytes()


def compare(
    got: Sequence[Tensor], expected: Sequence[Tensor], float_bytes: int, int8_bytes: int
) -> QuantisationReport:
    distance = largest = 0.0
    for ours, theirs in zip(got, expected, strict=True):
        counts = theirs.isfinite()
        if theirs.is_floating_point() and counts.any():
            changes, values = (
                (ours - theirs)[counts].double().nan_to_num(np.inf),
                theirs[counts].double(),
            )
            variance = float(values.var(correction=0)) or float(values.square().mean()) or 1.0
            distance = max(distance, float(changes.square().mean()) / variance)
            largest = max(largest, float(changes.abs().max()))
    return QuantisationReport(distance, largest, float_bytes, int8_bytes)
