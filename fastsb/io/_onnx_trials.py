"""Compares an ONNX graph with its model on inputs of other sizes than the example's."""

import enum
import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastsb._structure import row_gap

Shapes = tuple[tuple[int, ...], ...]  # There is one shape for each input.
Run = Callable[..., Sequence[Tensor]]

# An error in the graph may be small beside an output's offset, so the tolerance also depends on how
# the output varies between rows. These are shares of the largest output, and of that variation.
_ROUNDING, _MAX_TOLERANCE, _SHARE_OF_VARIATION = 2e-5, 1e-3, 5e-3
# Larger inputs are not run, unless the example is nearly as large. Attention is quadratic.
_MAX_VALUES, _MAX_LENGTH, _MAX_GROWTH = 2**22, 2100, 5


class Outcome(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    GRAPH_FAILS = enum.auto()
    MODEL_FAILS = enum.auto()


def _resized(tensor: Tensor, shape: tuple[int, ...], from_end: bool) -> Tensor:
    """Stretch each axis, so that ids stay valid and a mask stays aligned with them."""
    tensor = tensor[torch.arange(shape[0]) % len(tensor)]
    for axis, size in enumerate(shape[1:], 1):
        last = tensor.shape[axis] - 1
        index = torch.linspace(last if from_end and size == 1 else 0, last, size)
        tensor = tensor.index_select(axis, index.round().long())
    return tensor.contiguous()


def _with_noise(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Return the tensor with noise added.

    An example of zeros, or a stretched one, would hide a wrong window or stride.
    """
    if not tensor.is_floating_point():
        return tensor
    spread = float(tensor.nan_to_num(0, 0, 0).std(correction=0)) or 1.0
    return tensor + spread * torch.rand(tensor.shape, generator=generator)


def _tolerance(expected: Tensor) -> float:
    if not expected.numel():
        return 0.0
    values = expected.double().nan_to_num(0, 0, 0)
    largest = float(values.abs().max())
    variation = float(values.std(0).mean()) if len(values) > 1 else math.inf
    return max(_ROUNDING * largest, min(_MAX_TOLERANCE * largest, _SHARE_OF_VARIATION * variation))


class Trials:
    """Runs a model and its graph on inputs that are made from the example.

    Args:
        example: The tensors that the graph was traced with.
        model, graph: Each takes such tensors, and returns outputs with their rows on axis 0.
        trace: Takes such tensors, and raises an error if the model does not take their shapes. It
            computes nothing, so they may be of any size.
    """

    def __init__(
        self, example: Sequence[Tensor], model: Run, graph: Run, trace: Callable[..., object]
    ) -> None:
        self._example, self._model, self._graph, self._trace = example, model, graph, trace
        self.shapes: Shapes = tuple(tuple(tensor.shape) for tensor in example)
        self._outcomes: dict[Shapes, Outcome] = {}
        # What rounding does at the traced size is no sign of a wrong graph at another.
        self._rounding = [0.0] * len(model(*example))
        if run := self._run_model(self.shapes):
            self._rounding = [
                *map(row_gap, self._run_graph(run[0]) or (), run[1])
            ] or self._rounding

    def is_affordable(self, shapes: Shapes) -> bool:
        values, given = (sum(map(math.prod, group)) for group in (shapes, self.shapes))
        return values <= max(_MAX_VALUES, _MAX_GROWTH * given) and all(
            size <= max(_MAX_LENGTH, _MAX_GROWTH * old)
            for shape, old_shape in zip(shapes, self.shapes, strict=True)
            for size, old in zip(shape[1:], old_shape[1:], strict=True)
        )

    def _inputs(self, shapes: Shapes, from_end: bool = False) -> list[Tensor]:
        return [
            _resized(t, shape, from_end) for t, shape in zip(self._example, shapes, strict=True)
        ]

    def _run_model(
        self, shapes: Shapes, from_end: bool = False
    ) -> tuple[list[Tensor], Sequence[Tensor]] | None:
        """Return inputs and the model's outputs. Noise is left out if the model cannot take it."""
        plain, generator = self._inputs(shapes, from_end), torch.Generator().manual_seed(0)
        noisy = [_with_noise(tensor, generator) for tensor in plain]
        for inputs in (noisy, plain):
            try:
                with warnings.catch_warnings(action="ignore"):
                    outputs = self._model(*inputs)
            except Exception:  # A model refuses a size in any way that it likes.
                continue
            if inputs is plain or not any(output.isnan().any() for output in outputs):
                return inputs, outputs
        return None

    def _run_graph(self, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        try:
            return self._graph(*inputs)
        except Exception:  # onnxruntime's errors have no other base in common.
            return None

    def model_takes(self, shapes: Shapes) -> bool:
        if self.is_affordable(shapes):
            return self._run_model(shapes) is not None
        pairs = zip(self._example, shapes, strict=True)
        try:
            self._trace(*(tensor.new_zeros(()).expand(shape) for tensor, shape in pairs))
        except Exception:
            return False
        return True

    def graph_takes(self, shapes: Shapes) -> bool:
        return self._run_graph(self._inputs(shapes)) is not None

    def _compare(self, shapes: Shapes, from_end: bool) -> Outcome:
        if (run := self._run_model(shapes, from_end)) is None:
            return Outcome.MODEL_FAILS
        inputs, expected = run
        if (outputs := self._run_graph(inputs)) is None:
            return Outcome.GRAPH_FAILS
        agrees = len(outputs) == len(expected) and all(
            row_gap(got, wanted) <= max(_tolerance(wanted), 10 * rounding)
            for got, wanted, rounding in zip(outputs, expected, self._rounding, strict=True)
        )
        return Outcome.AGREES if agrees else Outcome.DIFFERS

    def compare(self, shapes: Shapes) -> Outcome:
        if shapes not in self._outcomes:
            outcome = self._compare(shapes, from_end=False)
            if outcome is Outcome.DIFFERS and any(1 in shape[1:] for shape in shapes):
                # If the padding comes first, a length of 1 has left nothing else.
                outcome = self._compare(shapes, from_end=True)
            self._outcomes[shapes] = outcome
        return self._outcomes[shapes]
