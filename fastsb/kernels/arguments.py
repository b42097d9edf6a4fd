"""What every backend takes: a named tuple for each operation, with its tensors first."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from torch import Tensor

from fastsb._types import Pytree

# These are h, the masks and the weight, and then the bias, the gain and the shift, which may be
# None.
StackInputs = Sequence[Pytree]
RunningStats = tuple[Tensor, Tensor, Tensor]  # These are the mean, the variance and the count.
ACTIVATIONS = "leaky_relu", "gelu", "silu"  # ReLU is the first with a slope of zero.


class StackOptions(NamedTuple):
    norm: bool
    fixed_stats: bool  # If it is set, the running statistics normalise and are not updated.
    cutoff: float  # A negative cutoff keeps every mask.
    slope: float
    half: int = 0  # Large products on a GPU may round to float16 (1) or bfloat16 (2).
    # A mask of exactly 1 may get no gradient, so that equal samples can merge.
    saturated: bool = False
    # If it is set, the result is each image's mean over the pixels. Only the CPU kernels offer
    # that.
    pooled: bool = False
    activation: int = 0  # This is an index into ACTIVATIONS.
    layer_norm: bool = False  # Layer norm normalises each layer's input over the units.


class MaskResidual(NamedTuple):
    y: Tensor
    mask: Tensor
    h: Tensor
    axis: int  # This is the axis of the units, counted from the front.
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
    logs: bool  # If it is set, the sticks are given as ln a and ln b.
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
    # The weight multiplies the sum over the sticks. None gives each stick's own KL.
    weight: float | None


class GaussianNLL(NamedTuple):
    draws: Tensor
    log_scale: Tensor
    y: Tensor


class MixtureInterval(NamedTuple):
    """N mixtures of C Gaussians, and the probability that lies beyond each end of the interval."""

    means: Tensor  # (C, N)
    scales: Tensor  # (C, N), or (1, N) if the components share them, or (1, 1)
    weights: Tensor  # The shape is (C,), and the weights add up to one.
    tail: float  # The tail's probability is above 0 and at most 0.5.

    @property
    def z(self) -> float:
        """Return the interval's lower end for a standard normal distribution."""
        return NormalDist().inv_cdf(self.tail)

    def scale_layout(self) -> tuple[tuple[int, int], int]:
        """Return the strides of contiguous scales along the means' axes, and how many are read."""
        components, columns = self.means.shape
        if self.scales.numel() == 1:
            return (0, 0), 1
        return ((0, 1), columns) if len(self.scales) == 1 else ((columns, 1), components * columns)


class UpdateRule(NamedTuple):
    adam: bool  # The rule is AdamW if it is set, and otherwise SGD.
    beta1: float  # For SGD, this is the momentum.
    beta2: float
    eps: float


class ParamState(NamedTuple):
    """A parameter as an `Update` sees it. Its slices are a stack's layers, or else the whole."""

    param: Tensor
    steps: Tensor  # This holds an int64 count for each slice.
    moments: tuple[Tensor, ...]
    lr_multiplier: float
    weight_decay: float
    # If it is set, the gradient shows how many slices of the group a step reached.
    shows_depth: bool
    members: int = 1  # Triton's update takes this many networks at once, each with its own slices.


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
    weighted: bool  # If it is set, each weight's KL is multiplied by the probability of its gate.
    weight: float  # The weight multiplies the whole sum.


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
    scaled: bool  # If it is set, the result is ξ h and not ξ.
    rows: int  # The KL is divided by this number.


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

    filter: tuple[Sweep, Sweep]  # The first sweep goes down, and the second across.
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
    """The parameters of one layer or of a stack. A layer has batch norm if it has a gain."""

    weight: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None


class Embedding(NamedTuple):
    """Describes how the columns of a table are embedded.

    The features are the first `dense` columns of x, and `channels` values for each of the C
    `columns`. Those values are interpolated between the table's rows `first` to `first + last + 1`,
    on one or two grids that are added up.
    """

    dense: int
    channels: int
    whitener: Tensor | None  # (dense, dense)
    jitter: float  # The jitter scales the noise on the dense features in training.
    columns: Tensor  # (C,)
    first: Tensor  # Its shape is (C, grids), as is that of the fields below.
    last: Tensor
    stretch: Tensor  # The stretch converts a column's values to positions among a grid's knots.
    strength: Tensor
    dropout: Tensor  # This is the chance that training drops a knot.
    divisor: Tensor  # The knots that are not dropped are divided by this number.


class SticksObjective(NamedTuple):
    """The sticks' term is kl_scale * KL + layer_cost * Σ E[π_k], summed past the first
    `free_layers`.
    """

    kl_scale: float = 1.0
    layer_cost: float = 0.0
    free_layers: int = 0


class UnitPrior(NamedTuple):
    """The settings of a dense layer's gates on its whole inputs and blocks."""

    temperature: float = 1.0
    cost: float = 0.0  # The prior charges this for each open input times each open output,
    pair_cost: float = 0.0  # and half of this for the square of the open outputs.


class ChainParameters(NamedTuple):
    """The parameters of an SB-LWTA layer. A layer without gates has no logits and no sticks."""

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
    winner_kl: Tensor  # Each call overwrites this scalar, if the layer's units compete.
    relu: bool
    weighted: bool
    alpha: float
    # The layout in these options is replaced by that of each batch.
    convolution: ConvOptions | None = None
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
