"""Recognises a graph that only runs layers one after another."""

from typing import cast

import torch
from torch import nn

from fastsb._graph._layers import RESHAPES
from fastsb._graph._lowering import LayoutFinder
from fastsb._graph._nodes import Graph, Node, UnsupportedError

_POOL_OPTIONS = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"


def _is_shape(value: object) -> bool:
    if not isinstance(value, Node) or value.kwargs:
        return False
    return (value.name, value.args[1:]) in (("size", ()), ("getattr", ("shape",)))


def _counts_rows(value: object) -> bool:
    """Return whether the value is the number of rows.

    Every tensor of a chain has the rows on its first axis.
    """
    if not isinstance(value, Node) or value.kwargs:
        return False
    if value.name == "getitem":
        return _is_shape(value.args[0]) and value.args[1:] == (0,)
    return value.name in ("rows", "len") or (value.name, value.args[1:]) == ("size", (0,))


def _flattens_rows(node: Node, graph: Graph) -> bool:
    """Return whether the node flattens each row.

    A width that is given as a number is taken on trust, as the next dense layer checks it.
    """
    if node.name == "flatten":
        named = {"end_dim": -1, **dict(zip(("start_dim", "end_dim"), node.args[1:], strict=False))}
        if named | node.kwargs == {"start_dim": 1, "end_dim": -1}:
            return True
    if node.name in ("view", "reshape") and not node.kwargs:
        match node.args[1:]:
            case (rows, int()) | ((rows, int()),) if rows == -1 or _counts_rows(rows):
                return True
    layout = LayoutFinder(graph.inputs)(node) if node.name in RESHAPES else None
    return layout is not None and len(layout.shape) == 2


def _as_pool(node: Node) -> nn.MaxPool2d:
    options = dict(zip(_POOL_OPTIONS, node.args[1:], strict=False), **node.kwargs)
    if "kernel_size" not in options or not options.keys() <= {*_POOL_OPTIONS}:
        raise UnsupportedError(f"max_pool2d in {node.place} has arguments that are not known")
    return nn.MaxPool2d(**options)  # type: ignore[arg-type]


def layer_sequence(graph: Graph) -> list[nn.Module | torch.memory_format]:
    """Return the modules of a chain, and the new layout wherever it changes that.

    Functions that flatten the rows or take maxima become an `nn.Flatten` or an `nn.MaxPool2d`.
    The chain may end by stacking its one sample. Anything else raises UnsupportedError.
    """
    layers: list[nn.Module | torch.memory_format] = []
    last = graph.inputs[0]
    for node in graph.nodes:
        if _is_shape(node) or _counts_rows(node):
            continue
        continues = bool(node.args) and node.args[0] is last
        is_alone = len(node.args) == 1 and node.kwargs.keys() <= {"memory_format"}
        stacks_one = node.name == "stack" and node.sources == [last] and node is graph.output
        if continues and is_alone and node.module is not None:
            layers.append(node.module)
        elif continues and node.name == "max_pool2d":
            layers.append(_as_pool(node))
        elif continues and _flattens_rows(node, graph):
            layers.append(nn.Flatten())
        elif continues and is_alone and node.name in ("to", "contiguous"):
            layout = torch.preserve_format if node.name == "to" else torch.contiguous_format
            layers.append(cast(torch.memory_format, node.kwargs.get("memory_format", layout)))
        elif not (is_alone and stacks_one):
            raise UnsupportedError(f"{node.name} in {node.place} is no link in a chain of layers")
        last = node
    if graph.output is not last:
        raise UnsupportedError("forward returns more than the output of its last layer")
    return layers
