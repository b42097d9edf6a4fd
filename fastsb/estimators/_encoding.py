"""Rows of numbers and category codes as the networks' inputs. It is all torch, so it exports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._metrics import moments
from fastsb.tabular import Column

_CYCLES = (1.0, 7.0, 365.2425)  # of a date, in days
_LINEAR_WITHIN = 4.0  # standard deviations; values grow logarithmically beyond
_ROWS_PER_KNOT, _FEWEST_KNOTS, _MOST_KNOTS, _FITTED_ROWS = 32, 16, 256, 100_000


@dataclass(frozen=True)
class FeatureLayout:
    """An encoded row is [numeric features | missing indicators | bin positions | categories].

    The numeric features are the `numbers` columns, then a cosine and a sine for each (column,
    period) in `cycles`; they are standardised. Each column of `with_missing` has an indicator of
    its blanks. A position counts a feature's `bins`, the gaps between its quantiles, that lie below
    the value. Category codes run from 0, which stands for any rare or new level, to `levels`.
    """

    numbers: Sequence[int]
    cycles: Sequence[tuple[int, float]]
    with_missing: Sequence[int]
    categories: Sequence[int]
    levels: Sequence[int]
    bins: Sequence[int]

    @property
    def dense(self) -> int:
        return len(self.bins) + len(self.with_missing)


def _numeric_features(
    x: Tensor, numbers: Sequence[int], cycles: Sequence[tuple[int, float]]
) -> Tensor:
    parts = [x[:, list(numbers)]]
    for column, period in cycles:
        turns = x[:, column] / x.new_tensor(period)
        angle = (turns - turns.floor()).float() * (2 * math.pi)
        parts.append(torch.stack([angle.cos(), angle.sin()], 1).double())
    return torch.cat(parts, 1)


class Encoder(nn.Module):
    """Maps float64 (rows, columns), with NaN for a blank, to float32 rows in the layout."""

    centre: Tensor
    scale: Tensor
    knots: Tensor

    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        self.layout, count = layout, len(layout.bins)
        self._bits = max(layout.bins, default=1).bit_length()
        self.register_buffer("centre", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(count, dtype=torch.float64))
        # Standardised, and continued upwards to a power of two for the bisection.
        self.register_buffer("knots", torch.zeros(count, 1 << self._bits, dtype=torch.float64))

    def ranges(self) -> dict[int, tuple[float, float]]:
        """The least and the greatest training value of each of the `numbers` columns."""
        knots, centres, scales = self.knots.numpy(), self.centre.tolist(), self.scale.tolist()
        ranges = {}
        for k, column in enumerate(self.layout.numbers):
            scale = scales[k] if math.isfinite(scales[k]) else 0.0  # a constant among blanks
            low, high = float(knots[k, 0]), float(knots[k, self.layout.bins[k]])
            ranges[column] = centres[k] + scale * low, centres[k] + scale * high
        return ranges

    def _positions(self, z: Tensor) -> Tensor:
        """By bisection, which ONNX can run. Without branches it also beats `searchsorted`."""
        knots, bins = self.knots.flatten(), torch.tensor(self.layout.bins)
        first = torch.arange(len(bins)) * (1 << self._bits)
        at, values = first.expand(z.shape).flatten(), z.flatten()
        for step in (1 << bit for bit in reversed(range(self._bits))):
            at = at.add((knots[step:].index_select(0, at) <= values).long(), alpha=step)
        at = torch.minimum(at.view(z.shape), first + bins - 1)
        low, high = (knots[k:].index_select(0, at.flatten()).view(z.shape) for k in (0, 1))
        return (at - first).float() + ((z - low) / (high - low)).float().clamp(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        layout, parts = self.layout, []
        if layout.bins:
            z = (_numeric_features(x, layout.numbers, layout.cycles) - self.centre) / self.scale
            z = torch.where(z.isnan(), 0.0, z)
            short = z.float().clamp(-1e30, 1e30)
            near = short.clamp(-_LINEAR_WITHIN, _LINEAR_WITHIN)
            parts.append(near + short.sign() * (1 + (short - near).abs()).log())
            if layout.with_missing:
                parts.append(x[:, list(layout.with_missing)].isnan().float())
            parts.append(self._positions(z))
        if layout.categories:
            parts.append(x[:, list(layout.categories)].float())
        return torch.cat(parts, 1) if parts else x[:, :0].float()


def _describe(values: np.ndarray, bins: int) -> tuple[float, float, np.ndarray]:
    """A centre and a scale that outliers barely move, and the standardised knots."""
    values = values[~np.isnan(values)]
    if not len(values) or values.min() == values.max():
        return float(values[0]) if len(values) else 0.0, math.inf, np.arange(2.0)
    inner = np.clip(values, *np.quantile(values, [0.01, 0.99], method="nearest"))
    centre, scale = moments(inner if np.ptp(inner) else values)
    knots = np.unique(values)
    if len(knots) > bins + 1:
        knots = np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest")
    knots = np.unique((knots - centre) / scale)
    return centre, scale, knots if len(knots) > 1 else np.r_[knots, knots + 1]


def fit_encoder(x: np.ndarray, columns: Sequence[Column]) -> Encoder:
    """`x` must be in random order: only its first rows are measured."""
    numbers = [i for i, column in enumerate(columns) if column.kind in ("number", "date")]
    categories = [i for i, column in enumerate(columns) if column.kind == "category"]
    with_missing = [i for i in numbers if np.isnan(x[:, i]).any()]
    x, cycles = x[:_FITTED_ROWS], []
    for i in (i for i in numbers if columns[i].kind == "date"):
        days = x[~np.isnan(x[:, i]), i]
        repeated = [p for p in _CYCLES if len(days) and np.ptp(days) > 1.5 * p]
        cycles += [(i, period) for period in repeated if np.ptp(days % period) > 1e-6]
    bins = min(max(len(x) // _ROWS_PER_KNOT, _FEWEST_KNOTS), _MOST_KNOTS - 1)
    features = _numeric_features(torch.from_numpy(x), numbers, cycles).numpy()
    found = [_describe(values, bins) for values in features.T]
    levels = [len(columns[i].levels) for i in categories]
    sizes = [len(knots) - 1 for *_, knots in found]
    kinds: Any = {"numbers": numbers, "with_missing": with_missing, "categories": categories}
    encoder = Encoder(FeatureLayout(cycles=cycles, levels=levels, bins=sizes, **kinds))
    for i, (centre, scale, knots) in enumerate(found):
        encoder.centre[i], encoder.scale[i], encoder.knots[i] = centre, scale, 1e300
        encoder.knots[i, : len(knots)] = torch.from_numpy(knots)
    return encoder
