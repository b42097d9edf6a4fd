"""Describes a whole dense network to the backends, as a list of operations.

Every value is a matrix of rows by units. Value 0 is the input, operation i makes value i + 1, and
the last value is the output. An operation names the values that it reads by those numbers, so a
network may branch. `kernels/reference/_network.py` defines what each operation computes.

An ensemble of G members shares one list. Each parameter then holds the members' values one after
another, and its shape is given here with G first. Any shape with the same values in order will do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels.arguments import Embedding, Layers, RunningStats, StackOptions, SticksObjective

# The order of each tuple is that of an enumeration in csrc/network/network.h.
FUNCTIONS = (
    "affine",  # a x + b
    "leaky_relu",  # The slope is a.
    "clamp",  # The limits are a and b, and have no gradient, as in hardtanh.
    "elu",  # The result is a (exp(b x) - 1) below zero, and x above.
    "softplus",  # The sharpness is a, and the threshold is b.
    "gelu",
    "gelu_tanh",
    "silu",
    "mish",
    "tanh",
    "sigmoid",
    "log_sigmoid",
    "softsign",
    "hardswish",
    "hardsigmoid",
    "clip",  # The limits are a and b, and pass the gradient, as in torch.clamp.
    "threshold",  # The result is x above a, and b elsewhere.
    "hardshrink",  # The result is zero within a of zero, and x elsewhere.
    "log",
    "sqrt",
    "reciprocal",
    "exp",
)
LIKELIHOODS = "gaussian", "categorical", "residual_scale", "bernoulli", "heteroscedastic"


class Linear(NamedTuple):
    source: int
    weight: Tensor  # (G, outputs, inputs), or (G, inputs, outputs) if it is `transposed`
    bias: Tensor | None  # (G, outputs)
    transposed: bool = False


class Embed(NamedTuple):
    """A linear layer on the embedded columns of the input. It must be the first operation.

    In training, its noise comes from the step's first seed with the lowest bit flipped.
    """

    embedding: Embedding
    table: Tensor  # (knots, G, channels)
    log_gain: Tensor | None  # (G, dense + columns)
    weight: Tensor  # (G, features, outputs)
    bias: Tensor  # (G, outputs)


class Activate(NamedTuple):
    """Applies one of `FUNCTIONS` to each element. Some have the constants a and b."""

    source: int
    function: str
    a: float = 0.0
    b: float = 0.0


class PReLU(NamedTuple):
    source: int
    slopes: Tensor  # (G, units), or (G, 1) for one slope that the units share


class Scale(NamedTuple):
    """Multiplies each unit by its gain, and adds its shift. Both are (G, units)."""

    source: int
    gain: Tensor | None
    shift: Tensor | None


class BatchNorm(NamedTuple):
    """torch's `BatchNorm1d`. With `fixed` it uses the running statistics and leaves them alone."""

    source: int
    gain: Tensor | None
    shift: Tensor | None
    stats: RunningStats | None  # The count is (G,).
    eps: float
    momentum: float | None
    fixed: bool


class LayerNorm(NamedTuple):
    """Normalises each of `groups` runs of a row's units. Unless `centred`, it is an RMS norm."""

    source: int
    gain: Tensor | None
    shift: Tensor | None
    eps: float
    centred: bool = True
    groups: int = 1


class LogSoftmax(NamedTuple):
    """The logarithm of the softmax over a row's units."""

    source: int


class Dropout(NamedTuple):
    """Multiplies by factors that the caller draws, so that they can be torch's own."""

    source: int
    p: float
    per_sample: bool  # If this is False, all the samples share one draw.


class Add(NamedTuple):
    """Computes left + factor * right, for values of one width."""

    left: int
    right: int
    factor: float = 1.0


class Multiply(NamedTuple):
    left: int
    right: int


class Join(NamedTuple):
    """The units of several values, side by side."""

    sources: tuple[int, ...]


class Units(NamedTuple):
    """A run of a value's units."""

    source: int
    start: int
    stop: int


# The sticks' Beta prior is (α, β), with one number each or one for each stick.
Prior: TypeAlias = tuple[float, float] | tuple[tuple[float, ...], tuple[float, ...]]


class StickMasks(NamedTuple):
    """The masks of `fastsb.nn`'s sticks, which all the members share. A draw takes one seed.

    Attributes:
        raw_a, raw_b: The learned parameters. They are ln a and ln b, unless `softplus_floor` is
            positive. Then a = softplus(raw_a) + softplus_floor, and likewise for b.
    """

    raw_a: Tensor
    raw_b: Tensor
    temperature: float
    prior: Prior
    objective: SticksObjective = SticksObjective()
    max_keep_rate: float = 1.0
    softplus_floor: float = 0.0

    def logs(self) -> tuple[Tensor, Tensor]:
        """Return ln a and ln b."""
        if not (floor := self.softplus_floor):
            return self.raw_a, self.raw_b
        return (F.softplus(self.raw_a) + floor).log(), (F.softplus(self.raw_b) + floor).log()


class BernoulliMasks(NamedTuple):
    """The masks of the `MCDropout` baseline, for 0 < p < 1. A draw takes one seed."""

    p: float


class ConcreteMasks(NamedTuple):
    """The masks of the `ConcreteDropout` baseline. A draw takes one seed."""

    keep_logit: Tensor  # (K,)
    temperature: float
    length_scale: float


class IBPMasks(NamedTuple):
    """The masks of the `IBPDropout` baseline. A draw takes two seeds, and the KL term one."""

    log_a: Tensor  # (K, M)
    log_b: Tensor
    temperature: float
    concentration: float


Masks: TypeAlias = StickMasks | BernoulliMasks | ConcreteMasks | IBPMasks


class Stack(NamedTuple):
    """Masked residual layers. Without `masks`, every unit is on.

    Of the options, `half`, `saturated` and `pooled` are not read.
    """

    source: int
    layers: Sequence[Layers]  # There is one entry for each member, here and in `stats`.
    stats: Sequence[RunningStats | None]
    options: StackOptions
    masks: Masks | None
    mask_input: bool = False  # The first layer of masks multiplies the source.


class Blocks(NamedTuple):
    """`fastsb.nn.AdaptiveDepth`. Each block is a list of operations whose value 0 is its input.

    A block holds no `Dropout`, `Stack` or `Blocks`.
    """

    source: int
    blocks: Sequence[Sequence["Operation"]]
    masks: StickMasks
    cutoff: float  # A negative cutoff keeps every mask.
    adds_residual: bool


Operation: TypeAlias = (
    Linear
    | Embed
    | Activate
    | PReLU
    | Scale
    | BatchNorm
    | LayerNorm
    | LogSoftmax
    | Dropout
    | Add
    | Multiply
    | Join
    | Units
    | Stack
    | Blocks
)


class Network(NamedTuple):
    """A dense network as a list of operations.

    Attributes:
        separate_calls: If True, the samples stand for calls of the model, one after another. Each
            has seeds of its own, and updates the running statistics. If False, they stand for one
            call with `num_samples`, in which each operation draws once and updates once.
    """

    inputs: int
    operations: Sequence[Operation]
    separate_calls: bool = False
    members: int = 1


class Objective(NamedTuple):
    likelihood: str  # The likelihood is one of LIKELIHOODS.
    samples: int  # Each member draws this many samples.
    log_scale: Tensor | None = None  # A Gaussian has one value, or one for each output.
    least_log_scale: float = -math.inf  # Each step first raises `log_scale` to this.


class Batch(NamedTuple):
    """The data and the random numbers of one step.

    Attributes:
        y: (B, targets), or (B,) class numbers.
        weights: (B, G). A row of weight zero is no part of that member's batch.
        seeds: (`count_seeds`,) int64, in the order in which the modules would draw them.
        factors: For each `Dropout`, (S, B, units) if it is `per_sample` and else (1, B, units).
    """

    x: Tensor
    y: Tensor
    weights: Tensor | None
    seeds: Tensor
    kl_weight: float
    factors: Sequence[Tensor] = ()


class Steps(NamedTuple):
    """Several steps of training, whose N rows in all lie one step after another.

    Attributes:
        x, y, weights: As in `Batch`, with N rows unless there are `rows`.
        rows: (N,) int64 numbers of the rows of x, y and weights.
        sizes, learning_rates, kl_weights: They have one entry for each step.
        seeds: (steps, `count_seeds`) int64.
        factors: For each `Dropout`, the factors of the steps' `Batch`es, flattened and joined.
    """

    x: Tensor
    y: Tensor
    weights: Tensor | None
    rows: Tensor | None
    sizes: Sequence[int]
    seeds: Tensor
    learning_rates: Sequence[float]
    kl_weights: Sequence[float]
    factors: Sequence[Tensor] = ()


def join_members(
    networks: Sequence[Network], join: Callable[[Sequence[Tensor], int], Tensor] | None = None
) -> Network:
    """Return the ensemble of some networks that differ only in their parameters and their stacks.

    `join` concatenates tensors along an axis, as `torch.cat` does by default.
    """
    join = join or (lambda tensors, axis: torch.cat([*tensors], axis))

    def joined(*counterparts: Operation) -> Operation:
        if isinstance(first := counterparts[0], Stack):
            stacks = [op for op in counterparts if isinstance(op, Stack)]
            layers = [layers for op in stacks for layers in op.layers]
            return first._replace(layers=layers, stats=[s for op in stacks for s in op.stats])
        fields = [
            join(values, int(name == "table")) if isinstance(values[0], Tensor) else values[0]
            for name, *values in zip(first._fields, *counterparts, strict=True)
        ]
        return type(first)._make(fields)

    operations = [*map(joined, *(network.operations for network in networks))]
    return networks[0]._replace(operations=operations, members=len(networks))


def masks_of(operations: Sequence[Operation]) -> list[Masks]:
    """Return the masks that the operations draw, in their order."""
    return [op.masks for op in operations if isinstance(op, Stack | Blocks) and op.masks]


def count_mask_layers(op: Stack | Blocks) -> int:
    return len(op.layers[0].weight) + op.mask_input if isinstance(op, Stack) else len(op.blocks)


def seeds_per_draw(masks: Masks) -> int:
    return 2 if isinstance(masks, IBPMasks) else 1


def count_seeds(network: Network, samples: int) -> int:
    """Return the number of seeds in a step: those of the masks, and then those of the KL terms."""
    drawn = masks_of(network.operations)
    calls = samples if network.separate_calls else 1
    return calls * sum(map(seeds_per_draw, drawn)) + sum(isinstance(m, IBPMasks) for m in drawn)


def tensors_in(description: object) -> Iterator[Tensor]:
    """Yield every tensor of a network, or of any part of one."""
    if isinstance(description, Tensor):
        yield description
    elif isinstance(description, tuple | list):
        for part in description:
            yield from tensors_in(part)


def value_widths(operations: Sequence[Operation], inputs: int, members: int = 1) -> list[int]:
    """Return the number of units in each value, the input included."""
    widths = [inputs]
    for op in operations:
        if isinstance(op, Embed):
            widths.append(op.bias.numel() // members)
        elif isinstance(op, Linear):
            widths.append(op.weight.numel() // (members * max(widths[op.source], 1)))
        elif isinstance(op, Join):
            widths.append(sum(widths[source] for source in op.sources))
        elif isinstance(op, Units):
            widths.append(op.stop - op.start)
        else:
            widths.append(widths[op[0]])
    return widths


def sources_of(op: Operation) -> tuple[int, ...]:
    if isinstance(op, Embed):
        return (0,)
    if isinstance(op, Join):
        return op.sources
    return (op.left, op.right) if isinstance(op, Add | Multiply) else (op.source,)


def varying_values(operations: Sequence[Operation]) -> list[bool]:
    """Return for each value whether it can differ between the samples."""
    varies = [False]
    for op in operations:
        draws = bool(masks_of([op])) or (isinstance(op, Dropout) and op.per_sample)
        varies.append(draws or any(varies[source] for source in sources_of(op)))
    return varies


def split_steps(steps: Steps, network: Network, samples: int) -> Iterator[Batch]:
    """Yield the batch of each step."""
    widths = value_widths(network.operations, network.inputs, network.members)
    shapes = [
        (samples if op.per_sample else 1, widths[op.source])
        for op in network.operations
        if isinstance(op, Dropout)
    ]
    first = 0
    for size, seeds, kl_weight in zip(steps.sizes, steps.seeds, steps.kl_weights, strict=True):
        rows = slice(first, first + size) if steps.rows is None else steps.rows[first:][:size]
        factors = [
            joined[first * draws * width :][: size * draws * width].view(draws, size, width)
            for joined, (draws, width) in zip(steps.factors, shapes, strict=True)
        ]
        weights = None if steps.weights is None else steps.weights[rows]
        yield Batch(steps.x[rows], steps.y[rows], weights, seeds, kl_weight, factors)
        first += size
