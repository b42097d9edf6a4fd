"""The rows that `fit` scores after each epoch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import Inputs, count_rows
from fastsb.training._expectation import predictive
from fastsb.training._held_out import first_rows
from fastsb.training._likelihood import Likelihood
from fastsb.training._reader import Reader, is_dataset
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair, RecordedPasses
from fastsb.training._sources import PairChecker, array_identity
from fastsb.training._threads import LayerSizes

_SAMPLES = 16


class Validation:
    """The user's validation rows, given as (x, y), a Dataset or a DataLoader.

    Attributes:
        reader: The reader of the batches, or None for arrays. With a reader, each process may have
            rows of its own.
        identity, passes: A checkpoint knows arrays by the first, and a loader by the second.
    """

    def __init__(self, data: Inputs, check: PairChecker, batch_size: int, records: bool) -> None:
        self.reader = Reader(data, check, batch_size) if is_dataset(data) else None
        self.identity: list[Tensor] = []
        self.passes: dict[str, RecordedPasses] = {}
        if self.reader:
            next(self.reader.read())  # A loader of the wrong kind fails now, not after an epoch.
            self.passes["validation"] = RecordedPasses(
                self.reader.read, records=records, in_order=self.reader.in_order
            )
        else:
            _checks.xy_pair("validation", data)
            self._pair = check(*data, may_share=True)
            self.identity = array_identity(self._pair, check.draws)

    def read(self) -> Iterator[Pair]:
        return self.passes["validation"].read() if self.reader else iter([self._pair])

    def first_rows(self, count: int) -> list[Pair]:
        return first_rows(self.read(), count)[0]

    def score(
        self, model: nn.Module, likelihood: Likelihood, seed: int, replicas: Replicas
    ) -> float:
        """Return the validation loss.

        It is the same in every process, so that all stop at the same epoch.
        """
        torch.clear_autocast_cache()
        total, rows, layer_sizes = 0.0, 0, LayerSizes(model)
        for x, y in self.read():
            with layer_sizes.threads_for(x):
                predicted = predictive(model, likelihood, x, _SAMPLES, seed)
            total, rows = total - float(predicted.log_prob(y).sum()), rows + count_rows(x)
        sums = replicas.all_gather((total, rows))[: None if self.reader else 1]
        return sum(total for total, _ in sums) / sum(rows for _, rows in sums)
