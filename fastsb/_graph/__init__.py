"""Finds out what a model's `forward` computes, without running it on the model."""

from fastsb._graph._customisation import (
    check_modules,
    is_builtin,
    is_unmodified,
    keeps_method,
    library_class,
)
from fastsb._graph._lowering import Lowered, lower
from fastsb._graph._nodes import Graph, Node, UnsupportedError, nodes_in, substitute
from fastsb._graph._sequence import layer_sequence
from fastsb._graph._symbols import is_symbol
from fastsb._graph._tracing import ALLOCATING, trace
