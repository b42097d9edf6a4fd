"""Recognises a graph that only runs layers one after another."""

from typing import cast

import torch
from torch import nn

from fastsb._graph._layers import RESHAPES
from fastsb._graph._lowering import LayoutFinder
from fastsb._graph._nodes import Graph, Node, UnsupportedError


def _flattens_rows(node: Node, graph: Graph) -> bool:
    if node.name == "flatten" and node.args[1:] in ((1,), (1, -1)) and not node.kwargs:
        return True
    if node.name in ("view", "reshape") and [n.name for n in node.sources[1:]] == ["rows"]:
        return node.args[1:] == (node.sources[1], -1)
    layout = LayoutFinder(graph.inputs)(node) if node.name in RESHAPES else None
    return layout is not None and len(layout.shape) == 2


def layer_sequence(graph: Graph) -> list[nn.Module | torch.memory_format]:
    """Return the modules of a chain, with an `nn.Flatten` wherever it flattens the rows, and the
    new layout wherever it changes that.

    The chain may end by stacking its one sample. Anything else raises UnsupportedError.
    """
    layers: list[nn.Module | torch.memory_format] = []
    last = graph.inputs[0]
    for node in (node for node in graph.nodes if node.name != "rows"):
        continues = bool(node.args) and node.args[0] is last
        is_alone = len(node.args) == 1 and node.kwargs.keys() <= {"memory_format"}
        stacks_one = node.name == "stack" and node.sources == [last] and node is graph.output
        if continues and is_alone and node.module is not None:
            layers.append(node.module)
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
