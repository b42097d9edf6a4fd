"""Traces a model's `forward` to a graph that is certain to compute the same."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import cast

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import _customisation
from fastsb._graph._lowering import LayoutFinder
from fastsb._graph._nodes import Graph, Layout, Node, UnsupportedError, map_leaves, nodes_in
from fastsb._graph._sandbox import CONSTANT_TYPES, Sandbox, unwrap
from fastsb._graph._symbols import IN_PLACE_OPERATORS, Shape, Symbol, is_symbol

# The names of torch's functions and modules that draw, in lower case and without underscores.
_RANDOM = re.compile(
    "rand|dropout|rrelu|bernoulli|nomial|normal$|poisson|uniform|exponential|cauchy|geometric"
    "|gumbel|fractional|attention|lstm|gru|rnn"
)
# These functions update their arguments although their names do not say so, or change their shapes.
_STATEFUL = re.compile(
    "batch_norm|instance_norm|fused_moving"
    "|^((un)?squeeze|t|transpose|swapaxes|swapdims|resize|resize_as|as_strided|set)_$"
)
# The results of these never share memory with their arguments.
ALLOCATING = {"add", "sub", "mul", "truediv", "matmul", "linear", "embedding", "cat", "clone"}
# The answers of these are the same in every call that `check_surroundings` allows.
_QUERIES = (
    *(torch.compiler.is_compiling, torch.compiler.is_exporting, torch.is_autocast_enabled),
    *(torch.jit.is_scripting, torch.jit.is_tracing, is_symbol),
)
_READING_METHODS = {
    *("__getattr__", "__getitem__", "__iter__", "__len__", "__contains__"),
    *("keys", "values", "items", "children", "named_children", "parameters", "buffers"),
}
_ACTIVATIONS = frozenset(
    kind
    for kind in vars(nn).values()
    if getattr(kind, "__module__", None) == nn.ReLU.__module__
    and kind not in (nn.MultiheadAttention, nn.Softmax2d)
)
_WITHOUT_PARAMETERS = _ACTIVATIONS - {nn.PReLU} | {nn.Identity, nn.Flatten, nn.Dropout}
# These modules are recorded as the functions that they call, so that each operation has one form.
_TRACED_THROUGH = (
    *(nn.Sequential, nn.Linear, nn.PReLU, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Unflatten),
    *_WITHOUT_PARAMETERS,
)


def _is_named_random(name: str) -> bool:
    return _RANDOM.search(name.lower().replace("_", "")) is not None


def _may_draw(module: nn.Module) -> bool:
    """Return whether a builtin module, apart from its children, may draw random numbers.

    One of fastsb's modules counts as drawing unless it declares that it does not.
    """
    kind = _customisation.library_class(type(module))
    if kind.__module__.startswith("fastsb."):
        return getattr(module, "_may_draw", True)
    if isinstance(module, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
        return True
    rate = getattr(module, "p", getattr(module, "dropout", True))
    return module.training and bool(rate) and _is_named_random(kind.__name__)


def _named_arguments(
    function: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Return the arguments by name, as far as the function is written in Python."""
    if not isinstance(function, FunctionType):
        return {**kwargs}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names, args, strict=False), **kwargs)


def _without_unread_rows(graph: Graph) -> Graph:
    """Return the graph without unused nodes for the number of rows.

    Every look at a shape records such a node, and the code seldom goes on to use it.
    """
    sources = (source for node in graph.all_nodes() for source in node.sources)
    read = {*nodes_in(graph.output), *sources}
    return graph._replace(nodes=[n for n in graph.nodes if n.name != "rows" or n in read])


class Tracer(Sandbox):
    """Records the tensor operations of the code that runs in its sandbox."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._paths = {id(module): path for path, module in model.named_modules(prefix="model")}
        self._nodes: list[Node] = []
        self._inputs: list[Node] = []
        self._find_layout = LayoutFinder(self._inputs)
        self._rows: Symbol | None = None
        self.place = "model"

    def trace(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Graph:
        _customisation.check_surroundings(self.snapshot)
        _customisation.check_modules(self._model, "model", self.snapshot)
        arguments, structure = _compat.tree_flatten((tuple(args), dict(kwargs)))
        args, kwargs = structure.unflatten([*map(self._input, arguments)])
        try:
            output = self._outside(self._call_module(self._model, "model", args, kwargs))
            self.check_unchanged()
        except UnsupportedError:
            raise
        except Exception as error:  # A user's code can fail in any way, with stand-ins or without.
            raise UnsupportedError(
                f"{self.place} cannot be traced ({type(error).__name__}: {error})"
            ) from error
        return _without_unread_rows(Graph(self._inputs, self._nodes, output, self.snapshot))

    def _input(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return self.admit(value, "an input")
        _customisation.check_tensor(value, "an input")
        layout = Layout((None, *value.shape[1:])[: value.dim()], value.new_empty(0))
        self._inputs.append(Node("input", layout=layout))
        return Symbol(self, self._inputs[-1])

    def layout_of(self, value: Node | Tensor) -> Layout | None:
        if isinstance(value, Tensor):
            return Layout(tuple(value.shape), value)
        return value.layout or self._find_layout(value)

    def rows(self) -> Symbol:
        if self._rows is None:
            first = next(node for node in self._inputs if node.layout and node.layout.shape)
            self._rows = self.record("rows", len, (Symbol(self, first),), {})
        return self._rows

    def _outside(self, value: object) -> object:
        """Return arguments or outputs as a graph holds them."""

        def convert(leaf: object) -> object:
            if type(leaf) is Symbol:
                return leaf._value
            if type(leaf) is Shape:
                return self._outside(tuple(leaf))
            if type(leaf) in CONSTANT_TYPES or leaf is float or leaf is int or leaf is bool:
                return leaf
            kind = type(unwrap(leaf)).__name__
            raise UnsupportedError(f"{self.place} passes on a {kind}, which cannot be traced")

        return map_leaves(value, convert)

    def record(
        self,
        name: str,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> Symbol:
        named = _named_arguments(target, args, kwargs)
        if _STATEFUL.search(name) or any(named.get(k) is not None for k in ("out", "max_norm")):
            raise UnsupportedError(f"{self.place} calls {name}, which changes its arguments")
        node = self._add_node(name, target, args, kwargs)
        node.in_place = (
            name.endswith("_") or name in IN_PLACE_OPERATORS or bool(named.get("inplace"))
        )
        is_off = named.get("training") is False or ("dropout" in name and named.get("p") == 0)
        node.is_random = _is_named_random(name) and not is_off
        first = next(iter((*args, *kwargs.values())), None)
        state = first._state if type(first) is Symbol and name not in ALLOCATING else None
        if state and node.in_place:
            raise UnsupportedError(f"forward changes {state}")
        return Symbol(self, node, state)

    def _add_node(
        self,
        name: str,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Node:
        arguments = cast(tuple[tuple, dict], self._outside((tuple(args), dict(kwargs))))
        self._nodes.append(Node(name, target, *arguments, place=self.place))
        return self._nodes[-1]

    def stand_in(self, value: object, label: str) -> object:
        if isinstance(value, Tensor):
            _customisation.check_tensor(value, label)
            self.snapshot.watch_tensor(value)
            return Symbol(self, value, state=label)
        if any(value is query for query in _QUERIES):
            return value
        return super().stand_in(value, self._paths.get(id(value), label))

    def type_of(self, value: object) -> type:
        if type(value) is not Symbol:
            return torch.Size if type(value) is Shape else super().type_of(value)
        if isinstance(value._value, Tensor):
            return type(value._value)
        if self.layout_of(value._value) is None:
            raise UnsupportedError(f"{self.place} asks for the type of what it has computed")
        return Tensor

    def length(self, value: object) -> object:
        if type(value) is not Symbol:
            return super().length(value)
        if self.layout_of(value._value) is None:
            return self.record("len", len, (value,), {})
        return cast(Shape, value.shape)[0]

    def may_enter(self, function: FunctionType) -> bool:
        home = str(function.__globals__.get("__name__"))
        is_layer = home.startswith("torch.nn.modules.") and home != nn.Module.__module__
        return is_layer or super().may_enter(function)

    def call(
        self, target: object, label: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if isinstance(target, nn.Module):
            return self._call_module(target, label, args, kwargs)
        if isinstance(target, MethodType) and isinstance(module := target.__self__, nn.Module):
            name = target.__name__
            if name in _READING_METHODS and _customisation.is_torch_code(target.__func__):
                result = target(*map(unwrap, args), **kwargs)
                if isinstance(result, Iterator):
                    return (self.admit(item, label) for item in [*result])
                is_listing = name in ("keys", "values", "items")
                return self.admit(tuple(result) if is_listing else result, label)
            if name == "forward" and self._is_leaf(module):
                return self._call_module(module, label, args, kwargs)
            is_stack = hasattr(type(module), "_as_operation")
            if is_stack and target.__func__ is _customisation.library_class(type(module)).forward:
                return self._record_inherited_forward(target, module, args, kwargs)
        if _compat.is_tensor_function(target):
            function = cast(FunctionType, target)
            return self.record(function.__name__.lstrip("_"), function, args, dict(kwargs))
        if isinstance(target, type) and target in _WITHOUT_PARAMETERS:
            return self.admit(target(*args, **kwargs), label)
        return super().call(target, label, args, kwargs)

    def _is_leaf(self, module: nn.Module) -> bool:
        is_opened = isinstance(module, _TRACED_THROUGH) or getattr(module, "_traced_through", False)
        return not is_opened and _customisation.is_builtin(module)

    def _call_module(
        self, module: nn.Module, label: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        path = self._paths.get(id(module), label)
        if id(module) not in self._paths:
            _customisation.check_modules(module, path, self.snapshot)
        caller, self.place = self.place, path
        if self._is_leaf(module):
            result = self._record_leaf(module, module, args, kwargs)
        else:
            forward = MethodType(inspect.getattr_static(type(module), "forward"), module)
            result = self.call(forward, f"{path}.forward", args, kwargs)
        self.place = caller
        return result

    def _record_inherited_forward(
        self,
        forward: MethodType,
        stack: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if others := _customisation.overridden_methods(stack) - {"forward"}:
            raise UnsupportedError(f"{self.place} overrides the stack's method {min(others)}")
        return self._record_leaf(forward, stack, args, kwargs)

    def _record_leaf(
        self,
        target: Callable[..., object],
        module: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Record the call of a module as one node.

        The module's `_user_blocks` are traced too. Any other code that it calls must be builtin.
        """
        blocks = getattr(module, "_user_blocks", ())
        in_blocks = {part for block in blocks for part in block.modules()}
        parts = {p: m for p, m in module.named_modules(prefix=self.place) if m not in in_blocks}
        for path, part in parts.items():
            if part is not module:
                _customisation.check_builtin(part, path)
            _customisation.check_attributes(part, path)
            self.snapshot.watch(functools.partial(_may_draw, part))
            self.snapshot.watch(functools.partial(getattr, part, "training"))
        node = self._add_node(type(module).__name__, target, args, kwargs)
        node.is_random = any(map(_may_draw, parts.values()))
        for_blocks = {k: v for k, v in kwargs.items() if k not in ("num_samples", "sample_dim")}
        node.blocks = tuple(self._trace_block(node, block, for_blocks) for block in blocks)
        result = Symbol(self, node)
        if isinstance(module, nn.MultiheadAttention) and kwargs.get("need_weights") is False:
            return cast(Sequence[object], result)[0], None
        return result

    def _trace_block(self, stack: Node, block: nn.Module, kwargs: Mapping[str, object]) -> Graph:
        outer = self._nodes, self._rows, self._find_layout
        layout = self.layout_of(stack.sources[0]) if stack.sources else None
        if layout and (axis := stack.kwargs.get("sample_dim")) is not None:
            layout = layout._replace(shape=layout.shape[1:]) if axis == 0 else None
        state = Node("input", place=stack.place, layout=layout)
        self._nodes, self._find_layout = [], LayoutFinder([state])
        output = self._call_module(block, stack.place, (Symbol(self, state),), kwargs)
        graph = Graph([state], self._nodes, self._outside(output), self.snapshot)
        self._nodes, self._rows, self._find_layout = outer
        return graph


def trace(model: nn.Module, /, *args: object, **kwargs: object) -> Graph:
    """Return the graph of `model(*args, **kwargs)`, or raise UnsupportedError with the reason.

    The model, the arguments and every generator are left as they were. The graph holds for tensors
    with any number of rows, but otherwise of the same shapes and dtypes, and for the same other
    arguments. It reads the model's tensors when it runs. Modes and other Python values are read
    now, so trace again once its `snapshot` is no longer current.

    Examples:
        >>> graph = trace(fastsb.models.MLP(8), torch.randn(4, 8))
        >>> [node.name for node in graph.nodes]
        ['linear', 'leaky_relu', 'AdaptiveDepthMLP', 'linear']
    """
    tracer = Tracer(model)
    try:
        return tracer.trace(args, kwargs)
    finally:
        # The tracer's stand-ins refer back to it, and would keep the model alive.
        vars(tracer).clear()
