"""Splits a traced `forward` into the work that all samples share, and the rest."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import (
    ALLOCATING,
    Graph,
    Node,
    UnsupportedError,
    library_class,
    nodes_in,
    substitute,
    trace,
)
from fastsb.nn._inputs import Inputs, copy_inputs, has_shared

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_ALLOCATING_LAYERS = *_BATCH_NORMS, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding
Results = dict[Node, object]


def trace_call(model: nn.Module, x: Inputs, **more: object) -> Graph:
    """Return the graph of `call(model, x, **more)`, or raise UnsupportedError."""
    if has_shared(x):
        raise UnsupportedError("x holds an input without rows")
    if isinstance(x, dict):
        return trace(model, **x, **more)
    return trace(model, *x, **more) if isinstance(x, tuple) else trace(model, x, **more)


def _updated_buffers(node: Node) -> list[Tensor]:
    modules = node.module.modules() if node.module is not None else ()
    return [b for module in modules if module.training for b in module.buffers(recurse=False)]


def _shared_nodes(graph: Graph) -> list[Node]:
    """Return the calls that give every sample the same result, and can be made before the others.

    Of the modules that update buffers, only a batch norm can make S updates in one call, and only
    if nothing else uses its statistics in between.
    """
    updated = Counter(id(buffer) for node in graph.nodes for buffer in _updated_buffers(node))
    arguments = {node: _compat.tree_leaves((node.args, node.kwargs)) for node in graph.nodes}
    read = {
        id(leaf)
        for leaves in (*arguments.values(), _compat.tree_leaves(graph.output))
        for leaf in leaves
    }

    def differs_between_calls(node: Node) -> bool:
        if node.is_random or any(id(leaf) in updated for leaf in arguments[node]):
            return True
        buffers = [*map(id, _updated_buffers(node))]
        is_norm = bool(buffers) and library_class(type(node.module)) in _BATCH_NORMS
        return any(not is_norm or updated[buffer] > 1 or buffer in read for buffer in buffers)

    first = next((i for i, n in enumerate(graph.nodes) if differs_between_calls(n)), 0)
    shared, later = graph.nodes[:first], graph.nodes[first:]
    readers = Counter(source for node in graph.nodes for source in node.sources)
    readers.update(nodes_in(graph.output))
    # An overwritten value that has another reader makes the order of the calls matter.
    if any(readers[value] > 1 for value in _overwritten(later)):
        return shared
    available = {*graph.inputs, *shared}
    for node in later:
        if available.issuperset(node.sources) and not differs_between_calls(node):
            shared.append(node)
            available.add(node)
    return shared


def _may_share_memory(node: Node) -> set[Node]:
    """Return the node and the earlier ones of which its result may be a view."""
    nodes, pending = set[Node](), [node]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            is_new = node.name in ALLOCATING or isinstance(node.target, _ALLOCATING_LAYERS)
            pending += [] if is_new else node.sources[:1] if node.in_place else node.sources
    return nodes


def _overwritten(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes whose results these calls may change."""

    def overwrites(node: Node) -> bool:
        in_blocks = any(block.inputs[0] in _overwritten(block.nodes) for block in node.blocks)
        return node.in_place or in_blocks or getattr(node.target, "inplace", False)

    written = (node.sources[0] for node in nodes if node.sources and overwrites(node))
    return {view for node in written for view in _may_share_memory(node)}


@contextmanager
def _updating(norm: nn.BatchNorm1d, times: int) -> Iterator[None]:
    """Make one call of a batch norm update its statistics as `times` equal calls would."""
    momentum, count = norm.momentum, norm.num_batches_tracked
    assert count is not None
    norm.momentum = (
        times / (int(count) + times) if momentum is None else 1 - (1 - momentum) ** times
    )
    try:
        yield
        count.add_(times - 1)
    finally:
        norm.momentum = momentum


class _Program:
    """Runs some nodes in order, and lets go of each result after its last use."""

    def __init__(self, nodes: Sequence[Node], wanted: Iterable[Node]) -> None:
        self._steps: list[tuple[Node, set[Node]]] = []
        needed = set(wanted)
        for node in reversed(nodes):
            self._steps.insert(0, (node, {node, *node.sources} - needed))
            needed = needed - {node} | set(node.sources)
        self.inputs = needed

    def run(self, results: Results, samples: int = 1) -> Results:
        for node, finished in self._steps:
            norm = node.target
            if (
                samples > 1
                and isinstance(norm, _BATCH_NORMS)
                and norm.training
                and norm.track_running_stats
            ):
                with _updating(norm, samples):  # type: ignore[arg-type]
                    results[node] = node.run(results)
            else:
                results[node] = node.run(results)
            for value in finished:
                del results[value]
        return results


class SplitForward:
    """Does what S calls of a model would, with the same random numbers and running statistics.

    Attributes:
        graph: The graph of one call.
        saves_work: Whether any call is shared, and any is not.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, shared = graph, _shared_nodes(graph)
        is_shared = set(shared)
        rest = [node for node in graph.nodes if node not in is_shared]
        self.saves_work = bool(shared) and any(node.is_random for node in rest)
        self._rest = _Program(rest, nodes_in(graph.output))
        self._shared = _Program(shared, self._rest.inputs)
        self._overwritten = _overwritten(rest) & self._rest.inputs
        # A copy would not pass on what is written to it to another view of the same memory.
        self.saves_work &= all(
            _may_share_memory(node).isdisjoint(_may_share_memory(other))
            for node in self._overwritten
            for other in self._rest.inputs - {node}
        )

    def start(self, x: Inputs, samples: int) -> Callable[[], Inputs]:
        """Do the shared work, and return a function that finishes one sample's call."""
        shared = self._shared.run(self.graph.bind(copy_inputs(x)), samples)

        def finish() -> Inputs:
            results = {**shared}
            results.update((node, copy_inputs(shared[node])) for node in self._overwritten)
            return substitute(self.graph.output, self._rest.run(results).__getitem__)

        return finish
