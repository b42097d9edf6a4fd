"""A record of the calls that a `forward` makes, which can be run again."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import NamedTuple, TypeVar, cast

from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph._snapshot import Snapshot

Tree = TypeVar("Tree")


class UnsupportedError(Exception):
    """A model cannot be traced or fused. The message tells its user why, in plain words."""


class Layout(NamedTuple):
    """What is known of a tensor without its values.

    Attributes:
        shape: None stands for the number of rows, which differs from call to call.
        like: A tensor with the same dtype and device.
    """

    shape: tuple[int | None, ...]
    like: Tensor


@dataclass(eq=False, repr=False)
class Node:
    """One call, or an input. In arguments and outputs, a node stands for its result.

    Attributes:
        name: The name of the function or method, such as "relu", or of the module's class.
        target: A function, or a module that runs only torch's and fastsb's code, or the `forward`
            that a subclass of a stack has inherited. It is None for an input.
        args, kwargs: The arguments, which hold nodes, the model's own tensors and constants,
            perhaps in tuples, lists, dicts and slices.
        place: The path of the module that is called or that makes the call, such as "model.head".
        is_random: Whether the call may draw random numbers. In eval(), fastsb's layers draw only
            inside `sample` or with `num_samples`, but they are marked in any case.
        in_place: Whether the call overwrites its first argument, and so every view of that.
        blocks: For an `AdaptiveDepth`, the graph of each block.
        layout: The layout of an input, if it is known.
    """

    name: str
    target: Callable[..., object] | None = None
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    place: str = "model"
    is_random: bool = False
    in_place: bool = False
    blocks: tuple["Graph", ...] = ()
    layout: Layout | None = None

    @property
    def sources(self) -> list["Node"]:
        return [*nodes_in((self.args, self.kwargs))]

    @property
    def module(self) -> nn.Module | None:
        owner = self.target.__self__ if isinstance(self.target, MethodType) else self.target
        return owner if isinstance(owner, nn.Module) else None

    def run(self, results: Mapping["Node", object]) -> object:
        """Make the call, given the results of the earlier nodes."""
        assert self.target is not None
        args, kwargs = substitute((self.args, self.kwargs), results.__getitem__)
        return self.target(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.name} in {self.place}>"


class Graph(NamedTuple):
    """The calls that a traced `forward` makes.

    Attributes:
        inputs: One node for each tensor in the traced arguments, in the order of `tree_leaves`.
        nodes: The calls, in the order in which `forward` makes them.
        output: What `forward` returns, with nodes in the place of their results.
        snapshot: A record that tells whether the Python values that `forward` read are still the
            same.
    """

    inputs: list[Node]
    nodes: list[Node]
    output: object
    snapshot: Snapshot

    def all_nodes(self) -> Iterator[Node]:
        """Yield the calls, with those inside blocks."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.all_nodes()

    def bind(self, arguments: object) -> dict[Node, object]:
        """Return the inputs' values, from arguments that have the structure of the traced ones."""
        tensors = [leaf for leaf in _compat.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        return dict(zip(self.inputs, tensors, strict=True))


def nodes_in(value: object) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, slice):
        yield from nodes_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(part)


def _mapped(value: object, convert: Callable[[object], object]) -> object:
    if type(value) is tuple or type(value) is list:
        return type(value)([_mapped(part, convert) for part in value])
    if type(value) is dict:
        return {key: _mapped(part, convert) for key, part in value.items()}
    if type(value) is slice:
        return slice(*(_mapped(part, convert) for part in (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_mapped(part, convert) for part in value)
    return convert(value)


def map_leaves(value: Tree, convert: Callable[[object], object]) -> Tree:
    """Return a copy of nested tuples, lists, dicts and slices, with everything else converted."""
    return cast(Tree, _mapped(value, convert))


def substitute(value: Tree, result_of: Callable[[Node], object]) -> Tree:
    """Return a copy of arguments or outputs with each node replaced by its result."""
    return map_leaves(value, lambda leaf: result_of(leaf) if type(leaf) is Node else leaf)
