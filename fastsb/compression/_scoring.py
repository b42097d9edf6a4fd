"""A model's error on held-out rows, and its latency."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._metrics import class_scores
from fastsb.nn import (
    Inputs,
    call,
    count_rows,
    main_output,
    map_rows,
    row_tensors,
    split_rows,
    take_rows,
)
from fastsb.training import (
    CategoricalLikelihood,
    GaussianLikelihood,
    Likelihood,
    as_inputs,
    as_tensor,
    returns_probabilities,
)

Forward = Callable[..., Any]
LATENCY_ROWS = (1, 256)
_CHUNK, _TOLERANCE = 256, 1e-3
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 15, 0.1


class Score(NamedTuple):
    """Ordered by error, and then by loss."""

    error: float  # the share of wrong classes, or the RMSE
    loss: float
    ece: float | None


def predictions(model: Forward, x: Inputs) -> Tensor:
    return main_output(call(model, x))


def repeat_rows(x: Inputs, rows: int) -> Inputs:
    """Return so many rows on the CPU, starting over where `x` has fewer."""
    repeated = take_rows(x, torch.arange(rows) % count_rows(x))
    return map_rows(lambda tensor: tensor.cpu().contiguous(), repeated)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


class _ProbabilityLikelihood(CategoricalLikelihood):
    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return super().log_prob(_log(outputs), y)


class LabelledRows:
    """Checked inputs and targets for `model`, which is in eval(). Its outputs decide the task."""

    def __init__(self, name: str, pair: Any, model: nn.Module) -> None:
        _checks.xy_pair(name, pair)
        self.x, y = as_inputs(f"{name} x", pair[0], model), as_tensor(f"{name} y", pair[1])
        if len(y) != (rows := count_rows(self.x)) or len(y) == 0:
            raise ValueError(
                f"{name} x and y must have the same number of rows, at least 1; got {rows} "
                f"and {len(y)}"
            )
        try:
            with torch.no_grad():
                out = predictions(model, take_rows(self.x, slice(2)))
        except RuntimeError as error:
            shapes = ", ".join(str(tuple(t.shape)) for t in row_tensors(self.x))
            raise ValueError(
                f"{name} x of shape {shapes} does not fit the model ({error})"
            ) from error
        _checks.floating("the model's output", out)
        self.classes = out.shape[1:] not in ((1,), y.shape[1:])
        if not self.classes and not y.is_floating_point():
            raise TypeError(
                f"{name} y must be floating-point for a regression, got {y.dtype}; convert it, or "
                "give a classifier one output for each class"
            )
        self._are_probabilities = self.classes and returns_probabilities(model, self.x, out)
        self.y = self.likelihood(1.0)._targets(f"{name} y", y, out[None])

    def likelihood(self, rmse: float) -> Likelihood:
        if self._are_probabilities:
            return _ProbabilityLikelihood()
        return CategoricalLikelihood() if self.classes else GaussianLikelihood(max(rmse, 1e-6))

    def unsquashed(self, outputs: Tensor) -> Tensor:
        """Return the logits of a model that ends in a softmax, and other outputs as they are."""
        return _log(outputs) if self._are_probabilities else outputs

    @torch.no_grad()
    def outputs(self, model: Forward) -> Tensor:
        parts = [predictions(model, x) for x in split_rows(self.x, _CHUNK)]
        return self.unsquashed(torch.cat(parts).to(self.y.device))

    def score(self, model: Forward) -> Score:
        out = self.outputs(model)
        if not bool(out.isfinite().all()):
            return Score(math.inf, math.inf, None)
        if self.classes:
            error, log_likelihood, ece = class_scores(out.log_softmax(1).cpu(), self.y.cpu())
            return Score(error, -log_likelihood, ece)
        rmse = float((out - self.y).double().square().mean().sqrt())
        return Score(rmse, rmse, None)


def disagreement(got: Tensor, expected: Tensor) -> float | None:
    """The median row's largest difference, if it is more than rounding explains.

    Rounding may change the winner of a close competition in any one row.
    """
    if got.shape != expected.shape:
        return math.inf
    got, expected = got.double(), expected.double()
    gap = float((got - expected).abs().reshape(len(got), -1).amax(1).median())
    return None if gap <= _TOLERANCE * float(expected.abs().max()) else gap


@torch.no_grad()
def latencies(models: Sequence[Forward], x: Inputs) -> list[dict[int, float]]:
    """Each model's median milliseconds for each batch size. They take turns, so that all see the
    same drift of the machine, and each timed call follows an untimed one."""
    results: list[dict[int, float]] = [{} for _ in models]
    for rows in LATENCY_ROWS:
        batch = repeat_rows(x, rows)
        seconds: list[list[float]] = [[] for _ in models]
        for done in range(1, _MOST_ROUNDS + 1):
            for model, own in zip(models, seconds, strict=True):
                call(model, batch)
                start = time.perf_counter()
                call(model, batch)
                own.append(time.perf_counter() - start)
            if done >= _LEAST_ROUNDS and 2 * sum(map(sum, seconds)) > _SECONDS:
                break
        for result, own in zip(results, seconds, strict=True):
            result[rows] = 1e3 * statistics.median(own)
    return results
