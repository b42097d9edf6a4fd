"""ONNX export, checked in onnxruntime."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat, _structure
from fastsb._types import Pytree
from fastsb._warnings import warn
from fastsb.io._hooks import check_unpatched
from fastsb.io._onnx_axes import Axis, AxisCheck
from fastsb.io._onnx_graph import (
    FlatModel,
    enforce_shared_axes,
    fix_axes,
    name_batch_axis,
    names_of,
)
from fastsb.io._onnx_int8 import QuantisationReport, compare, quantised
from fastsb.io._onnx_loop import SAMPLE_SUFFIX, loop_over_draws
from fastsb.io._onnx_trials import Trials
from fastsb.io._stored_draws import StoredDraws, check_storable_draws
from fastsb.nn import (
    SAMPLES_PER_CALL,
    Ensemble,
    Inputs,
    call,
    copy_of,
    count_rows,
    find_variational,
    float_copy,
    map_rows,
    repeat_rows,
    row_lists,
    row_outputs,
    row_tensors,
    sample,
    split_rows,
    take_rows,
)
from fastsb.training import as_inputs

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

_OPSET, _CHECKED_ROWS = 18, 9
_INT8_BATCH, _MOST_INT8_DISTANCE = 32, 0.1


def open_session(data: bytes) -> "InferenceSession":
    require_onnx()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised, and some trial sizes are meant to fail.
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def session_function(data: bytes, names: Sequence[str] = ("input",)) -> Callable[..., list[Tensor]]:
    """Return a function that runs the graph on tensors with these names, and returns a list of its
    outputs.
    """
    session = open_session(data)
    used = {part.name for part in session.get_inputs()}

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = {n: t.numpy() for n, t in zip(names, tensors, strict=True) if n in used}
        return [*map(torch.from_numpy, session.run(None, feed))]

    return run


def example_rows(model: nn.Module, example: Pytree) -> Inputs:
    """Return the user's example, or random rows if the model knows their shape."""
    if example is not None:
        if lists := row_lists(x := as_inputs("example", example, model)):
            raise TypeError(
                f"example must hold its rows in tensors, got a {type(lists[0]).__name__} with an "
                f"item for each of its {len(lists[0])} rows; make that a tensor, or if all rows "
                "share it, pass another number of rows"
            )
        return repeat_rows(x, _checks.integer("the number of rows in example", count_rows(x)))
    if (rows := _structure.plausible_rows(model, _CHECKED_ROWS)) is None:
        raise ValueError(
            f"the shape of the input cannot be read from a {type(model).__name__}; pass an "
            "example batch"
        )
    return rows


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings about its own internals, and about packages that it does not
    need.
    """
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # This warning concerns inputs that share the batch axis.
            warnings.filterwarnings("ignore", "# The axis name")
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _naming_the_cause(model: nn.Module) -> Iterator[None]:
    """Raise an exporter's error with only its cause.

    The exporter's own message fills pages, and has the cause at the end of its chain.
    """
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise RuntimeError(
            f"torch cannot export the {type(model).__name__} to ONNX "
            f"({type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}), so nothing was "
            "written; its forward must not branch on a tensor's values or call an operation that "
            "ONNX lacks. fastsb.save stores any model"
        ) from error


def trace_to_onnx(
    model: nn.Module, x: Tensor, input_name: str, output_names: Sequence[str]
) -> "ModelProto":
    flat, shapes = FlatModel(model, x), ({0: torch.export.Dim("batch")},)
    return _proto(_trace(flat, {input_name: x}, output_names, shapes))


def _trace(
    model: FlatModel,
    inputs: dict[str, Tensor],
    output_names: Sequence[str],
    dynamic_shapes: tuple[Mapping[int, object], ...],
) -> torch.onnx.ONNXProgram:
    with _quietly(), _naming_the_cause(model.model):
        program = torch.onnx.export(
            model.eval(),
            (*inputs.values(),),
            input_names=[*inputs],
            output_names=output_names,
            dynamic_shapes=(dynamic_shapes,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program


def _proto(program: torch.onnx.ONNXProgram) -> "ModelProto":
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        # These properties are stack traces, which would reveal the user's file paths.
        part.ClearField("metadata_props")
    return proto


def _verify(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    if gap := _structure.disagreement(outputs, expected):
        raise RuntimeError(
            f"onnxruntime's outputs differ from the model's by {gap:g}, so nothing was "
            "written; the model must treat each row alone, and not be random in eval()"
        )


def require_onnx() -> None:
    """Check that the ONNX packages are installed, and turn off onnxruntime's telemetry.

    Call this before onnxruntime is imported, which is when it reads the variable.
    """
    # onnxruntime would otherwise send usage reports to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for package in ("onnxruntime", "onnxscript"):
        _checks.installed(package, "onnx", "ONNX export")


def _as_chain(model: nn.Module, x: Inputs) -> nn.Module | None:
    """Return the model as a chain of plain, pruned layers, or None if that would compute something
    else. The exporter then traces the model itself.
    """
    if not isinstance(x, Tensor):
        return None
    try:
        layers = _structure.lower(model, None)
        check_unpatched(model)
    except (TypeError, ValueError):
        return None
    if any(find_variational(layer, Ensemble) for layer in layers):
        return None  # The ensemble's members have not been lowered.
    try:
        for step in (_structure.shrink, _structure.for_inference, _structure.pad_channels):
            layers = step(layers, x[:1])
        return nn.Sequential(*layers)
    except AttributeError:  # A layer, such as an LSTM, returned something other than a tensor.
        return None


def _unwatched(model: nn.Module, x: Inputs) -> nn.Module:
    """Return the model without the hooks that only watch, unless its outputs depend on them.

    Such hooks then see none of the tensors of the tracing and the trials.
    """
    if (copy := _structure.without_watchers(model)) is model:
        return model
    with suppress(TypeError):
        _structure.layers_of(copy)
        return copy
    for rows in (take_rows(x, slice(1)), repeat_rows(x, 2)):
        expected = _structure.outputs_of(model, rows)
        try:
            outputs = _structure.outputs_of(copy, rows)
        except Exception:  # The copy lacks what a hook stores, and may fail in any way.
            return model
        if _structure.disagreement(outputs, expected, 0.0, every_row=True):
            return model
    return copy


class _Export:
    """A graph that was traced at the size of `x`, and matches the model there.

    Attributes:
        axes: Tells which of its axes may be free.
    """

    def __init__(
        self, model: nn.Module, x: Inputs, num_samples: int | None, seed: int, *, free_batch: bool
    ) -> None:
        self._model, self._x, self._num_samples, self._seed = model, x, num_samples, seed
        self._free_batch = free_batch
        self.inputs = dict(zip(names_of("input", x), row_tensors(x), strict=True))
        expected = self._call(model, x)  # The model's own error for a wrong shape is the clearest.
        self._expected = self._rows_first(row_tensors(expected))
        flat, is_lowered, looped = self._flat_model()
        self._looped = (
            None if looped is None else {f"loop.draw_{i}": t for i, t in enumerate(looped)}
        )
        draw = {name: values[0] for name, values in (self._looped or {}).items()}
        names = [f"output_{n}" if n in self.inputs else n for n in names_of("output", expected)]
        names = names if looped is None else [name + SAMPLE_SUFFIX for name in names]
        # A named Dim would raise an error at a branch on the size, where AUTO records a condition.
        shapes = tuple(
            dict.fromkeys(range(not free_batch, tensor.dim()), torch.export.Dim.AUTO)
            for tensor in self.inputs.values()
        )
        program = _trace(flat, self.inputs | draw, names, (*shapes, *({} for _ in draw)))
        self._proto = _proto(program)
        del self._proto.graph.input[len(self.inputs) :]  # The loop will define the draws.
        name_batch_axis(self._proto.graph)
        self._open()
        assert program.exported_program is not None
        trials = Trials(
            row_tensors(x),
            self._run_model,
            self._run_graph,
            lambda *tensors: torch.export.export(flat, (*tensors, *draw.values()), strict=False),
        )
        sizes, conditions = _compat.traced_sizes(program.exported_program)
        self.axes = AxisCheck(trials, sizes[: len(self.inputs)], conditions, is_lowered=is_lowered)

    def _call(self, model: nn.Module, x: Inputs) -> object:
        # torch's fused transformer layers put zeros at padded positions, which its graph does not.
        with torch.no_grad(), _structure.WithoutFastPaths():
            if self._num_samples is None:
                return row_outputs(call(model, x))
            return sample(model, x, self._num_samples, seed=self._seed, chunk_size=count_rows(x))

    @torch.no_grad()
    def _flat_model(self) -> tuple[FlatModel, bool, list[Tensor] | None]:
        """Return what to trace, whether that is a chain of plain layers, and any looped draws."""
        chain = None if self._num_samples else _as_chain(self._model, self._x)
        if chain is not None:
            return FlatModel(chain, self._x), True, None
        draws = StoredDraws(copy := copy_of(self._model), self._x, self._num_samples, self._seed)
        return FlatModel(copy, self._x, draws), False, draws.looped

    def _rows_first(self, outputs: list[Tensor]) -> list[Tensor]:
        return [output.movedim(1, 0) for output in outputs] if self._num_samples else outputs

    def _run_model(self, *tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        x = map_rows(lambda _: next(remaining), self._x)
        return self._rows_first(row_tensors(self._call(self._model, x)))

    def _run_graph(self, *tensors: Tensor) -> list[Tensor]:
        return self._rows_first(self._session(*tensors))

    def _open(self) -> None:
        proto = self._proto
        if self._num_samples and self._looped is not None:
            proto = loop_over_draws(proto, self._looped, self._num_samples)
        self._data: bytes = proto.SerializeToString()
        self._session = session_function(self._data, [*self.inputs])
        _verify(self._run_graph(*self.inputs.values()), self._expected)

    def finished(self, fixed: Iterable[Axis]) -> bytes:
        """Return the file's contents, in which these axes have the example's sizes."""
        names = [*self.inputs]
        sizes = {(names[i], axis): self.inputs[names[i]].shape[axis] for i, axis in fixed}
        graph, ties = self._proto.graph, {str(a): str(b) for a, b in self.axes.ties.items()}
        if any([fix_axes(graph, sizes), enforce_shared_axes(graph, ties)]):
            self._open()
        if self._free_batch:
            rows = (self._run_graph(*row_tensors(row)) for row in split_rows(self._x, 1))
            pairs = zip(map(torch.cat, zip(*rows, strict=True)), self._expected, strict=True)
            for got, expected in pairs:
                if got.shape == expected.shape:  # Another output may compare every pair of rows.
                    _verify([got], [expected])
        return self._data


def _in_int8(
    data: bytes, names: Sequence[str], batches: Sequence[Inputs]
) -> tuple[bytes, QuantisationReport]:
    """Quantise the graph, and measure the change.

    Of several batches, the last is held out from the calibration for that.
    """
    tensors = [row_tensors(batch) for batch in batches]
    feeds = [{n: t.numpy() for n, t in zip(names, tensor, strict=True)} for tensor in tensors]
    small = quantised(data, feeds[:-1] or feeds)
    got, expected = (
        session_function(graph_bytes, names)(*tensors[-1]) for graph_bytes in (small, data)
    )
    report = compare(got, expected, len(data), len(small))
    if not report.distance < _MOST_INT8_DISTANCE:
        warn(f"{report} Check its accuracy, or export it without int8")
    return small, report


def export_network(
    model: nn.Module, example: Inputs, num_samples: int | None, seed: int, *, int8: bool = False
) -> tuple[bytes, QuantisationReport | None]:
    if num_samples is not None:
        num_samples = _checks.integer("num_samples", num_samples, 1, SAMPLES_PER_CALL)
        check_storable_draws(model)
    model, notes = float_copy(model).cpu(), []
    with torch.autocast("cpu", enabled=False):
        x = example_rows(model, example)
        with torch.no_grad():
            model = _unwatched(model, x)
        # With several rows, the exporter does not take their number for a constant.
        rows = repeat_rows(x, _CHECKED_ROWS)
        export = _Export(model, rows, num_samples, seed, free_batch=True)
        if fault := export.axes.batch_fault():
            notes.append(f"the number of rows is fixed at {count_rows(x)}, because {fault}")
            export = _Export(model, x, num_samples, seed, free_batch=False)
        fixed = export.axes.fixed_axes(has_free_batch=not fault)
        data = export.finished(fixed)
    for (i, axis), reason in fixed.items():
        name, tensor = [*export.inputs.items()][i]
        if reason:
            notes.append(
                f"axis {axis} of {name} is fixed at {tensor.shape[axis]}, because {reason}"
            )
    if notes:
        warn(f"in the ONNX graph, {'; '.join(notes)}; for another size, export an example of it")
    if not int8:
        return data, None
    size = count_rows(x) if fault else min(max(count_rows(x) // 4, 1), _INT8_BATCH)
    batches = [part for part in split_rows(x, size) if count_rows(part) == size]
    return _in_int8(data, [*export.inputs], batches)
