"""A model's error on labelled rows, by its likelihood. Arrays and loaders are read in batches."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._metrics import calibration_gaps
from fastsb.nn import (
    Inputs,
    call,
    count_rows,
    main_output,
    map_rows,
    row_outputs,
    row_tensors,
    take_rows,
)
from fastsb.training._classification import CategoricalLikelihood
from fastsb.training._data import as_inputs, as_tensor
from fastsb.training._likelihood import Likelihood
from fastsb.training._positions import IGNORED
from fastsb.training._probabilities import returns_probabilities
from fastsb.training._reader import Reader, is_dataset
from fastsb.training._regression import GaussianLikelihood
from fastsb.training._row_hashes import Pair
from fastsb.training._sources import PairChecker
from fastsb.training._trained_with import likelihood_name, noted_likelihood

Forward = Callable[..., object]
_ROWS_TO_JUDGE = 256


class UnknownTaskError(ValueError):
    """Nothing says how a model's outputs are to be scored."""


class Score(NamedTuple):
    """Scores are ordered by their error, and then by their loss."""

    error: float
    loss: float
    ece: float | None


class _OfProbabilities(CategoricalLikelihood):
    """Scores a model that ends in a softmax."""

    def _takes_logits(self) -> bool:
        return False

    def _logits(self, outputs: Tensor) -> Tensor:
        return super()._logits(outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log())


def _are_values(outputs: Tensor, y: Tensor) -> bool:
    """Return whether the outputs are plainly in the units of y, and no logits or logarithms."""
    if bool(((y < 0) & (y != IGNORED)).any()) and not torch.equal(y.abs(), torch.ones_like(y)):
        return True
    rivals = y.mean(), outputs.sigmoid(), outputs.exp()
    return all((outputs - y).square().mean() < (rival - y).square().mean() for rival in rivals)


def _certain_likelihood(name: str, outputs: Tensor, y: Tensor) -> Likelihood:
    """Return the only one of fastsb's likelihoods that suits these outputs and targets."""
    y, shape = y.to(outputs.device), outputs.shape
    if shape in (y.shape, (*y.shape, 1)):
        if y.is_floating_point() and _are_values(outputs.view(y.shape).double(), y.double()):
            return GaussianLikelihood()
    elif len(shape) > 1 and bool((y == y.long()).all()):
        labels = y.shape[:1] if y.shape[1:] == (1,) and len(shape) == 2 else y.shape
        if labels in (shape[:-1], shape[:1] + shape[2:]):
            return CategoricalLikelihood()
    raise UnknownTaskError(
        f"the task must be known, and outputs of shape {tuple(shape)} with {name} y of shape "
        f"{tuple(y.shape)} and {y.dtype} do not settle it; pass likelihood=, such as "
        "BernoulliLikelihood() for one logit or GaussianLikelihood() for a regression, or metric="
    )


class _InputChecker(PairChecker):
    """Leaves the targets as they are, since their meaning is not yet known."""

    def __call__(self, x: Inputs, y: Inputs, *, may_share: bool = False) -> Pair:
        return as_inputs(f"{self.prefix}x", x, self.model, may_share=may_share), y


def first_batch(name: str, data: Inputs, model: nn.Module, rows: int) -> Pair:
    """Return the checked inputs and the unchecked targets of a loader's batch, or of some rows."""
    check = _InputChecker(model, Likelihood(), f"{name} ")
    if is_dataset(data):
        return next(Reader(data, check, rows).read())
    _checks.xy_pair(name, data)
    x, y = check(*data)
    if not isinstance(y, dict | tuple):
        y = as_tensor(f"{name} y", y)
    if not count_rows(x) or (isinstance(y, Tensor) and len(y) != count_rows(x)):
        raise ValueError(
            f"{name} x and y must have the same number of rows, at least 1; got {count_rows(x)} "
            f"and {len(y)}"
        )
    return take_rows(x, slice(rows)), y[:rows] if isinstance(y, Tensor) else y


def checked_outputs(name: str, model: Forward, x: Inputs) -> object:
    try:
        with torch.no_grad():
            return call(model, x)
    except (RuntimeError, IndexError) as error:
        shapes = ", ".join(str(tuple(t.shape)) for t in row_tensors(x))
        raise ValueError(f"{name} of shape {shapes} does not fit the model ({error})") from error


def _likelihood_for(
    name: str, data: Inputs, model: nn.Module, given: Likelihood | None, rows: int
) -> Likelihood:
    x, y = first_batch(name, data, model, min(rows, _ROWS_TO_JUDGE))
    outputs = checked_outputs(f"{name} x", model, x)
    likelihood = copy.deepcopy(given if given is not None else noted_likelihood(model))
    if likelihood is None and (trained_with := likelihood_name(model)):
        raise UnknownTaskError(
            f"the model was trained with a {trained_with}; pass that as likelihood="
        )
    if likelihood is None:
        _checks.floating("the model's output", main_output(outputs))
        likelihood = _certain_likelihood(name, main_output(outputs), as_tensor(f"{name} y", y))
    if type(likelihood) is CategoricalLikelihood and returns_probabilities(
        model, x, main_output(outputs)
    ):
        likelihood = _OfProbabilities(class_dim=likelihood.class_dim)
    return likelihood.to(row_tensors(x)[0].device)


class LabelledRows:
    """Checked inputs and targets for a model that is in eval().

    Args:
        name: What the user calls the data.
        data: A pair (x, y), a Dataset or a DataLoader.
        likelihood: By default it is the one that `fit` trained the model with, or else the only
            one that suits the data. If there is none, that raises UnknownTaskError.

    Attributes:
        data: The arguments that `fit` takes for these rows.
    """

    def __init__(
        self,
        name: str,
        data: Inputs,
        model: nn.Module,
        likelihood: Likelihood | None = None,
        batch_size: int = 256,
    ) -> None:
        self.likelihood = _likelihood_for(name, data, model, likelihood, batch_size)
        check, self._batch_size = PairChecker(model, self.likelihood, f"{name} "), batch_size
        self._reader = Reader(data, check, batch_size) if is_dataset(data) else None
        self.data: tuple[Inputs, ...] = (data,) if self._reader else check(*data)

    def batches(self) -> Iterator[Pair]:
        if self._reader:
            yield from self._reader.read()
            return
        for start in range(0, count_rows(self.data[0]), self._batch_size):
            x, y = (take_rows(part, slice(start, start + self._batch_size)) for part in self.data)
            yield x, y

    @torch.no_grad()
    def score(self, model: Forward) -> Score:
        likelihood, gaps = self.likelihood, list[Tensor]()
        errors = losses = 0.0
        positions = rows = 0
        for x, y in self.batches():
            outputs = row_outputs(call(model, x))
            draws = map_rows(lambda t, y=y: t[None].to(row_tensors(y)[0].device), outputs)
            row_errors, confidence = likelihood._prediction_errors(draws, y)
            errors, positions = (
                errors + float(row_errors.double().sum()),
                positions + row_errors.numel(),
            )
            losses += float(likelihood(draws, y)) * count_rows(x)
            rows += count_rows(x)
            if not math.isfinite(errors + losses):
                return Score(math.inf, math.inf, None)
            if confidence is not None:
                gaps.append(
                    calibration_gaps(confidence.cpu().double(), 1 - row_errors.cpu().double())
                )
        error, count = errors / max(positions, 1), max(positions, 1)
        ece = float(torch.stack(gaps).sum(0).abs().sum()) / count if gaps else None
        return Score(
            math.sqrt(error) if likelihood._error_name == "RMSE" else error, losses / rows, ece
        )
