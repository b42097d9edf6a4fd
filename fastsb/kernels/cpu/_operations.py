"""Checks the description of a network, and writes it in the flat form of csrc/network/network.h."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsb.kernels import network as ops
from fastsb.kernels.arguments import Embedding, RunningStats
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty
from fastsb.kernels.network import Network, Operation

_NO_STATS = 0, 0, 0
# A layer's array is the tensor that holds it for all the members, and the number of values of one
# member.
_Array = tuple[Tensor | None, int]
_ABSENT: _Array = None, 0


class _Addresses(NamedTuple):
    """Where each member's arrays start. An operation without any leaves its list empty."""

    values: Sequence[Sequence[int]] = ()
    grads: Sequence[Sequence[int]] = ()
    stats: Sequence[Sequence[int]] = ()


def _require(holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"a fused network needs {expected}; its description is not consistent")


def _used_values(operations: Sequence[Operation]) -> set[int]:
    """Return the values on which the output depends."""
    used = {len(operations)}
    for value, op in reversed([*enumerate(operations, 1)]):
        _require(all(0 <= source < value for source in ops.sources_of(op)), "earlier sources")
        if value in used:
            used.update(ops.sources_of(op))
    return used


class FlatNetwork:
    """A network that the kernels can run. They read its tensors in place.

    Attributes:
        native: The kernels' description. It is valid for as long as this object lives.
        gradients: For each tensor that learns, the kernels leave its gradient here.
        users: For each of those tensors, the flat operations that read it.
        mask_shapes: The number of layers and the width of each operation's masks, in their order.
        given_masks: In prediction, the position of each operation's masks among the kernels' masks.
    """

    def __init__(self, network: Network, *, learns: bool) -> None:
        self._members, self._learns = network.members, learns
        self.gradients: dict[Tensor, Tensor] = {}
        self.users: dict[Tensor, list[int]] = {}
        self.mask_shapes: list[tuple[int, int]] = []
        self.given_masks: list[int] = []
        # The aliases keep the memory alive, whatever becomes of the tensors.
        self._aliases: list[Tensor] = []
        self._operations: list[native.NetworkOperation] = []
        self._masks: list[native.NetworkMasks] = []
        self._learning_masks: set[int] = set()
        self._widths, self._needs_gradient = [network.inputs], [False]
        self._embedding, self._is_used = None, True
        _require(network.members > 0 and network.inputs >= 0, "members and inputs")

        operations = network.operations
        widths = ops.value_widths(operations, network.inputs, network.members)
        masks = [
            self._add_masks(op, width) for op, width in zip(operations, widths[1:], strict=True)
        ]
        # What the samples have in common comes first, so that it runs once.
        varies, used, flat = ops.varying_values(operations), _used_values(operations), {0: 0}
        for i in sorted(range(len(operations)), key=lambda i: varies[i + 1]):
            self._is_used = i + 1 in used
            sources = [flat[source] for source in ops.sources_of(operations[i])]
            flat[i + 1] = self._add(operations[i], sources, masks[i])
        if not 0 < flat[len(operations)] == len(self._operations):
            self._is_used = True
            self._add(ops.Activate(0, "affine", 1.0), [flat[len(operations)]], -1)
        self.outputs = self._widths[-1]
        self.native = native.Network(
            inputs=network.inputs,
            members=network.members,
            separate_calls=network.separate_calls,
            operations=self._operations,
            masks=self._masks,
            embedding=self._embedding,
        )

    def address(self, tensor: Tensor | None, size: int, dtype: torch.dtype = torch.float32) -> int:
        if tensor is not None:
            self._aliases.append(tensor.detach())
        return address(tensor, size, dtype)

    def gradient_address(self, tensor: Tensor | None) -> int:
        if tensor is None or not (self._learns and tensor.requires_grad):
            return 0
        if tensor not in self.gradients:
            self.gradients[tensor] = empty(*tensor.shape).zero_()
        return self.gradients[tensor].data_ptr()

    def _addresses(self, arrays: Sequence[_Array], members: int) -> tuple[list[int], list[int]]:
        """Return where the values and the gradients of up to four arrays start."""
        values, grads = [0] * 4, [0] * 4
        for i, (tensor, size) in enumerate(arrays):
            values[i] = self.address(tensor, members * size)
            grads[i] = self.gradient_address(tensor) if self._is_used else 0
            if grads[i] and tensor is not None:
                self.users.setdefault(tensor, []).append(len(self._operations))
        return values, grads

    def _stats(self, stats: RunningStats | None, size: int, counts: int) -> tuple[int, int, int]:
        if stats is None:
            return _NO_STATS
        mean, var = (self.address(tensor, size) for tensor in stats[:2])
        return mean, var, self.address(stats[2], counts, torch.int64)

    def _for_members(self, starts: Sequence[int], strides: Sequence[int]) -> list[list[int]]:
        """Return each member's addresses, given the first member's and the bytes between two."""
        pairs = [*zip(starts, [*strides, 0, 0, 0, 0], strict=False)]
        return [[start and start + g * step for start, step in pairs] for g in range(self._members)]

    def _append(
        self,
        kind: str,
        sources: list[int],
        width: int,
        addresses: _Addresses | None = None,
        /,
        **fields: float,
    ) -> int:
        """Add a flat operation, and return the number of its value."""
        values, grads, stats = addresses or _Addresses()
        no_arrays, no_stats = [[0] * 4] * self._members, [_NO_STATS] * self._members
        op = native.NetworkOperation(
            getattr(native.OperationKind, kind),
            sources,
            width,
            values or no_arrays,
            grads or no_arrays,
            stats or no_stats,
        )
        learns = any(map(any, grads)) or fields.get("masks") in self._learning_masks
        op.needs_gradient = learns or any(self._needs_gradient[source] for source in sources)
        for name, value in fields.items():
            setattr(op, name, value)
        self._operations.append(op)
        self._widths.append(width)
        self._needs_gradient.append(op.needs_gradient)
        return len(self._operations)

    def _append_layer(
        self,
        kind: str,
        source: int,
        width: int,
        arrays: Sequence[_Array],
        stats: RunningStats | None = None,
        /,
        **fields: float,
    ) -> int:
        """Add a layer.

        The arrays are the weight, bias, gain and shift, with the members one after another.
        """
        values, grads = self._addresses(arrays, self._members)
        strides = [4 * size for _, size in arrays]
        starts = self._stats(stats, self._members * width, self._members)
        return self._append(
            kind,
            [source],
            width,
            _Addresses(
                self._for_members(values, strides),
                self._for_members(grads, strides),
                self._for_members(starts, [4 * width, 4 * width, 8]),
            ),
            weight_size=arrays[0][1],
            vector_size=arrays[-1][1],
            **fields,
        )

    def _add(self, op: Operation, sources: list[int], masks: int) -> int:
        source, members = sources[0], self._members
        width = self._widths[source]
        match op:
            case ops.Linear():
                _require(width > 0, "inputs for each linear layer")
                units = op.weight.numel() // (members * width)
                arrays = (op.weight, units * width), (op.bias, units)
                if op.transposed:  # The kernel overwrites the gradient of such a layer's source.
                    source = self._add(ops.Activate(0, "affine", 1.0), sources, -1)
                return self._append_layer("linear", source, units, arrays, transposed=op.transposed)
            case ops.Embed():
                return self._add_embedding(op)
            case ops.Activate():
                function = ops.FUNCTIONS.index(op.function)
                return self._append("activate", sources, width, function=function, a=op.a, b=op.b)
            case ops.PReLU():
                slopes = op.slopes, 1 if op.slopes.numel() == members else width
                return self._append_layer("prelu", source, width, (_ABSENT, _ABSENT, slopes))
            case ops.Scale() | ops.BatchNorm() | ops.LayerNorm():
                return self._add_norm(op, source)
            case ops.LogSoftmax():
                _require(width > 0, "units for each softmax")
                return self._append("log_softmax", sources, width)
            case ops.Dropout():
                return self._append("mask", sources, width, masks=masks)
            case ops.Add() | ops.Multiply():
                _require(self._widths[sources[1]] == width, "equal widths in a sum or a product")
                if isinstance(op, ops.Add):
                    return self._append("add", sources, width, a=op.factor)
                return self._append("multiply", sources, width)
            case ops.Join():
                return self._append("join", sources, sum(self._widths[part] for part in sources))
            case ops.Units():
                _require(0 <= op.start <= op.stop <= width, "a run of units within its source")
                return self._append("units", sources, op.stop - op.start, start=op.start)
            case ops.Stack():
                return self._add_stack(op, source, masks)
            case ops.Blocks():
                return self._add_blocks(op, source, masks)

    def _add_norm(self, op: ops.Scale | ops.BatchNorm | ops.LayerNorm, source: int) -> int:
        width = self._widths[source]
        arrays = _ABSENT, _ABSENT, (op.gain, width), (op.shift, width)
        if isinstance(op, ops.Scale):
            return self._append_layer("scale", source, width, arrays)
        if isinstance(op, ops.LayerNorm):
            _require(op.groups > 0 and width % op.groups == 0, "groups of one size")
            options = {"eps": op.eps, "centred": op.centred, "groups": op.groups}
            return self._append_layer("layer_norm", source, width, arrays, None, **options)
        _require(op.stats is not None if op.fixed else self._learns, "fixed running statistics")
        momentum = -1.0 if op.momentum is None else op.momentum
        options = {"eps": op.eps, "momentum": momentum, "fixed": op.fixed}
        return self._append_layer("batch_norm", source, width, arrays, op.stats, **options)

    def _add_embedding(self, op: ops.Embed) -> int:
        spec, members = op.embedding, self._members
        _require(not self._operations, "its embedding to come first")
        self._embedding = self._bind_embedding(spec, len(op.table))
        features, gains = (spec.dense + len(spec.columns) * n for n in (spec.channels, 1))
        arrays = (op.table, len(op.table) * spec.channels), _ABSENT, (op.log_gain, gains)
        values, grads = self._addresses(arrays, members)
        strides = 4 * spec.channels, 0, 4 * gains
        embedded = self._append(
            "embed",
            [0],
            features,
            _Addresses(self._for_members(values, strides), self._for_members(grads, strides)),
            vector_size=gains,
        )
        width = op.bias.numel() // members
        layer = (op.weight, features * width), (op.bias, width)
        return self._append_layer("linear", embedded, width, layer, transposed=True)

    def _bind_embedding(self, spec: Embedding, table_rows: int) -> "native.Embedding":
        inputs, columns = self._widths[0], spec.columns[:, None].expand_as(spec.first)
        fields = columns, spec.first, spec.last, spec.stretch, spec.strength, spec.dropout
        knots = [
            *zip(*(field.flatten().tolist() for field in (*fields, spec.divisor)), strict=True)
        ]
        inside = (
            0 <= column < inputs and 0 <= first <= first + last < table_rows - 1
            for column, first, last, *_ in knots
        )
        if spec.dense > inputs or not all(inside):
            raise ValueError(
                f"an embedding must stay within its {inputs} inputs and its table of "
                f"{table_rows} rows, and reaches past them; fit the estimator again"
            )
        return native.Embedding(
            dense=spec.dense,
            channels=spec.channels,
            grids=spec.first.shape[1],
            table_rows=table_rows,
            whitener=self.address(spec.whitener, spec.dense**2),
            jitter=spec.jitter,
            knots=knots,
        )

    def _add_stack(self, op: ops.Stack, source: int, masks: int) -> int:
        width, options, layers = self._widths[source], op.options, len(op.layers[0].weight)
        _require(len(op.layers) == len(op.stats) == self._members, "a stack for each member")
        _require(layers > 0 and width > 0, "layers and units in each stack")
        fixed = options.norm and options.fixed_stats
        _require(all(op.stats) if fixed else self._learns or not options.norm, "fixed statistics")
        shared = {"masks": masks, "cutoff": options.cutoff}
        if op.mask_input:
            source = self._append("mask", [source], width, **shared)
        self._masks[masks].stack = len(self._operations)
        sizes = layers * width * width, *[layers * width] * 3
        arrays = [self._addresses([*zip(member, sizes, strict=True)], 1) for member in op.layers]
        stats = [self._stats(member, layers * width, layers * width) for member in op.stats]
        return self._append(
            "stack",
            [source],
            width,
            _Addresses([values for values, _ in arrays], [grads for _, grads in arrays], stats),
            layers=layers,
            layer=int(op.mask_input),
            weight_size=width * width,
            vector_size=width,
            activation=options.activation,
            a=options.slope,
            norm=options.norm,
            fixed=fixed,
            layer_norm=options.layer_norm,
            **shared,
        )

    def _add_blocks(self, op: ops.Blocks, state: int, masks: int) -> int:
        width = self._widths[state]
        for layer, block in enumerate(op.blocks):
            shared = {"masks": masks, "layer": layer, "cutoff": op.cutoff}
            flat = [self._append("block", [state], width, **shared)]
            is_used, used = self._is_used, _used_values(block)
            for value, inner in enumerate(block, 1):
                is_plain = not isinstance(inner, ops.Dropout | ops.Stack | ops.Blocks)
                _require(is_plain, "blocks without masks of their own")
                self._is_used = is_used and value in used
                flat.append(self._add(inner, [flat[i] for i in ops.sources_of(inner)], -1))
            self._is_used = is_used
            _require(self._widths[flat[-1]] == width, "blocks that keep their width")
            self._operations[flat[0] - 1].block_end = len(self._operations)
            state = self._append("mask", [flat[-1], state], width, a=op.adds_residual, **shared)
        return state

    def _add_masks(self, op: Operation, width: int) -> int:
        """Return the number of the operation's masks, or -1 if it has none."""
        if isinstance(op, ops.Dropout):
            _require(self._learns, "no dropout in prediction")
            return self._append_masks("factors", 1, width, per_sample=op.per_sample)
        if not isinstance(op, ops.Stack | ops.Blocks):
            return -1
        is_stack, layers = isinstance(op, ops.Stack), ops.count_mask_layers(op)
        if op.masks is None:
            return self._append_masks("ones", layers, width, per_sample=False)
        self.mask_shapes.append((layers, width))
        if not self._learns:
            self.given_masks.append(len(self._masks))
            return self._append_masks("given", layers, width)
        _require(is_stack or isinstance(op.masks, ops.StickMasks), "sticks for its blocks")
        match masks := op.masks:
            case ops.StickMasks():
                _require(0 < masks.max_keep_rate <= 1, "a keep rate that is a probability")
                alphas, betas = (v if isinstance(v, tuple) else (v,) for v in masks.prior)
                _require(len(alphas) == len(betas) in (1, layers), "a prior for each stick")
                return self._append_masks(
                    "sticks",
                    layers,
                    width,
                    [(masks.raw_a, layers), (masks.raw_b, layers)],
                    temperature=masks.temperature,
                    rate=masks.max_keep_rate,
                    prior_alpha=alphas,
                    prior_beta=betas,
                    softplus_floor=masks.softplus_floor,
                    **masks.objective._asdict(),
                )
            case ops.BernoulliMasks():
                _require(0 < masks.p < 1, "a dropout rate between 0 and 1")
                return self._append_masks("bernoulli", layers, width, rate=masks.p)
            case ops.ConcreteMasks():
                _require(self._members == 1, "one member for Concrete dropout")
                options = {"temperature": masks.temperature, "alpha": masks.length_scale}
                arrays = [(masks.keep_logit, layers), _ABSENT]
                return self._append_masks("concrete", layers, width, arrays, **options)
            case ops.IBPMasks():
                options = {"temperature": masks.temperature, "alpha": masks.concentration}
                arrays = [(masks.log_a, layers * width), (masks.log_b, layers * width)]
                return self._append_masks("ibp", layers, width, arrays, **options)

    def _append_masks(
        self,
        kind: str,
        layers: int,
        width: int,
        arrays: Sequence[_Array] = (_ABSENT, _ABSENT),
        **fields: float | tuple[float, ...],
    ) -> int:
        addresses = [self.address(*array) for array in arrays]
        addresses += [self.gradient_address(tensor) for tensor, _ in arrays]
        masks = native.NetworkMasks(getattr(native.MaskKind, kind), layers, width, addresses)
        for name, value in fields.items():
            setattr(masks, name, value)
        if any(addresses[2:]):
            self._learning_masks.add(len(self._masks))
        self._masks.append(masks)
        return len(self._masks) - 1

    @property
    def mask_count(self) -> int:
        return len(self._masks)
