"""Rows of numbers and category codes as the networks' inputs. It is all torch, so it exports."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._metrics import moments
from fastsb.estimators._level_statistics import FittedStatistics, LevelStatistics
from fastsb.tabular import Column

CYCLES = {1.0: "time of day", 7.0: "weekday", 365.2425: "season"}  # The periods are in days.
# A date gets the features of a cycle if it spans at least this share of the period.
_LEAST_TURNS = 0.9
# In a category with more levels than the first number, a level is embedded only if it has the
# second number of rows.
_FEW_LEVELS, _ROWS_TO_EMBED = 32, 100
_LINEAR_WITHIN = 4.0  # Beyond this many standard deviations, values grow logarithmically.
_FEW_VALUES = 2048
_ROWS_PER_KNOT, _FEWEST_KNOTS, _MOST_KNOTS, _FITTED_ROWS = 32, 16, 256, 100_000


@dataclass(frozen=True)
class FeatureLayout:
    """An encoded row is [numeric features | missing indicators | bin positions | categories].

    The numeric features are the `numbers` columns, then a cosine and a sine for each (column,
    period) in `cycles`, and then the level statistics. They are standardised. Each column of
    `with_missing` has an indicator of its blanks. A position counts a feature's `bins`, the gaps
    between its quantiles, that lie below the value. Category codes run from 0, which stands for
    any rare or new level, to `levels`.

    Attributes:
        recoded: The number of codes that each category has in the table, if some are too rare to
            be embedded. It is empty otherwise.
        statistics: The shape of each table of `LevelStatistics`.
        held_dates: Beyond the training range, these columns' trends stay as they were at its end.
    """

    numbers: Sequence[int]
    cycles: Sequence[tuple[int, float]]
    with_missing: Sequence[int]
    categories: Sequence[int]
    levels: Sequence[int]
    bins: Sequence[int]
    recoded: Sequence[int] = ()
    statistics: Sequence[tuple[int, int, int, int]] = ()
    held_dates: Sequence[int] = ()

    @property
    def dense(self) -> int:
        return len(self.bins) + len(self.with_missing)


def _columns(x: Tensor, columns: Sequence[int]) -> Tensor:
    return x.index_select(1, torch.from_numpy(np.array(columns, np.int64)))


def numeric_features(
    x: Tensor,
    numbers: Sequence[int],
    cycles: Sequence[tuple[int, float]],
    days: Tensor | None = None,
) -> Tensor:
    """Return the numeric columns, and the cosine and sine of each cycle.

    `days` (rows, cycles) stand in for the dates from which the cycles are read.
    """
    if not cycles:
        return _columns(x, numbers)
    days = x[:, [column for column, _ in cycles]] if days is None else days
    turns = days / x.new_tensor([period for _, period in cycles])
    angles = (turns - turns.floor()).float() * (2 * math.pi)
    waves = torch.stack([angles.cos(), angles.sin()], 2).flatten(1).double()
    return torch.cat([_columns(x, numbers), waves], 1)


class Encoder(nn.Module):
    """Maps float64 (rows, columns), with NaN for a blank, to float32 rows in the layout."""

    centre: Tensor
    scale: Tensor
    knots: Tensor
    codes: Tensor | None

    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        self.layout, count = layout, len(layout.bins)
        self._bits = max(layout.bins, default=1).bit_length()
        self.register_buffer("centre", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(count, dtype=torch.float64))
        # The knots are standardised. Their number is padded to a power of two for the bisection.
        self.register_buffer("knots", torch.zeros(count, 1 << self._bits, dtype=torch.float64))
        codes = torch.zeros(sum(layout.recoded), dtype=torch.int64) if layout.recoded else None
        self.register_buffer("codes", codes)
        self.statistics = LevelStatistics(layout.statistics) if layout.statistics else None

    def ranges(self) -> dict[int, tuple[float, float]]:
        """Return the least and the greatest training value of each of the `numbers` columns."""
        knots, centres, scales = self.knots.numpy(), self.centre.tolist(), self.scale.tolist()
        ranges = {}
        for k, column in enumerate(self.layout.numbers):
            # The scale is infinite for a column that is constant apart from blanks.
            scale = scales[k] if math.isfinite(scales[k]) else 0.0
            low, high = float(knots[k, 0]), float(knots[k, self.layout.bins[k]])
            ranges[column] = centres[k] + scale * low, centres[k] + scale * high
        return ranges

    def _positions(self, z: Tensor) -> Tensor:
        knots, (first, last) = self.knots.flatten(), self._knot_ranges
        if torch.compiler.is_exporting() or z.numel() > _FEW_VALUES:
            # ONNX can run a bisection. Having no branches, it also beats a search on many values.
            at, values = first.expand(z.shape).flatten(), z.flatten()
            for step in (1 << bit for bit in reversed(range(self._bits))):
                at = at.add((knots[step:].index_select(0, at) <= values).long(), alpha=step)
            at = at.view(z.shape)
        else:
            at = torch.searchsorted(self.knots, z.T.contiguous(), right=True).T.clamp(min=1) + (
                first - 1
            )
        at = torch.minimum(at, last)
        low, high = (knots[k:].index_select(0, at.flatten()).view(z.shape) for k in (0, 1))
        return (at - first).float() + ((z - low) / (high - low)).float().clamp(0, 1)

    @functools.cached_property
    def _knot_ranges(self) -> tuple[Tensor, Tensor]:
        """Return the places of each feature's first and last bin among all the knots."""
        first = torch.arange(len(self.layout.bins)) * (1 << self._bits)
        return first, first + torch.tensor(self.layout.bins) - 1

    def hold_dates(self, columns: Sequence[int]) -> None:
        self.layout = replace(self.layout, held_dates=[*columns])

    def _held(self, z: Tensor) -> Tensor:
        layout = self.layout
        of_numbers = [column in layout.held_dates for column in layout.numbers]
        is_held = torch.tensor(of_numbers + [False] * (len(layout.bins) - len(of_numbers)))
        last = self.knots.gather(1, torch.tensor(layout.bins)[:, None])[:, 0]
        return torch.where(is_held, z.maximum(self.knots[:, 0]).minimum(last), z)

    def forward(
        self, x: Tensor, statistics: Tensor | None = None, days: Tensor | None = None
    ) -> Tensor:
        """Encode the rows.

        If given, `statistics` replace the level statistics that would be looked up, and `days`
        replace the cycles' dates.
        """
        layout, parts = self.layout, []
        if layout.bins:
            features = numeric_features(x, layout.numbers, layout.cycles, days)
            if self.statistics is not None:
                statistics = self.statistics(x) if statistics is None else statistics
                features = torch.cat([features, statistics], 1)
            z = (features - self.centre) / self.scale
            z = torch.where(z.isnan(), 0.0, z)
            z = self._held(z) if layout.held_dates else z
            short = z.float().clamp(-1e30, 1e30)
            near = short.clamp(-_LINEAR_WITHIN, _LINEAR_WITHIN)
            parts.append(near + short.sign() * (1 + (short - near).abs()).log())
            if layout.with_missing:
                parts.append(_columns(x, layout.with_missing).isnan().float())
            parts.append(self._positions(z))
        if layout.categories:
            codes = _columns(x, layout.categories)
            if self.codes is not None:
                first = torch.tensor([0, *itertools.accumulate(layout.recoded[:-1])])
                codes = self.codes[codes.long() + first]
            parts.append(codes.float())
        return torch.cat(parts, 1) if parts else x[:, :0].float()


def _describe(values: np.ndarray, bins: int) -> tuple[float, float, np.ndarray]:
    """Return a centre and a scale that are robust to outliers, and the standardised knots."""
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


def embedded_codes(codes: np.ndarray, levels: int) -> np.ndarray:
    """Return each code's number among the levels that have rows enough for an embedding, or 0."""
    counts = np.bincount(codes.astype(np.int64), minlength=levels + 1)[1:]
    is_embedded = counts >= min(_ROWS_TO_EMBED, counts.max()) * (levels > _FEW_LEVELS)
    return np.r_[0, is_embedded * is_embedded.cumsum()]


def calendar_cycles(x: np.ndarray, columns: Sequence[Column]) -> list[tuple[int, float]]:
    """Return each column of dates with each period that its rows go through."""
    cycles = []
    for i in (i for i, column in enumerate(columns) if column.kind == "date"):
        days = x[~np.isnan(x[:, i]), i]
        covered = [p for p in CYCLES if len(days) and np.ptp(days) > _LEAST_TURNS * p]
        cycles += [(i, period) for period in covered if np.ptp(days % period) > 1e-6]
    return cycles


def fit_encoder(
    x: np.ndarray, columns: Sequence[Column], statistics: FittedStatistics | None = None
) -> Encoder:
    """Return an encoder that is fitted to these rows.

    `x` must be in random order, as only its first rows are measured.
    """
    numbers = [i for i, column in enumerate(columns) if column.kind in ("number", "date")]
    categories = [i for i, column in enumerate(columns) if column.kind == "category"]
    with_missing = [i for i in numbers if np.isnan(x[:, i]).any()]
    codes = [embedded_codes(x[:, i], len(columns[i].levels)) for i in categories]
    is_recoded = any(not column_codes[1:].all() for column_codes in codes)
    cycles = calendar_cycles(x := x[:_FITTED_ROWS], columns)
    bins = min(max(len(x) // _ROWS_PER_KNOT, _FEWEST_KNOTS), _MOST_KNOTS - 1)
    features = numeric_features(torch.from_numpy(x), numbers, cycles).numpy()
    if statistics is not None:
        features = np.column_stack([features, statistics.out_of_fold[: len(x)]])
    described = [_describe(values, bins) for values in features.T]
    layout = FeatureLayout(
        numbers=numbers,
        cycles=cycles,
        with_missing=with_missing,
        categories=categories,
        levels=[int(column_codes.max()) for column_codes in codes],
        bins=[len(knots) - 1 for *_, knots in described],
        recoded=[*map(len, codes)] * is_recoded,
        statistics=() if statistics is None else statistics.tables.shapes,
    )
    encoder = Encoder(layout)
    encoder.statistics = None if statistics is None else statistics.tables
    encoder.codes = torch.from_numpy(np.concatenate(codes)) if is_recoded else None
    for i, (centre, scale, knots) in enumerate(described):
        encoder.centre[i], encoder.scale[i], encoder.knots[i] = centre, scale, 1e300
        encoder.knots[i, : len(knots)] = torch.from_numpy(knots)
    return encoder
