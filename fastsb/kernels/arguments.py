"""What every backend takes: a named tuple for each operation, with its tensors first."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

from torch import Tensor

StackInputs = Sequence[Any]  # h, masks, weight, and bias, gain and shift, which may be None
RunningStats = tuple[Tensor, Tensor, Tensor]  # mean, variance, count
ACTIVATIONS = "leaky_relu", "gelu", "silu"  # ReLU is the first, with a slope of zero


class StackOptions(NamedTuple):
    norm: bool
    fixed_stats: bool  # normalise by the running statistics, and leave them as they are
    cutoff: float  # negative keeps every mask
    slope: float
    half: int = 0  # large products on a GPU may round to float16 (1) or bfloat16 (2)
    saturated: bool = False  # a mask of exactly 1 may get no gradient, so equal samples can merge
    pooled: bool = False  # return each image's mean over the pixels; only the CPU kernels do
    activation: int = 0  # in ACTIVATIONS
    layer_norm: bool = False  # of each layer's input, over the units


class MaskResidual(NamedTuple):
    y: Tensor
    mask: Tensor
    h: Tensor
    axis: int  # of the units, counted from the front
    cutoff: float


class Relaxed(NamedTuple):
    logits: Tensor
    seed: Tensor
    samples: int
    temperature: float
    hard: bool


class Structure(NamedTuple):
    a: Tensor
    b: Tensor
    seed: Tensor
    logs: bool  # the sticks are given as ln a and ln b
    width: int
    samples: int
    temperature: float
    hard: bool


class BetaKL(NamedTuple):
    a: Tensor
    b: Tensor
    logs: bool
    alpha: float
    beta: float
    weight: float | None  # of the sum over the sticks; None gives each stick's own


class GaussianNLL(NamedTuple):
    draws: Tensor
    log_scale: Tensor
    y: Tensor


class MixtureInterval(NamedTuple):
    """N mixtures of C Gaussians, and the probability that lies beyond each end of the interval."""

    means: Tensor  # (C, N)
    scales: Tensor  # (C, N), or (1, N) if the components share them, or (1, 1)
    weights: Tensor  # (C,), which add up to one
    tail: float  # It is above 0 and at most 0.5.

    @property
    def z(self) -> float:
        """The lower end for a standard normal distribution."""
        return NormalDist().inv_cdf(self.tail)

    def scale_layout(self) -> tuple[tuple[int, int], int]:
        """Return the strides of contiguous scales along the means' axes, and how many are read."""
        components, columns = self.means.shape
        if self.scales.numel() == 1:
            return (0, 0), 1
        return ((0, 1), columns) if len(self.scales) == 1 else ((columns, 1), components * columns)


class UpdateRule(NamedTuple):
    adam: bool  # AdamW, or else SGD
    beta1: float  # SGD's momentum
    beta2: float
    eps: float


class ParamState(NamedTuple):
    """A parameter as an `Update` sees it. Its slices are a stack's layers, or else the whole."""

    param: Tensor
    steps: Tensor  # int64, a count for each slice
    moments: tuple[Tensor, ...]
    lr_multiplier: float
    weight_decay: float
    shows_depth: bool  # its gradient tells how many slices of its group a step reached
    members: int = 1  # Triton's update takes so many networks at once, each with its own slices.


class GatedWeights(NamedTuple):
    mean: Tensor
    log_std: Tensor
    logits: Tensor
    temperature: Tensor
    seed: Tensor
    hard: bool


class GatedKL(NamedTuple):
    mean: Tensor
    log_std: Tensor
    logits: Tensor
    prior: Tensor  # (2, K): ln π and ln(1 - π)
    weighted: bool  # each weight's KL counts by the probability of its gate
    weight: float  # of the whole sum


class Kumaraswamy(NamedTuple):
    log_a: Tensor
    log_b: Tensor
    seed: Tensor
    alpha: float


class LayerKL(NamedTuple):
    mean: Tensor
    log_std: Tensor
    logits: Tensor
    log_a: Tensor
    log_b: Tensor
    seed: Tensor
    weighted: bool
    alpha: float
    weight: float

    def sticks(self) -> Kumaraswamy:
        return Kumaraswamy(self.log_a, self.log_b, self.seed, self.alpha)

    def given(self, prior: Tensor) -> GatedKL:
        return GatedKL(self.mean, self.log_std, self.logits, prior, self.weighted, self.weight)


class Compete(NamedTuple):
    h: Tensor
    temperature: Tensor
    kl_weight: Tensor
    seed: Tensor
    scaled: bool  # return ξ h, not ξ
    rows: int  # divides the KL


class Winners(NamedTuple):
    h: Tensor


class Sweep(NamedTuple):
    """How a window moves along one axis of an image. The default keeps every pixel as it is."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def positions(self, length: int) -> int:
        return (length + 2 * self.padding - (self.size - 1) * self.dilation - 1) // self.stride + 1


class ConvOptions(NamedTuple):
    """A convolution, the competition of its filters or a ReLU, and max pooling without dilation."""

    filter: tuple[Sweep, Sweep]  # Down, and then across.
    pool: tuple[Sweep, Sweep]
    competitors: int
    relu: bool
    hard: bool  # The largest of each block wins, and nothing is drawn.
    channels_last: bool  # This is the layout of the feature maps, which orders their noise.

    def fits(self, input_shape: Sequence[int]) -> bool:
        """Return True if torch would accept these windows on this input, and the kernel has them.

        The kernel numbers the pixels of a pooling window with a byte.
        """
        if any(
            min(s.size, s.stride, s.dilation, s.padding + 1) < 1 for s in self.filter + self.pool
        ):
            return False
        if any(s.dilation > 1 or 2 * s.padding > s.size for s in self.pool):
            return False
        sides = [*map(Sweep.positions, self.filter, input_shape[2:])]
        smallest = min(*input_shape, *sides, *map(Sweep.positions, self.pool, sides))
        return smallest > 0 and self.pool[0].size * self.pool[1].size <= 256

    def output_shape(self, input_shape: Sequence[int], filters: int) -> tuple[int, ...]:
        axes = zip(self.filter, self.pool, input_shape[2:], strict=True)
        sides = [pool.positions(window.positions(length)) for window, pool, length in axes]
        return input_shape[0], filters, *sides


class Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    temperature: Tensor  # This and the next two are as in `Compete`.
    kl_weight: Tensor
    seed: Tensor
    options: ConvOptions


class Layers(NamedTuple):
    """Of one layer or a stack. A layer has batch norm if it has a gain."""

    weight: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None


class Embedding(NamedTuple):
    """The features are x's first `dense` columns, and `channels` for each of C `columns`. Those are
    read between the table's rows `first + [0, last + 1]`, on one or two grids that are added up."""

    dense: int
    channels: int
    whitener: Tensor | None  # (dense, dense)
    jitter: float  # the noise on the dense features in training
    columns: Tensor  # (C,)
    first: Tensor  # (C, grids), as are the rest
    last: Tensor
    stretch: Tensor  # from a column's values to a grid's knots
    strength: Tensor
    dropout: Tensor  # of a knot in training
    divisor: Tensor  # of the knots that it leaves


class SticksObjective(NamedTuple):
    """kl_scale KL + layer_cost Σ E[π_k], with the sum past the first `free_layers`."""

    kl_scale: float = 1.0
    layer_cost: float = 0.0
    free_layers: int = 0


class UnitPrior(NamedTuple):
    """The settings of a dense layer's gates on its whole inputs and blocks."""

    temperature: float = 1.0
    cost: float = 0.0  # The prior charges this for each open input times each open output,
    pair_cost: float = 0.0  # and half of this for the square of the open outputs.


class ChainParameters(NamedTuple):
    """Those of an SB-LWTA layer. Without gates it has no logits and no sticks."""

    mean: Tensor
    log_std: Tensor
    bias: Tensor | None
    logits: Tensor | None = None
    log_a: Tensor | None = None
    log_b: Tensor | None = None
    unit_logits: Tensor | None = None


class ChainLayer(NamedTuple):
    """A dense or convolutional SB-LWTA layer."""

    parameters: ChainParameters
    competitors: int
    winner_kl: Tensor  # a scalar that a call overwrites, if the layer's units compete
    relu: bool
    weighted: bool
    alpha: float
    convolution: ConvOptions | None = None  # Its layout is replaced by that of each batch.
    unit_prior: UnitPrior = UnitPrior()


class LayerDraw(NamedTuple):
    weights_seed: int
    units_seed: int
    winners_seed: int
    sticks_seed: int
    temperature: float
    winner_kl_weight: float


class ChainBatch(NamedTuple):
    x: Tensor  # The first dense layer flattens each row.
    y: Tensor  # (B,) class numbers
    draws: list[LayerDraw]
    kl_weight: float
