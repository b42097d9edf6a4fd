"""Tells how good a model is: by its error, and by how far its other outputs have moved."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import nn

from fastsb import _checks
from fastsb.compression._other_outputs import drift, other_outputs
from fastsb.nn import Inputs, call, take_rows
from fastsb.training import LabelledRows, Score

Metric = Callable[[nn.Module, Inputs], float]
_DRIFT_BATCHES = 4


class Judge:
    """Scores a smaller model against the original.

    Args:
        original: The model as its user had it.
        x: A batch of inputs, if there is one.
        rows: The labelled rows that give the error, unless there is a metric.
        metric: A function that maps a model to its error.
        watches_others: Whether the outputs that neither of them scores are to be measured.
    """

    def __init__(
        self,
        original: nn.Module,
        x: Inputs,
        rows: LabelledRows | None,
        metric: Callable[[nn.Module], float] | None = None,
        *,
        watches_others: bool = True,
    ) -> None:
        self._original, self._x, self._rows, self._metric = original, x, rows, metric
        self.error_name = "metric" if metric else rows.likelihood._error_name if rows else None
        self.original_score = self.score(original)
        if self.original_score is not None and not math.isfinite(self.original_score.error):
            raise ValueError("the model's outputs must be finite, and are not; train it again")
        with torch.no_grad():
            self.has_other_outputs = (
                watches_others
                and x is not None
                and bool(other_outputs(call(original, take_rows(x, slice(2)))))
            )

    def score(self, model: nn.Module) -> Score | None:
        if self._metric is None:
            return self._rows.score(model) if self._rows else None
        with torch.no_grad():
            result = self._metric(model)
        model.eval()
        result = (
            result.item() if isinstance(result, torch.Tensor) and result.numel() == 1 else result
        )
        if isinstance(result, float) and not math.isfinite(result):
            return Score(math.inf, math.inf, None)
        error = _checks.number("the result of metric", result)
        return Score(error, error, None)

    def error(self, model: nn.Module) -> float:
        return 0.0 if (score := self.score(model)) is None else score.error

    def allowance(self, budget: float, error: float) -> float:
        """Return how much the error may rise.

        For an RMSE the budget is a share of the error, since that has the targets' units.
        """
        return budget * error if self.error_name == "RMSE" else budget

    def _batches(self) -> Iterator[Inputs]:
        batches = (x for x, _ in self._rows.batches()) if self._rows else iter([self._x])
        return itertools.islice(batches, _DRIFT_BATCHES)

    def drift(self, model: nn.Module) -> float:
        return drift(model, self._original, self._batches()) if self.has_other_outputs else 0.0
