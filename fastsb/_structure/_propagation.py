"""Follows the channels through a recorded graph, one operation after another.

A product with a weight makes new channels, and reads those that arrive. An operation that only
moves elements is run on the labels themselves. Any other joins the channels that it combines. So
attention heads, gated feed-forward units and grouped queries need no rules of their own: they are
the channels that end up joined. See docs/how-it-works/pruning.md.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure._labels import FIXED, ChannelGraph, along, compact, varying_dims, with_rank
from fastsb._structure._recording import Operation, Recording, Value
from fastsb._structure._removal import Axis

FROM_INPUTS = "they are tied to the model's inputs"
_COPIES = {"clone", "to_copy", "detach", "alias", "lift_fresh", "contiguous"}
_RESHAPES = {"view", "unsafe_view", "reshape", "reshape_alias", "squeeze", "unsqueeze"}
_MOVES = {
    *("t", "transpose", "permute", "expand", "repeat", "flip", "roll", "unfold"),
    *("select", "slice", "split", "split_with_sizes", "unsafe_split", "unbind"),
    *("index", "index_select", "gather", "embedding"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}


@dataclass
class Contents:
    """What is known of one value.

    Attributes:
        labels: Its channels, if a layer has made any.
        parameters: If it derives from the model's own tensors alone, labels for each of their axes.
        obstacle: If its sizes cannot change, the reason why channels that meet it must stay.
    """

    labels: Tensor | None = None
    parameters: dict[Axis, Tensor] = field(default_factory=dict)
    obstacle: str = ""


class Meeting(NamedTuple):
    """Channels have met a value without any, which has real sizes along `dims`."""

    labels: Tensor
    dims: set[int]
    other: Contents


class Propagation:
    """Follows channels through a recorded call, to find those that are coupled.

    Attributes:
        axes: The channels of each axis of the model's tensors.
        makers, readers: By a layer's path, the channels of its outputs and of its inputs.
        fixed: Channels that must stay, with the reason.
        mixed: Channels that an operation other than a product has joined, with the reason.
        attention: The channels of each product of two computed values, by its operation.
        spread: All the labels that vary along several axes.
        factors: For an operation with FLOPs, the channels to whose numbers those are proportional.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self.graph = model, ChannelGraph()
        self._contents: dict[Value, Contents] = {}
        self.axes: dict[Axis, Tensor] = {}
        self.makers: dict[str, Tensor] = {}
        self.readers: dict[str, Tensor] = {}
        self.fixed: list[tuple[Tensor, str]] = []
        self.mixed: list[tuple[Tensor, str]] = []
        self.attention: dict[Operation, Tensor] = {}
        self.spread: list[Tensor] = []
        self.meetings: list[Meeting] = []
        self.factors: dict[Operation, list[Tensor]] = {}

    def follow(self, recording: Recording) -> None:
        self._calls = recording.calls
        for op in recording.live_operations():
            results = self._rule(op)(op)
            for value, contents in zip(op.results, results, strict=False):
                self._contents[value] = self._tidied(contents, op)
        for value in recording.outputs:
            self._fix(self._of(value), "they are outputs, which no other layer reads")

    def _rule(self, op: Operation) -> Callable[[Operation], Sequence[Contents]]:
        name = op.name
        if name == "zeros":
            return self._zeros
        if not op.operands or name.startswith("new_") or name.endswith("_like"):
            return lambda _: []
        if name in _COPIES:
            return lambda _: [self._of(op.operands[0])]
        if name in _RESHAPES or name in _MOVES:
            return self._move
        if "batch_norm" in name:
            return self._batch_norm
        if "scaled_dot_product" in name:
            return self._attention
        rules = {
            **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), self._product),
            **dict.fromkeys(("native_layer_norm", "fused_rms_norm"), self._layer_norm),
            **dict.fromkeys(("native_group_norm", "as_strided"), self._unknown),
            **dict.fromkeys(("cat", "stack"), self._concatenation),
            "convolution": self._convolution,
            "glu": self._gated_unit,
        }
        return rules.get(name, self._combination)

    def _place(self, op: Operation) -> str:
        return f"the {type(self._model.get_submodule(op.path)).__name__} at {op.path or 'the top'}"

    def _channels_of(self, axis: Axis, size: int) -> Tensor:
        if axis not in self.axes:
            self.axes[axis] = self.graph.new_channels(size)
        return self.axes[axis]

    def _of(self, value: object) -> Contents:
        if not isinstance(value, Value):
            return Contents()
        if value not in self._contents:
            contents = self._contents[value] = Contents(obstacle=FROM_INPUTS * value.is_float_input)
            for dim in sorted(value.real_dims) if value.owner and value.integers is None else ():
                axis = Axis(*cast(tuple[str, str], value.owner), dim)
                channels = self._channels_of(axis, value.shape[dim])
                contents.parameters[axis] = along(channels, dim, len(value.shape))
        return self._contents[value]

    def _zeros(self, op: Operation) -> Sequence[Contents]:
        """Describe a new tensor of zeros.

        Layers that share such a tensor, for example as a bias of their heads, must keep equal
        sizes.
        """
        shape, contents = op.results[0].shape, Contents()
        for dim in op.results[0].real_dims:
            channels = along(self.graph.new_channels(shape[dim]), dim, len(shape))
            contents.parameters[Axis(op.path, f"zeros {op.number}", dim)] = channels
        return [contents]

    def _tidied(self, contents: Contents, op: Operation) -> Contents:
        """Simplify what is known of an operation's result.

        A value with one channel, such as a map of spatial attention, applies to all others.
        """
        if (labels := contents.labels) is None:
            return contents
        if labels.numel() <= 1:
            self.fixed.append((labels, f"{self._place(op)} mixes them all"))
            return Contents()
        if len(varying_dims(labels)) > 1:
            self.spread.append(labels)
        return contents

    def _fix(self, contents: Contents, reason: str) -> None:
        known_labels = [] if contents.labels is None else [contents.labels]
        self.fixed += [
            (labels, reason) for labels in (*known_labels, *contents.parameters.values())
        ]

    def _unknown(self, op: Operation) -> Sequence[Contents]:
        verb = "normalises over them" if "norm" in op.name else f"calls {op.name} on them"
        for value in op.operands:
            self._fix(self._of(value), f"{self._place(op)} {verb}")
        return [Contents(obstacle=f"they meet the result of {self._place(op)}")] * len(op.results)

    def _moved(self, op: Operation, labels: Tensor) -> list[Tensor]:
        source, *others = op.operands
        whole = labels.expand(source.shape)
        if op.name in _RESHAPES:
            return [compact(whole.reshape(op.results[0].shape))]
        tensors = iter([whole, *(value.integers for value in others)])
        args, kwargs = _compat.tree_map(
            lambda leaf: next(tensors) if isinstance(leaf, Value) else leaf, (op.args, op.kwargs)
        )
        return [*map(compact, _compat.tree_leaves(op.function(*args, **kwargs)))]

    def _move(self, op: Operation) -> Sequence[Contents]:
        source = self._of(op.operands[0])
        if op.is_in_place and op.name not in _RESHAPES:
            return self._unknown(op)
        results = [Contents(obstacle=source.obstacle) for _ in op.results]
        for axis, labels in source.parameters.items():
            for result, moved in zip(results, self._moved(op, labels), strict=True):
                result.parameters[axis] = moved
        if source.labels is not None:
            for result, moved in zip(results, self._moved(op, source.labels), strict=True):
                result.labels = moved
        if op.name.endswith("split") and len({value.shape for value in op.results}) == 1:
            # The parts of `chunk` have equal sizes afterwards too.
            pieces = [r.labels for r in results if r.labels is not None]
            for piece in pieces[1:]:
                self.graph.join(pieces[0], piece)
        return results

    def _merge(self, operands: Iterable[tuple[Contents, set[int]]], rank: int) -> Contents:
        """Combine values element by element. Each comes with the axes where its sizes are real."""
        operands = [*operands]
        labels = [with_rank(c.labels, rank) for c, _ in operands if c.labels is not None]
        others = []
        for contents, dims in operands:
            if contents.labels is None:
                parameters = {axis: with_rank(t, rank) for axis, t in contents.parameters.items()}
                others.append((Contents(None, parameters, contents.obstacle), dims))
        if labels:
            widest = max(labels, key=Tensor.numel)
            for label_tensor in labels:
                self.graph.join(widest, label_tensor)
            self.meetings += [Meeting(widest, dims, other) for other, dims in others if dims]
            return Contents(widest)
        obstacle = next((other.obstacle for other, _ in others if other.obstacle), "")
        parameters = {axis: t for other, _ in others for axis, t in other.parameters.items()}
        if not obstacle:
            return Contents(None, parameters)
        self._fix(Contents(None, parameters), obstacle)
        return Contents(obstacle=obstacle)

    def _broadcast(self, value: object, rank: int) -> tuple[Contents, set[int]]:
        dims = (
            {d + rank - len(value.shape) for d in value.real_dims}
            if isinstance(value, Value)
            else ()
        )
        return self._of(value), {*dims}

    def _per_channel(self, value: object, rank: int) -> tuple[Contents, set[int]]:
        """Describe a vector that applies along axis 1."""
        contents = self._of(value)
        labels = None if contents.labels is None else along(contents.labels, 1, rank)
        parameters = {axis: along(t, 1, rank) for axis, t in contents.parameters.items()}
        return Contents(labels, parameters, contents.obstacle), {1}

    def _mix(self, labels: Tensor, dims: Iterable[int], op: Operation) -> Tensor:
        if dims := varying_dims(labels) & {*dims}:
            is_norm = "norm" in f"{op.name} {self._place(op).lower().partition(' at ')[0]}"
            verb = "normalises over them" if is_norm else f"mixes them in {op.name}"
            self.mixed.append((labels, f"{self._place(op)} {verb}"))
        return self.graph.mix(labels, dims)

    def _combination(self, op: Operation) -> Sequence[Contents]:
        """Describe the result of an operation that works on each element, along a `dim`, or on
        windows of positions.
        """
        if not op.results:
            return []
        first, shape = op.operands[0], op.results[0].shape
        rank, given = max(len(first.shape), len(shape)), op.argument("dim")
        listed = [] if given is None else given if isinstance(given, list) else [given]
        dims = {dim % max(rank, 1) for dim in cast(list[int], listed)}
        drops_dims = len(shape) < rank and len(shape) == rank - len(dims)
        if drops_dims:
            sizes = iter(shape)
            shape = torch.Size([1 if dim in dims else next(sizes) for dim in range(rank)])
        changed = set[int]()
        for value in op.operands:
            if len(value.shape) > len(shape):
                return self._unknown(op)
            padded = (1,) * (rank - len(value.shape)) + value.shape
            changed |= {d for d, size in enumerate(padded) if size not in (1, shape[d])}
        if op.is_in_place and first.is_view and self._of(first).labels is None:
            return self._unknown(op)  # The tensor that it is a view of would hide the channels.
        if changed | dims and any(self._of(value).parameters for value in op.operands):
            for value in op.operands:
                parameter_labels = self._of(value).parameters.values()
                reduced = [
                    t
                    for t in parameter_labels
                    if varying_dims(with_rank(t, rank)) & (changed | dims)
                ]
                self.fixed += [(labels, f"{self._place(op)} mixes them") for labels in reduced]
            if all(self._of(value).labels is None for value in op.operands):
                return self._unknown(op)
        operands = []
        for value in op.operands:
            contents, real = self._broadcast(value, rank)
            if contents.labels is not None:
                contents = Contents(self._mix(with_rank(contents.labels, rank), dims | changed, op))
            operands.append((contents, real - changed))
        result = self._merge(operands, rank)
        if drops_dims and result.labels is not None:
            result = Contents(result.labels.squeeze(tuple(dims)))
        has_shape = (value.shape == op.results[0].shape for value in op.results)
        return [result if is_alike else Contents() for is_alike in has_shape]

    def _concatenation(self, op: Operation) -> Sequence[Contents]:
        rank = len(op.results[0].shape)
        dim = cast(int, op.argument("dim") or 0) % rank
        parts = [value for value in op.operands if value.shape.numel()]
        operands, shapes = [], []
        for value in parts:
            contents, real, shape = self._of(value), {*value.real_dims}, [*value.shape]
            if op.name == "stack":
                labels = None if contents.labels is None else contents.labels.unsqueeze(dim)
                parameters = {axis: t.unsqueeze(dim) for axis, t in contents.parameters.items()}
                contents = Contents(labels, parameters, contents.obstacle)
                real = {d + (d >= dim) for d in real}
                shape.insert(dim, 1)
            operands.append((contents, real - {dim}))
            shapes.append(shape)
        present = [contents.labels for contents, _ in operands if contents.labels is not None]
        # The operation joins rows or positions, and not channels.
        if not any(labels.shape[dim] > 1 for labels in present):
            for contents, _ in operands:
                spanning = {a: t for a, t in contents.parameters.items() if t.shape[dim] > 1}
                self._fix(Contents(None, spanning), f"{self._place(op)} concatenates them")
            kept = [
                (
                    Contents(
                        c.labels,
                        {a: t for a, t in c.parameters.items() if t.shape[dim] == 1},
                        c.obstacle,
                    ),
                    real,
                )
                for c, real in operands
            ]
            return [self._merge(kept, rank)]
        sizes = [max(labels.shape[d] for labels in present) for d in range(rank)]
        pieces = []
        for (contents, _), shape in zip(operands, shapes, strict=True):
            self._fix(Contents(None, contents.parameters), f"{self._place(op)} concatenates them")
            labels = present[0].new_full((), FIXED) if contents.labels is None else contents.labels
            pieces.append(labels.expand(*sizes[:dim], shape[dim], *sizes[dim + 1 :]))
        return [Contents(compact(torch.cat(pieces, dim)))]

    def _gated_unit(self, op: Operation) -> Sequence[Contents]:
        contents, dim = self._of(op.operands[0]), cast(int, op.argument("dim"))
        if contents.labels is None or contents.labels.shape[dim] == 1:
            return self._combination(op)
        self.graph.join(*(halves := contents.labels.chunk(2, dim)))
        return [Contents(halves[0])]

    def _batch_norm(self, op: Operation) -> Sequence[Contents]:
        x, *vectors = op.operands
        rank, layer = len(x.shape), self._model.get_submodule(op.path)
        operands = [self._broadcast(x, rank), *(self._per_channel(v, rank) for v in vectors)]
        state = self._of(self._calls[op.path][0].state).labels if op.path in self._calls else None
        if isinstance(layer, _compat.NormBase) and not vectors and state is not None:
            channels = self._channels_of(Axis(op.path, "num_features", 0), layer.num_features)
            self.graph.join(state, along(channels, 1, state.dim()))
        return [self._merge(operands, rank)]

    def _layer_norm(self, op: Operation) -> Sequence[Contents]:
        rank, count = len(op.operands[0].shape), len(cast(list[int], op.args[1]))
        contents = self._of(op.operands[0])
        if contents.labels is None:
            reason = f"{self._place(op)} normalises over them"
            for value in op.operands:
                self._fix(self._of(value), reason)
            return [Contents(obstacle=contents.obstacle or reason)]
        return [Contents(self._mix(contents.labels, range(rank - count, rank), op))]

    def _weight_channels(self, weight: Contents, dim: int, rank: int) -> Tensor | None:
        """Return the channels on one axis of a weight, or None if it has length one there."""
        on_axis = (t for t in weight.parameters.values() if varying_dims(t) == {dim % rank})
        return next((labels.flatten() for labels in on_axis), None)

    def _owner(self, weight: Contents) -> tuple[str, str] | None:
        """Return the path and the name of the one tensor that the value is, if there is one."""
        owners = {(axis.path, axis.name) for axis in weight.parameters}
        return owners.pop() if len(owners) == 1 else None

    def _is_buffer(self, path: str, name: str) -> bool:
        return name in dict(self._model.get_submodule(path).named_buffers(recurse=False))

    def _read(
        self, op: Operation, x: Value, dim: int, channels: Tensor | None, owner: tuple[str, str]
    ) -> None:
        contents, (path, name) = self._of(x), owner
        if channels is None:
            return
        if contents.labels is None:
            self._fix(contents, f"{self._place(op)} reads them from a parameter")
            self.fixed.append((channels, contents.obstacle or FROM_INPUTS))
            return
        self.graph.join(contents.labels, along(channels, dim, len(x.shape)))
        if (op.path, name) == (path, "weight"):
            self.readers[path] = channels
        else:
            self.fixed.append((channels, f"{self._place(op)} uses the weight of {path} directly"))

    def _product(self, op: Operation) -> Sequence[Contents]:
        *biases, left, right = op.operands
        rank = len(left.shape)
        is_right = bool(self._of(right).parameters)
        x, weight = (left, self._of(right)) if is_right else (right, self._of(left))
        if not weight.parameters:
            result = self._product_of_values(op, left, right)
        elif (owner := self._owner(weight)) is None:
            return self._unknown(op)
        elif left.shape[-1] == 1 and not biases and self._is_buffer(*owner):
            # An outer product with a buffer, such as that of positions and rotary frequencies, is
            # a broadcast multiplication and no layer.
            return self._combination(op)
        else:
            inner, outer = (-2, -1) if is_right else (-1, -2)
            read, made = (self._weight_channels(weight, dim, rank) for dim in (inner, outer))
            self._read(op, x, outer, read, owner)
            self.factors[op] = [channels for channels in (read, made) if channels is not None]
            result = Contents(None if made is None else along(made, outer, rank))
            if made is not None:
                self.makers.setdefault(owner[0], made)
        operands = [(result, set[int]()), *(self._broadcast(bias, rank) for bias in biases)]
        return [self._merge(operands, rank) if result.labels is not None else result]

    def _product_of_values(self, op: Operation, left: Value, right: Value) -> Contents:
        """Describe the product of two computed values, as in attention.

        Each matrix of the batch is a head, whose channels all go together.
        """
        rank, sides = len(left.shape), (self._of(left).labels, self._of(right).labels)
        if any(
            labels is not None and varying_dims(labels) - {rank - 2, rank - 1} for labels in sides
        ):
            return self._heads(op, [left, right], rank)
        # With a single head, the channels of the values pass through the weighted sum.
        rows, columns = sides
        if rows is None and columns is not None and varying_dims(columns) == {rank - 1}:
            self.factors[op] = [columns]
            return Contents(columns)
        return self._unknown(op)[0] if rows is not None or columns is not None else Contents()

    def _heads(self, op: Operation, values: Sequence[Value], rank: int) -> Contents:
        operands, heads = [], values[0].shape[-3]
        for value in values:
            contents, real = self._broadcast(value, rank)
            if contents.labels is not None:
                labels = self.graph.mix(with_rank(contents.labels, rank), (rank - 2, rank - 1))
                if 1 < labels.shape[-3] < heads:  # Several queries share each key and value.
                    labels = labels.repeat_interleave(heads // labels.shape[-3], -3)
                contents = Contents(labels)
            operands.append((contents, real - {rank - 2, rank - 1}))
        if (joined := self._merge(operands, rank).labels) is None:
            return Contents(obstacle=f"they meet the result of {self._place(op)}")
        self.attention[op], self.factors[op] = joined, [joined]
        return Contents(joined)

    def _attention(self, op: Operation) -> Sequence[Contents]:
        return [self._heads(op, op.operands, len(op.operands[0].shape))]

    def _convolution(self, op: Operation) -> Sequence[Contents]:
        x, weight_value, *biases = op.operands
        weight, rank = self._of(weight_value), len(x.shape)
        if (owner := self._owner(weight)) is None:
            return self._unknown(op)
        groups, is_transposed = cast(int, op.argument("groups")), op.argument("transposed")
        first, second = (self._weight_channels(weight, dim, rank) for dim in (0, 1))
        read: Tensor | None
        made: Tensor | None
        if groups > 1 and second is None and first is not None:  # The convolution is depthwise.
            if is_transposed and len(first) > groups:
                return self._unknown(op)
            if (labels := self._of(x).labels) is None:
                self._fix(self._of(x), FROM_INPUTS)
                self.fixed.append((first, self._of(x).obstacle or FROM_INPUTS))
            else:
                self.graph.join(labels, along(self.graph.mix(first.view(groups, -1), [1]), 1, rank))
            read, made = None, first
        else:
            if first is not None:
                self.graph.mix(first.view(groups, -1), [0])  # Each group keeps the same positions.
            second = None if second is None else second.repeat(groups)
            read, made = (first, second) if is_transposed else (second, first)
            self._read(op, x, 1, read, owner)
            if made is not None:
                self.makers.setdefault(owner[0], made)
        self.factors[op] = [channels for channels in (read, made) if channels is not None]
        if made is None:
            return []
        result = Contents(along(made, 1, rank)), set[int]()
        return [self._merge([result, *(self._per_channel(bias, rank) for bias in biases)], rank)]
