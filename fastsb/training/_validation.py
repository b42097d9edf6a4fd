"""The rows that `fit` scores after each epoch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks
from fastsb.nn import count_rows, row_tensors
from fastsb.training._expectation import predictive
from fastsb.training._loaders import Reader, is_dataset, steady_parts
from fastsb.training._run import Run
from fastsb.training._sources import Pair, PairChecker, array_identity

_SAMPLES = 16


class Validation:
    """From (x, y), a Dataset or a DataLoader."""

    def __init__(self, data: Any, check: PairChecker, batch_size: int) -> None:
        self.batches: Iterable[Pair]
        self.identity: list[Tensor]
        if is_dataset(data):
            self.batches = Reader(data, check, batch_size)
            first, again = (next(iter(self.batches)) for _ in range(2))
            self.identity = row_tensors(steady_parts(first, again))
        else:
            _checks.xy_pair("validation", data)
            self.batches = [pair := check(*data)]
            self.identity = array_identity(pair, check.draws)

    @property
    def is_loaded(self) -> bool:
        """Each process may then have rows of its own."""
        return isinstance(self.batches, Reader)

    def score(self, run: Run) -> float:
        """The same in every process, so that all stop at the same epoch."""
        torch.clear_autocast_cache()
        total, rows = 0.0, 0
        for x, y in self.batches:
            predicted = predictive(run.model, run.likelihood, x, _SAMPLES, run.seed)
            total, rows = total - float(predicted.log_prob(y).sum()), rows + count_rows(x)
        each = run.replicas.all_gather((total, rows))[: None if self.is_loaded else 1]
        return sum(total for total, _ in each) / sum(rows for _, rows in each)
