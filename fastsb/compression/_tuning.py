"""Fine-tunes a pruned model, on its labels and on what the original predicts."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb._structure import weights_of
from fastsb.compression._other_outputs import drift_loss, other_outputs
from fastsb.nn import Inputs, call, count_rows, main_output, row_outputs, take_rows
from fastsb.training import (
    IGNORED,
    CategoricalLikelihood,
    GaussianLikelihood,
    LabelledRows,
    Likelihood,
    fit,
    note_likelihood,
)

_TEMPERATURE, _SOFT_SHARE = 4.0, 0.9
_MOST_KEPT_VALUES = 1 << 26  # More of the teacher's outputs are computed anew in each step.


class Tuning(NamedTuple):
    """`options` are those of `fit`."""

    rows: LabelledRows
    options: Mapping[str, Inputs]
    input_dropout: float = 0.0


def _teacher_outputs(teacher: nn.Module, x: Inputs) -> list[Tensor]:
    with torch.no_grad():
        output = call(teacher, x)
    return [main_output(output), *other_outputs(output)]


class _WithTeacher(nn.Module):
    """Returns the student's outputs, and the teacher's unless those are given with the inputs."""

    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        super().__init__()
        self.student, self._teacher = student, (teacher,)  # A tuple keeps it from being trained.

    def forward(self, *args: Inputs, **kwargs: Inputs) -> tuple[Inputs, list[Tensor]]:
        x, taught = kwargs.pop("fastsb_inputs", None), kwargs.pop("fastsb_taught", None)
        x = (kwargs or args) if x is None else x
        taught = _teacher_outputs(self._teacher[0], x) if taught is None else taught
        return row_outputs(call(self.student, x)), taught


class _Distillation(Likelihood):
    """Holds the other outputs to the teacher's. With `distils`, a classifier also learns from the
    teacher's probabilities (Hinton, Vinyals and Dean 2015)."""

    def __init__(self, likelihood: Likelihood, distils: bool) -> None:
        super().__init__()
        self.likelihood, self._distils = likelihood, distils

    def _targets(self, name: str, y: Inputs, draws: Inputs) -> Inputs:
        return self.likelihood._targets(name, y, self.likelihood._select(draws[0]))

    def log_prob(self, outputs: tuple[Inputs, list[Tensor]], y: Inputs) -> Tensor:
        (student_output, (taught, *others)), likelihood = outputs, self.likelihood
        result = likelihood.log_prob(likelihood._select(student_output), y)
        if self._distils and isinstance(likelihood, CategoricalLikelihood):
            logits, taught = (
                likelihood._logits(t[None])[0] / _TEMPERATURE
                for t in (main_output(student_output), taught)
            )
            soft = (taught.softmax(-1) * F.log_softmax(logits, -1)).sum(-1) * (y != IGNORED)
            result = _SOFT_SHARE * _TEMPERATURE**2 * soft + (1 - _SOFT_SHARE) * result
        result = result.reshape(len(result), -1).sum(1)
        return result - sum(map(drift_loss, other_outputs(student_output), others))


def _with_taught_outputs(rows: LabelledRows, teacher: nn.Module) -> tuple[Inputs, ...]:
    """Return the data for `fit`, with the teacher's outputs if there is room for them."""
    if len(rows.data) == 1:
        return rows.data
    x, y = rows.data
    per_row = sum(t.numel() for t in _teacher_outputs(teacher, take_rows(x, slice(2)))) / 2
    if per_row * count_rows(x) > _MOST_KEPT_VALUES:
        return rows.data
    parts = [_teacher_outputs(teacher, batch) for batch, _ in rows.batches()]
    if any(t.shape[1:] != first.shape[1:] for t, first in zip(parts[-1], parts[0], strict=True)):
        return rows.data
    return {"fastsb_inputs": x, "fastsb_taught": [*map(torch.cat, zip(*parts, strict=True))]}, y


def fine_tuned(
    model: nn.Module, tuning: Tuning, teacher: nn.Module | None = None, *, distils: bool = False
) -> nn.Module:
    """Return a copy, trained with its pruned weights held at zero."""
    rows, learns = tuning.rows, [p.requires_grad for p in model.parameters()]
    likelihood, data = copy.deepcopy(rows.likelihood), rows.data
    if type(likelihood) is GaussianLikelihood and likelihood.outputs is None:
        likelihood = GaussianLikelihood(max(rows.score(model).error, 1e-6))
    trained = model = copy.deepcopy(model).requires_grad_().train()
    sparse = (weight for weight in weights_of(model) if not weight.all())
    hooks = [weight.register_hook((weight != 0).mul) for weight in sparse]
    if tuning.input_dropout:
        trained = nn.Sequential(nn.Dropout(tuning.input_dropout), model)
    if teacher is not None:
        trained, data = _WithTeacher(trained, teacher), _with_taught_outputs(rows, teacher)
        likelihood = _Distillation(likelihood, distils)
    fit(
        trained,
        likelihood,
        *data,
        num_samples=1,
        distributed=False,
        depth_search=False,
        **tuning.options,
    )
    note_likelihood(model, rows.likelihood)
    for hook in hooks:
        hook.remove()
    for parameter, did_learn in zip(model.parameters(), learns, strict=True):
        parameter.requires_grad_(did_learn)
    return model
