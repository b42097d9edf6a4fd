"""The first layer of every member of an ensemble, computed at once."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.estimators._encoder import Layout

_COARSE_SPANS, _FEW_MEASURES, _MOST_CHANNELS = 16, 3, 128
_LEVEL_DROPOUT, _MOST_WHITENED = 0.1, 256


@dataclass(frozen=True)
class Recipe:
    """How the networks see their inputs, and how strongly they are regularised.

    Attributes:
        curves: The initial strength of the piecewise linear curves that are learned for each
            measure, beside its value. Zero leaves them out.
        curve_dropout: The share of the curves' knots that a training row loses.
        jitter: The standard deviation of the noise added to the measures in training.
        whiten: Decorrelate the measures, which exposes small differences between similar ones.
        relevance: Learn a gain for each input.
    """

    curves: float
    curve_dropout: float
    jitter: float
    whiten: bool
    relevance: bool
    lr: float
    weight_decay: float


def _uniform(bound: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Inputs(nn.Module):
    """Maps encoded rows (B, ...) to states (members, B, width).

    One table holds the knots of every curve and the levels of every category, with some channels
    for each member. A category is a curve that is only ever read at its knots. A measure with many
    spans has the sum of a fine and a coarse curve.
    """

    whitener: Tensor

    def __init__(self, layout: Layout, recipe: Recipe, members: int, width: int) -> None:
        super().__init__()
        self.layout, self.recipe, self.members = layout, recipe, members
        curved = [i for i, spans in enumerate(layout.spans) if recipe.curves and spans > 1]
        columns = [*curved, *range(len(layout.spans), len(layout.spans) + len(layout.levels))]
        fine = [*(layout.spans[i] for i in curved), *layout.levels]
        coarse = [min(spans, _COARSE_SPANS) for spans in fine[: len(curved)]] + [*layout.levels]
        # A few measures hold all the detail there is, and fine curves add few parameters to them.
        fine_from = (1.5 if len(layout.spans) <= _FEW_MEASURES else 4) * _COARSE_SPANS
        grids = [fine, coarse] if curved and max(layout.spans) >= fine_from else [coarse]

        with torch.device("cpu"):  # these follow from the layout, and so are not in a file
            spans, kinds = torch.tensor(grids).long().T, [len(curved), len(layout.levels)]
            self._columns = torch.tensor(columns).long() + layout.dense
            self._stretch = spans / torch.tensor(fine)[:, None]
            self._last = spans - 1
            self._first = (spans + 1).flatten().cumsum(0).view(spans.shape) - spans - 1
            each = [(recipe.curves, recipe.curve_dropout), (1.0 / len(grids), _LEVEL_DROPOUT)]
            rates = torch.tensor(each).repeat_interleave(torch.tensor(kinds), 0)
            self._strength, self._dropout = rates.T[:, :, None, None]
        self.channels = max(1, min(8, _MOST_CHANNELS // max(len(columns), 1)))
        self.table = nn.Parameter(torch.zeros(int((spans + 1).sum()), members * self.channels))
        bound = 1 / math.sqrt(max(layout.dense + len(layout.levels), 1))
        self.weight = _uniform(bound, members, layout.dense + len(columns) * self.channels, width)
        # Vectors, so that the optimiser does not decay them.
        self.bias = _uniform(bound, members * width)
        inputs = layout.dense + len(columns)
        self.log_gain = nn.Parameter(torch.zeros(members * inputs), recipe.relevance)
        self._gain_of = torch.arange(inputs, device="cpu").repeat_interleave(
            torch.tensor([1] * layout.dense + [self.channels] * len(columns), device="cpu").long()
        )
        whitened = recipe.whiten and layout.dense <= _MOST_WHITENED
        self.register_buffer("whitener", torch.eye(layout.dense) if whitened else None)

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
        ranks, member = (torch.arange(self.members) + 0.5) / self.members, range(self.members)
        for i in range(-len(self.layout.levels), 0):
            codes = x[:, i].long().sort().values
            if int((codes == 0).sum()) < 10:
                for first in self._first[i]:
                    table[first] = table[first + codes[(ranks * len(x)).long()], member]

    def _look_up(self, x: Tensor) -> Tensor:
        position = x.index_select(1, self._columns)[:, :, None] * self._stretch
        low = torch.minimum(position.long(), self._last)
        beyond, low = position - low, low + self._first
        shares = torch.stack([1 - beyond, beyond], 3) * self._strength
        if self.training:
            shares = shares * (torch.rand_like(shares) >= self._dropout) / (1 - self._dropout)
        knots, shares = torch.stack([low, low + 1], 3).flatten(2), shares.flatten(2)
        if torch.compiler.is_exporting():  # ONNX would loop over the bags
            found = (self.table[knots] * shares[..., None]).sum(2)
        else:
            bags, shares = knots.flatten(0, 1), shares.flatten(0, 1)
            found = F.embedding_bag(bags, self.table, per_sample_weights=shares, mode="sum")
        shape = -1, len(self._columns), self.members, self.channels
        return found.view(shape).permute(2, 0, 1, 3).flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        dense = x[:, : self.layout.dense]
        if self.whitener is not None:
            dense = dense @ self.whitener
        if self.training and self.recipe.jitter:
            dense = dense.add(torch.randn_like(dense), alpha=self.recipe.jitter)
        features = dense.expand(self.members, -1, -1)
        weight: Tensor = self.weight
        if len(self._columns):
            features = torch.cat([features, self._look_up(x)], 2)
        if self.recipe.relevance and len(self._gain_of):
            gains = self.log_gain.view(self.members, -1).exp().index_select(1, self._gain_of)
            weight = weight * gains[:, :, None]
        return F.leaky_relu(torch.baddbmm(self.bias.view(self.members, 1, -1), features, weight))
