"""A look at a loader's batches before training: which rows they hold, and how well mixed."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastsb.functional import at_least_float32
from fastsb.nn import row_tensors
from fastsb.training._read_ahead import Group
from fastsb.training._row_hashes import Hashes, hash_rows

# Batches are not mixed if they explain more than this share of some feature's variance.
_MAX_INTRACLASS_CORRELATION = 0.2
_FALSE_ALARM_RATE = 1e-6


class Survey(NamedTuple):
    """A description of the rows in the first batches of a pass.

    Attributes:
        input_hashes, target_hashes: A hash for each row, in the order of the pass.
        batch_sizes: The number of rows in each batch.
        is_mixed: Whether each batch looks like a random sample of the rows.
    """

    input_hashes: Hashes
    target_hashes: Hashes
    batch_sizes: list[int]
    is_mixed: bool


class _VarianceAnalysis:
    """A one-way analysis of variance for each feature, with the batches as its groups."""

    def __init__(self) -> None:
        self._rows = self._batches = 0
        self._fewest_rows = math.inf
        self._mean = self._between = self._within = np.zeros(1)

    def add(self, features: NDArray[np.float64]) -> None:
        """Add a batch, whose `features` have the shape (rows, features)."""
        rows, mean = len(features), features.mean(0)
        if 2 * rows * self._batches < self._rows:
            return  # One outlier would set such a small batch apart from the others.
        self._fewest_rows = min(self._fewest_rows, rows)
        self._rows, self._batches = self._rows + rows, self._batches + 1
        shift, weight = mean - self._mean, rows / self._rows
        self._mean = self._mean + weight * shift
        self._between = self._between + rows * (1 - weight) * shift**2
        self._within = self._within + ((features - mean) ** 2).sum(0)

    def batches_differ(self) -> bool:
        if not (freedom := self._batches - 1) or self._rows == self._batches:
            return False
        total = self._between + self._within
        varying = total > 1e-12 * self._rows * self._mean**2
        explained = (self._between[varying] / total[varying]).max(initial=0.0)
        # Among random batches the statistic is about chi-squared. This is the bound on its tail
        # of Laurent and Massart (2000).
        log_odds = np.log(len(total) / _FALSE_ALARM_RATE)
        bound = freedom + 2 * np.sqrt(freedom * log_odds) + 2 * log_odds
        by_chance = freedom / (self._rows - 1)
        correlation = (explained - by_chance) / (1 - by_chance)
        # Two outliers that meet in a batch of n rows explain 2 / n of a sparse feature's variance.
        is_large = correlation > max(_MAX_INTRACLASS_CORRELATION, min(2 / self._fewest_rows, 0.9))
        return bool(is_large and explained * (self._rows - 1) > bound)


def survey(groups: Iterable[Group]) -> Survey:
    input_hashes, target_hashes, batch_sizes = [], [], []
    # Axis 1 holds the features or the channels. Where it holds a length that varies, only batches
    # of the same length are compared.
    analyses = defaultdict[tuple[int, int], _VarianceAnalysis](_VarianceAnalysis)
    for pair, sizes in groups:
        batch_sizes += sizes
        input_hashes.append(hash_rows(pair[0]))
        target_hashes.append(hash_rows(pair[1]))
        for index, tensor in enumerate(filter(lambda t: t.numel(), row_tensors(pair))):
            values = at_least_float32(tensor) if tensor.is_floating_point() else tensor.double()
            features = values[..., None, None].flatten(2).mean(2).cpu().double()
            for batch in np.split(features.nan_to_num(0, 0, 0).numpy(), np.cumsum(sizes)[:-1]):
                analyses[index, features.shape[1]].add(batch)
    return Survey(
        np.concatenate(input_hashes),
        np.concatenate(target_hashes),
        batch_sizes,
        is_mixed=not any(analysis.batches_differ() for analysis in analyses.values()),
    )
