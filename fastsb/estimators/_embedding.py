"""The first layer of every member of an ensemble, computed at once."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastsb.estimators._encoding import FeatureLayout
from fastsb.kernels.arguments import Embedding

_COARSE_BINS, _FEW_FEATURES, _MOST_CHANNELS = 16, 3, 128
_LEVEL_DROPOUT, _MOST_WHITENED = 0.1, 256


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """How the networks see their inputs, and how strongly they are regularised.

    Attributes:
        piecewise_linear: The initial strength of the piecewise linear embedding that is learned
            for each numeric feature, beside its value. Zero leaves it out.
        knot_dropout: The share of the embeddings' knots that a training row loses.
        jitter: The standard deviation of the noise added to the numeric features in training.
        whiten: Decorrelate those, which exposes small differences between similar ones.
        relevance: Learn a gain for each input.
    """

    piecewise_linear: float = 0.0
    knot_dropout: float = 0.0
    jitter: float = 0.0
    whiten: bool = False
    relevance: bool = False
    lr: float
    weight_decay: float


class FeatureEmbedding(nn.Module):
    """The parameters from encoded rows (B, in_features) to pre-activations (members, B, width).

    One table holds the knots of every piecewise linear embedding and the levels of every category,
    with some channels for each member. A category is such an embedding that is only ever read at
    its knots. A feature with many bins has the sum of a fine and a coarse one.
    """

    whitener: Tensor

    def __init__(
        self,
        layout: FeatureLayout,
        hyperparameters: Hyperparameters,
        *,
        members: int,
        width: int,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__()
        self.layout, self.hyperparameters, self.members = layout, hyperparameters, members
        self.in_features = layout.dense + len(layout.bins) + len(layout.levels)
        strength = hyperparameters.piecewise_linear
        binned = [i for i, bins in enumerate(layout.bins) if strength and bins > 1]
        columns = [*binned, *range(len(layout.bins), len(layout.bins) + len(layout.levels))]
        fine = [*(layout.bins[i] for i in binned), *layout.levels]
        coarse = [min(bins, _COARSE_BINS) for bins in fine[: len(binned)]] + [*layout.levels]
        # A few features hold all the detail there is, and fine bins add few parameters to them.
        fine_from = (1.5 if len(layout.bins) <= _FEW_FEATURES else 4) * _COARSE_BINS
        grids = [fine, coarse] if binned and max(layout.bins) >= fine_from else [coarse]

        self.channels = max(1, min(8, _MOST_CHANNELS // max(len(columns), 1)))
        with torch.device("cpu"):  # these follow from the layout, and so are not in a file
            bins, kinds = torch.tensor(grids).long().T, [len(binned), len(layout.levels)]
            # A level that is dropped is simply unknown. Were the others scaled up, as knots are,
            # every level's effect would come out a tenth too small in prediction.
            dropout = hyperparameters.knot_dropout
            each = [(strength, dropout, 1 - dropout), (1.0 / len(grids), _LEVEL_DROPOUT, 1.0)]
            rates = torch.tensor(each).float().repeat_interleave(torch.tensor(kinds), 0)
            strengths, dropouts, divisors = rates.T[:, :, None].expand(-1, -1, len(grids))
            self._embedding = Embedding(
                dense=layout.dense,
                channels=self.channels,
                whitener=None,
                jitter=hyperparameters.jitter,
                columns=torch.tensor(columns).long() + layout.dense,
                first=(bins + 1).flatten().cumsum(0).view(bins.shape) - bins - 1,
                last=bins - 1,
                stretch=bins.float() / torch.tensor(fine).long()[:, None],
                strength=strengths,
                dropout=dropouts,
                divisor=divisors,
            )
        zeros = functools.partial(torch.zeros, dtype=torch.float32)
        self.table = nn.Parameter(zeros(int((bins + 1).sum()), members * self.channels))
        bound = 1 / math.sqrt(max(layout.dense + len(layout.levels), 1))
        weight = zeros(members, layout.dense + len(columns) * self.channels, width)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound, generator=generator))
        # Vectors, so that the optimiser does not decay them.
        bias = zeros(members * width).uniform_(-bound, bound, generator=generator)
        self.bias = nn.Parameter(bias)
        inputs = layout.dense + len(columns)
        self.log_gain = nn.Parameter(zeros(members * inputs), hyperparameters.relevance)
        whitened = hyperparameters.whiten and layout.dense <= _MOST_WHITENED
        self.register_buffer("whitener", zeros(layout.dense, layout.dense) if whitened else None)

    @torch.no_grad()
    def fit_whitener(self, x: Tensor) -> None:
        """The symmetric inverse root of the covariance, which keeps each input near its axis."""
        if self.whitener is not None and self.layout.dense:
            dense = x[:, : self.layout.dense].double()
            values, vectors = torch.linalg.eigh(dense.T @ dense / len(x))
            floor = max(1e-4, (self.layout.dense / len(x)) ** 2)
            # A direction that the rows never take gets no gain, as nothing is learned about it.
            gains = torch.where(values > 1e-9, (values + floor).rsqrt(), 1.0)
            self.whitener.copy_(vectors * gains @ vectors.T)

    @torch.no_grad()
    def spread_new_levels(self, x: Tensor) -> None:
        """Where training met no rare level, each member reads a new one as some known level.

        The members then disagree on such rows by about as much as the category matters.
        """
        table = self.table.view(len(self.table), self.members, self.channels)
        ranks = (torch.arange(self.members).float() + 0.5) / self.members
        for i in range(-len(self.layout.levels), 0):
            codes = x[:, i].long().sort().values
            if int((codes == 0).sum()) < 10:
                for first in self._embedding.first[i]:
                    known = first + codes[(ranks * len(x)).long()]
                    table[first] = table[known, range(self.members)]

    def as_embedding(self) -> Embedding:
        return self._embedding._replace(whitener=self.whitener)
