"""Turns a traced graph into the kernels' description of a dense network."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import _layers
from fastsb._graph._builder import Builder, Memory, NoKernelError, Transposed, Value
from fastsb._graph._elementwise import ELEMENTWISE_RULES
from fastsb._graph._nodes import Graph, Layout, Node, UnsupportedError, map_leaves, substitute
from fastsb._graph._symbols import IN_PLACE_OPERATORS
from fastsb.kernels import network as ops

_RULES: dict[str, Callable[..., object]] = {
    **ELEMENTWISE_RULES,
    **_layers.LAYER_RULES,
    "stack": _layers.stack,
}
# These operations read their tensors in place. Any other rule may compute with a constant as it
# lowers.
_READING_IN_PLACE = {"linear", "matmul", "mm", "layer_norm", "group_norm", "rms_norm"}
# These errors come from arguments that a rule does not have, or that are wrong.
_ARGUMENT_ERRORS = TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError
_NOT_NUMBERS = "the kernels take only inputs that are rows of floating-point numbers"


class Lowered(NamedTuple):
    """A traced model in the kernel's terms.

    Attributes:
        network: Its input is the model's inputs side by side, with each row flattened. What
            `forward` computes from buffers and frozen parameters is built in, and joins the graph's
            snapshot.
        stacks: The module of each `Stack` and `Blocks`, in their order. In eval() the caller draws
            their masks.
    """

    network: ops.Network
    stacks: list[nn.Module]


class _Lowering:
    """Lowers nodes one by one, each after those that it reads. The inputs lie side by side."""

    def __init__(self, layouts: Mapping[Node, Layout | None]) -> None:
        self.memory = Memory(0, 0)
        self.results: dict[Node, object] = {}
        like = next((layout.like for layout in layouts.values() if layout), None)
        if like is None or not like.is_floating_point():
            raise UnsupportedError(_NOT_NUMBERS)
        for node, layout in layouts.items():
            if (
                not (layout and layout.shape and layout.like.dtype is like.dtype)
                or 0 in layout.shape
            ):
                raise UnsupportedError(_NOT_NUMBERS)
            row_shape = tuple(size for size in layout.shape if size is not None)
            self.results[node] = Value(self.memory, (None,), row_shape, self.memory.width)
            self.memory.width += math.prod(row_shape)
        self.builder = Builder(like, self.memory.width)
        # The attributes of these modules are built into the operations.
        self.modules: list[nn.Module] = []
        # This maps each stack to its number of samples.
        self.stacks: dict[nn.Module, int | None] = {}

    def result(self, node: Node) -> object:
        if node.name == "rows":
            return _layers.ROWS
        if node not in self.results:
            args, kwargs = substitute((node.args, node.kwargs), self.result)
            try:
                self.results[node] = self._lower(node, args, kwargs)
            except (NoKernelError, *_ARGUMENT_ERRORS) as error:
                detail = error if isinstance(error, NoKernelError) else "with these arguments"
                where = (
                    f"{node.place} ({node.name})" if node.module else f"{node.name} in {node.place}"
                )
                raise UnsupportedError(f"{where} has no fused kernel {detail}".strip()) from error
        return self.results[node]

    def _lower(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        net, leaves = self.builder, list[object]()
        map_leaves((args, kwargs), leaves.append)
        if node.module is not None:
            return self._lower_module(node, node.module, args, kwargs)
        if node.target is None:
            raise NoKernelError
        if node.name in ("unpack", "getitem") and isinstance(args[0], tuple):
            return node.target(*args)
        is_constant = not (node.is_random or node.in_place or any(map(_varies, leaves)))
        if is_constant or node.name not in _READING_IN_PLACE:
            net.constants.update(leaf for leaf in leaves if isinstance(leaf, Tensor))
        if is_constant:
            return node.target(*args, **kwargs)
        if node.name in _layers.RESHAPES and isinstance(args[0], Tensor):
            return _layers.as_row(net, args[0], node.target(*args, **kwargs))
        if node.name in _layers.RESHAPES:
            return _layers.reshape(net, node.name, node.target, args, kwargs)
        if node.name in _layers.CUTS:
            return _layers.cut(net, node.name, node.target, args, kwargs)
        if node.name == "getitem":
            return _layers.index(net, *args)
        if node.name == "t" or (node.name == "getattr" and args[1] in ("T", "mT")):
            return Transposed(args[0])
        name = node.name[1:] if node.name in IN_PLACE_OPERATORS else node.name.removesuffix("_")
        if name not in _RULES or (node.in_place and not isinstance(args[0], Value)):
            raise NoKernelError
        result = _RULES[name](net, *args, **kwargs)
        return net.write(net.value(args[0]), net.value(result)) if node.in_place else result

    def _lower_module(
        self, node: Node, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        self.modules += module, *module.children()
        if isinstance(module, nn.BatchNorm1d):
            return _layers.batch_norm(self.builder, module, *args, **kwargs)
        if isinstance(module, _compat.DropoutBase) and not node.is_random:
            return args[0]
        if not hasattr(module, "_as_operation"):
            raise NoKernelError
        return self._lower_stack(node, module, *args, **kwargs)  # type: ignore[arg-type]

    def _lower_stack(
        self,
        node: Node,
        module: nn.Module,
        /,
        x: object,
        num_samples: int | None = None,
        sample_dim: int | None = None,
    ) -> Value:
        """Lower a call of a stack.

        A stack describes itself by `_as_operation(source, width)`, or returns None.
        """
        net, x = self.builder, self.builder.rows(x)
        if sample_dim in (0, -3) and len(x.lead) == 2:
            num_samples = x.lead[0]
        elif sample_dim is not None or len(x.lead) == 2:
            raise NoKernelError("unless sample_dim=0 names the samples")
        operation = module._as_operation(net.read(x), x.width)  # type: ignore[operator]
        if operation is None:
            raise NoKernelError
        if module in self.stacks:
            raise NoKernelError("when it runs twice")
        if isinstance(operation, ops.Blocks):
            layout = Layout((None, x.width), net.like)
            blocks = [self._lower_block(b, layout, operation.adds_residual) for b in node.blocks]
            operation = operation._replace(blocks=blocks)
        self.stacks[module] = num_samples if operation.masks else None
        lead = (None,) if num_samples is None else (num_samples, None)
        return net.emit(operation, replace(x, lead=lead))

    def _lower_block(self, graph: Graph, layout: Layout, is_copied: bool) -> list[ops.Operation]:
        block = _Lowering({graph.inputs[0]: layout})
        block.memory.is_writable = is_copied
        output = block.run(graph)
        output = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(output, Value) or output.shape != layout.shape:
            raise NoKernelError("for blocks that change the shape")
        operations = block.builder.finish(output)
        if any(isinstance(op, ops.Dropout | ops.Stack | ops.Blocks) for op in operations):
            raise NoKernelError("for blocks with dropout or stacks in them")
        self.builder.constants |= block.builder.constants
        self.modules += block.modules
        return operations

    def run(self, graph: Graph) -> object:
        for node in graph.nodes:
            self.result(node)
        return substitute(graph.output, self.result)

    def selected(self, output: object, select: Callable[[object], Tensor]) -> Value:
        """Find out which outputs `select` joins, by giving it tensors that hold their numbers."""
        if isinstance(output, Value):
            return output
        values: list[Value] = []

        def numbered(leaf: object) -> object:
            if not isinstance(leaf, Value):
                return leaf.detach().float() * math.nan if isinstance(leaf, Tensor) else leaf
            values.append(leaf)
            return torch.full([size or 1 for size in leaf.shape], len(values) - 1.0, device="cpu")

        numbers = select(map_leaves(output, numbered))
        if numbers.dim() < 2 or bool(numbers.isnan().any()):
            raise UnsupportedError("the model's output is not (rows, outputs)")
        parts = [values[int(n)] for n in numbers.flatten(0, -2)[0].unique_consecutive()]
        return parts[0] if len(parts) == 1 else _layers.cat(self.builder, parts, -1)


def _varies(operand: object) -> bool:
    is_learned = isinstance(operand, Tensor) and operand.requires_grad
    is_lowered = isinstance(operand, Value | Transposed | _layers.Stacked)
    return is_learned or is_lowered or operand is _layers.ROWS


def _statistics(operations: Sequence[ops.Operation]) -> list[Tensor]:
    """Return the running statistics that the operations update."""
    tensors: list[Tensor] = []
    for op in operations:
        if isinstance(op, ops.Blocks):
            tensors += [tensor for block in op.blocks for tensor in _statistics(block)]
        elif isinstance(op, ops.Stack | ops.BatchNorm):
            is_fixed = op.options.fixed_stats if isinstance(op, ops.Stack) else op.fixed
            tensors += () if is_fixed else ops.tensors_in(op.stats)
    return tensors


def _first_tensor(output: object) -> Tensor:
    return next(leaf for leaf in _compat.tree_leaves(output) if isinstance(leaf, Tensor))


def lower(graph: Graph, select: Callable[[object], Tensor] = _first_tensor) -> Lowered:
    """Describe a graph to the kernels, or raise UnsupportedError with the reason.

    Args:
        graph: If it was traced without `num_samples`, so that its output has no axis of
            samples, the network has `separate_calls`.
        select: Given the model's outputs, it returns one of them, or several side by side.
    """
    lowering = _Lowering({node: node.layout for node in graph.inputs})
    output = lowering.selected(lowering.run(graph), select)
    if not output.lead or len(output.row_shape) != 1:
        raise UnsupportedError("the model's output is not (rows, outputs)")
    operations, separate_calls = lowering.builder.finish(output), len(output.lead) == 1
    drawing = [op for op in operations if isinstance(op, ops.Stack | ops.Blocks)]
    for op, samples in zip(drawing, lowering.stacks.values(), strict=True):
        if op.masks and (samples,) != (output.lead[:-1] or (None,)):
            raise UnsupportedError("a stack draws another number of samples than the model returns")
    if separate_calls:
        operations = [
            op._replace(per_sample=True) if isinstance(op, ops.Dropout) else op for op in operations
        ]
    statistics = _statistics(operations)
    if len({*statistics} - lowering.builder.constants) < len(statistics):
        raise UnsupportedError("forward uses a norm's running statistics twice")
    for module in lowering.modules:
        graph.snapshot.watch_contents(vars(module))
    for tensor in lowering.builder.constants:
        if not tensor.requires_grad:
            graph.snapshot.watch_values(tensor)
    network = ops.Network(lowering.builder.inputs, operations, separate_calls)
    return Lowered(network, [*lowering.stacks])


class LayoutFinder:
    """Finds the layouts in a graph of these inputs, which need not be complete, by lowering it."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._inputs = inputs

    @functools.cached_property
    def _lowering(self) -> _Lowering:
        return _Lowering({node: node.layout for node in self._inputs})

    def __call__(self, node: Node) -> Layout | None:
        """Return None unless what leads to the node is a dense network."""
        try:
            result = self._lowering.result(node)
        except UnsupportedError:
            return None
        if isinstance(result, Value) and result.lead:
            return Layout(result.shape, self._lowering.builder.like)
        return None
