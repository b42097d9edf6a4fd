"""The first layer of an estimator's networks."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastsb.estimators._encoding import FeatureLayout
from fastsb.kernels.arguments import Embedding
from fastsb.kernels.network import Embed
from fastsb.kernels.reference import embed

_COARSE_BINS, _FEW_FEATURES, _MOST_CHANNELS = 16, 3, 128
_MOST_WHITENED = 256
_CLOSED = -15.0  # This is the log gain of a closed gate. A lower one would make subnormal products.


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """How the networks see their inputs, and how strongly they are regularised.

    Attributes:
        piecewise_linear: The initial strength of the piecewise linear embedding that is learned
            for each numeric feature, beside its value. Zero leaves it out.
        grids: The most bins of each of the embeddings that are added up for a feature. By default
            there is a coarse one, and a fine one if the rows allow it.
        waves: The size of the random sine waves that the first of those starts as.
        channels: The most channels that an embedding has.
        knot_dropout: The share of the embeddings' knots that a training row loses.
        level_strength, level_dropout: The same two for the levels of a category.
        jitter: The standard deviation of the noise added to the numeric features in training.
        soft_clip: A bound in standard deviations, which the numeric features approach and never
            reach. Zero leaves them unclipped.
        whiten: Decorrelate the numeric features, which exposes small differences between similar
            ones.
        relevance: Learn a gain for each input.
        linear: Leave out the activation, so that the inputs' effects add up.
        log_target: Learn the logarithm of the target, so that they multiply.
        selection: "prefix" or "lasso" puts the gates of `_column_gates` on the numeric features.
    """

    piecewise_linear: float = 0.0
    grids: Sequence[int] = ()
    waves: float = 0.0
    channels: int = 8
    knot_dropout: float = 0.0
    level_strength: float = 1.0
    level_dropout: float = 0.1
    jitter: float = 0.0
    soft_clip: float = 0.0
    whiten: bool = False
    relevance: bool = False
    linear: bool = False
    log_target: bool = False
    selection: str | None = None
    lr: float
    weight_decay: float


def _embedding(layout: FeatureLayout, hyperparameters: Hyperparameters) -> tuple[Embedding, int]:
    """Return where each feature is read from the table of embeddings, and the number of rows that
    the table needs.
    """
    binned = [
        i for i, bins in enumerate(layout.bins) if hyperparameters.piecewise_linear and bins > 1
    ]
    columns = [*binned, *range(len(layout.bins), len(layout.bins) + len(layout.levels))]
    fine = [layout.bins[i] for i in binned]
    # With few features, each carries much detail, and fine bins add few parameters.
    fine_from = (1.5 if len(layout.bins) <= _FEW_FEATURES else 4) * _COARSE_BINS
    default = [max(fine), _COARSE_BINS] if max(fine, default=0) >= fine_from else [_COARSE_BINS]
    grids = hyperparameters.grids if binned and hyperparameters.grids else default
    knots_by_grid = [[*(min(n, most) for n in fine), *layout.levels] for most in grids]
    bins, kinds = (
        torch.tensor(knots_by_grid).long().T,
        torch.tensor([len(binned), len(layout.levels)]),
    )
    # A level that is dropped is simply unknown. Were the others scaled up, as knots are, every
    # level's effect would come out too small in prediction.
    of_knots = (
        hyperparameters.piecewise_linear,
        hyperparameters.knot_dropout,
        1 - hyperparameters.knot_dropout,
    )
    of_levels = hyperparameters.level_strength / len(grids), hyperparameters.level_dropout, 1.0
    rates = torch.tensor([of_knots, of_levels]).float().repeat_interleave(kinds, 0)
    strengths, dropouts, divisors = rates.T[:, :, None].repeat(1, 1, len(grids))
    sizes = bins + 1
    if (
        hyperparameters.grids
    ):  # The grids of a category share their rows, and only the last grid reads them.
        sizes[len(binned) :, :-1] = strengths[len(binned) :, :-1] = 0
        strengths[len(binned) :, -1] = hyperparameters.level_strength
    spec = Embedding(
        dense=layout.dense,
        channels=max(1, min(hyperparameters.channels, _MOST_CHANNELS // max(len(columns), 1))),
        whitener=None,
        jitter=hyperparameters.jitter,
        columns=torch.tensor(columns).long() + layout.dense,
        first=sizes.flatten().cumsum(0).view(bins.shape) - sizes,
        last=bins - 1,
        stretch=bins.float() / torch.tensor([*fine, *layout.levels]).long()[:, None],
        strength=strengths,
        dropout=dropouts,
        divisor=divisors,
    )
    return spec, int(sizes.sum())


class InputPlan:
    """How the members of an ensemble read the encoded rows.

    Attributes:
        knots: The rows of each member's table.
        whitener: A matrix for the numeric features, or None. `fit_whitener` gives it its values.
    """

    def __init__(self, layout: FeatureLayout, hyperparameters: Hyperparameters) -> None:
        self.layout, self.hyperparameters = layout, hyperparameters
        self.in_features = layout.dense + len(layout.bins) + len(layout.levels)
        with torch.device("cpu"):  # This follows from the layout, and so it is not in a file.
            self.embedding, self.knots = _embedding(layout, hyperparameters)
        whitens, size = hyperparameters.whiten and layout.dense <= _MOST_WHITENED, layout.dense
        self.whitener = torch.zeros(size, size, dtype=torch.float32) if whitens else None

    def fit_whitener(self, x: Tensor) -> None:
        """Set the whitener to the symmetric inverse root of the covariance, which keeps each input
        near its own axis.
        """
        if self.whitener is not None and self.layout.dense:
            dense = x[:, : self.layout.dense].double()
            values, vectors = torch.linalg.eigh(dense.T @ dense / len(x))
            floor = max(1e-4, (self.layout.dense / len(x)) ** 2)
            # A direction that the rows never take gets no gain, as nothing is learned about it.
            gains = torch.where(values > 1e-9, (values + floor).rsqrt(), 1.0)
            self.whitener.copy_(vectors * gains @ vectors.T)

    def clipped(self, x: Tensor) -> Tensor:
        """Return encoded rows as the networks take them."""
        if not ((limit := self.hyperparameters.soft_clip) and (count := len(self.layout.bins))):
            return x
        numbers = x[:, :count]
        return torch.cat([numbers / (1 + (numbers / limit).square()).sqrt(), x[:, count:]], 1)


class FeatureEmbedding(nn.Module):
    """Maps clipped rows (B, in_features) to pre-activations (B, width).

    One table holds the knots of every piecewise linear embedding and the levels of every category.
    A category is such an embedding that is only ever read at its knots.

    Args:
        generator: The source of the initial weights, or None if the weights are going to be loaded.
    """

    whitener: Tensor | None

    def __init__(self, plan: InputPlan, width: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.plan, layout, spec = plan, plan.layout, plan.embedding
        zeros = functools.partial(torch.zeros, dtype=torch.float32)
        self.table = nn.Parameter(zeros(plan.knots, spec.channels))
        bound = 1 / math.sqrt(max(layout.dense + len(layout.levels), 1))
        weight = zeros(1, layout.dense + len(spec.columns) * spec.channels, width)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound, generator=generator))
        self.bias = nn.Parameter(zeros(width).uniform_(-bound, bound, generator=generator))
        gains = zeros(layout.dense + len(spec.columns))
        self.log_gain = nn.Parameter(gains, plan.hyperparameters.relevance)
        self.register_buffer("whitener", plan.whitener)
        if plan.hyperparameters.waves and generator is not None:
            self._start_as_waves(generator)

    @torch.no_grad()
    def _start_as_waves(self, generator: torch.Generator) -> None:
        """Initialise the table with waves.

        A table of zeros would at first give no gradient to the weights that read it.
        """
        hyperparameters, spec = self.plan.hyperparameters, self.plan.embedding
        if not (binned := len(spec.columns) - len(self.plan.layout.levels)):
            return
        knots = spec.last[:binned, 0] + 2
        feature = torch.repeat_interleave(knots)
        knot = torch.arange(len(feature)) - (knots.cumsum(0) - knots)[feature]
        drawn = self.table.new_empty(2, binned, spec.channels).normal_(generator=generator)
        speed, phase = drawn[:, feature]
        angles = (4 * knot / (knots[feature] - 1)).float()[:, None] * speed + 3 * phase
        self.table[spec.first[feature, 0] + knot] = (
            hyperparameters.waves / hyperparameters.piecewise_linear * angles.sin()
        )

    @torch.no_grad()
    def set_gates(self, gates: Tensor) -> None:
        """Fix the gain of each numeric feature, and of its piecewise linear embedding."""
        dense, binned = self.plan.layout.dense, self.plan.embedding.columns - self.plan.layout.dense
        binned = binned[binned < len(self.plan.layout.bins)]
        logs = gates.log().clamp(min=_CLOSED)
        self.log_gain[: dense + len(binned)] = torch.cat([logs, logs[binned]])
        self.log_gain.requires_grad_(False)
        self.weight[0, :dense] *= math.sqrt(dense / max(float(gates.square().sum()), 1))

    def as_operation(self) -> Embed:
        spec, device = self.plan.embedding._replace(whitener=self.whitener), self.table.device
        spec = Embedding._make(f.to(device) if isinstance(f, Tensor) else f for f in spec)
        log_gain = self.log_gain if self.plan.hyperparameters.relevance else None
        return Embed(spec, self.table, log_gain, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return embed(self.as_operation(), x, 1, None)[0]
