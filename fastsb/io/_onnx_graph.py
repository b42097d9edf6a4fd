"""A network of any inputs and outputs as the flat function that an ONNX graph is."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastsb import _compat
from fastsb._types import Pytree
from fastsb.io._stored_draws import StoredDraws
from fastsb.nn import Inputs, call, has_rows, map_rows, row_outputs, row_tensors

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto


def _rename_sizes(graph: "GraphProto", names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                words = re.split(r"(\w+)", dim.dim_param)
                dim.dim_param = "".join(names.get(word, word) for word in words)


def name_batch_axis(graph: "GraphProto") -> None:
    """Call the inputs' first axes "batch" in place of the exporter's symbols, if they are free."""
    symbols = {value.type.tensor_type.shape.dim[0].dim_param for value in graph.input} - {""}
    _rename_sizes(graph, dict.fromkeys(symbols, "batch"))


def fix_axes(graph: "GraphProto", sizes: dict[tuple[str, int], int]) -> bool:
    """Give axes, named by their input and number, fixed sizes. Return True if any was free."""
    named_sizes = {}
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, axis) in sizes and dim.dim_param:
                named_sizes[dim.dim_param] = sizes[value.name, axis]
    for value in (*graph.input, *graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in named_sizes:
                dim.dim_value = named_sizes[dim.dim_param]
    return bool(named_sizes)


def enforce_shared_axes(graph: "GraphProto", same_as: dict[str, str]) -> bool:
    """Make the graph fail unless axes of one name are equal. Return True if it has such axes.

    onnxruntime does not check that, and would broadcast a length of 1. So each later input is
    reshaped to the size that the first has. `same_as` gives further axes the names of others.
    """
    from onnx import helper

    _rename_sizes(graph, same_as)
    first_with: dict[str, tuple[str, int]] = {}
    checks: list[NodeProto] = []
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            source, position = first_with.setdefault(dim.dim_param, (value.name, axis))
            if not (axis and dim.dim_param) or (source, position) == (value.name, axis):
                continue
            parts = "before", "size", "after", "shape", "checked"
            before, size, after, shape, checked = (f"{value.name}.{axis}.{part}" for part in parts)
            for node in (*checks, *graph.node):
                node.input[:] = [checked if name == value.name else name for name in node.input]
            checks[:0] = [
                helper.make_node("Shape", [value.name], [before], end=axis),
                helper.make_node("Shape", [source], [size], start=position, end=position + 1),
                helper.make_node("Shape", [value.name], [after], start=axis + 1),
                helper.make_node("Concat", [before, size, after], [shape], axis=0),
                helper.make_node("Reshape", [value.name, shape], [checked], allowzero=1),
            ]
    for node in reversed(checks):
        graph.node.insert(0, node)
    return bool(checks)


def names_of(stem: str, tree: Pytree) -> list[str]:
    """Return a name for each tensor that has rows. x['a'][0] is "a_0", x[1] is "input_1", and x
    itself is "input".
    """
    paths = (path for path, leaf in _compat.named_leaves("", tree) if has_rows(leaf))
    quoted = ([*filter(None, re.split(r"\['|'\]|\[|\]|^\.", path))] for path in paths)
    return ["_".join(keys if keys and not keys[0].isdigit() else [stem, *keys]) for keys in quoted]


class _ContiguousAttention(TorchFunctionMode):
    """Makes attention's output contiguous.

    The exporter fails where a reshape relies on the strides of a fused attention's output.
    """

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        result = func(*args, **kwargs or {})
        if func is nn.functional.scaled_dot_product_attention:
            return result.clone(memory_format=torch.contiguous_format)
        return result


class FlatModel(nn.Module):
    """Takes the tensors of inputs like `example`, and returns those of the outputs.

    If the `draws` are looped over, one sample's tensors follow those of the inputs.
    """

    def __init__(self, model: nn.Module, example: Inputs, draws: StoredDraws | None = None) -> None:
        super().__init__()
        self.model, self._run_draws = model, None if draws is None else draws.run
        self._inputs = lambda tensors: map_rows(lambda _: next(tensors), example)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        x = self._inputs(remaining := iter(tensors))
        with _ContiguousAttention():
            if self._run_draws is None:
                return (*row_tensors(row_outputs(call(self.model, x))),)
            return (*self._run_draws(x, [*remaining]),)
