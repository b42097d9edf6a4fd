"""Trains a pruned model to give the original's outputs and hidden states."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fastsb.compression._calibrated._distance import row_distances, variance
from fastsb.compression._calibrated._padding import masks_of
from fastsb.compression._calibrated._rows import Batches
from fastsb.nn import Inputs, call, count_rows, split_rows
from fastsb.training import Likelihood, fit

# This is the weight of all the hidden states together, relative to the outputs.
_STATES_WEIGHT = 1.0


class HiddenState(NamedTuple):
    """The output of a block, by its paths in the two models, and the channels that are left."""

    original: str
    pruned: str
    dim: int
    kept: Tensor | None


def _outputs_with_states(
    model: nn.Module, x: Inputs, paths: Sequence[str]
) -> tuple[object, list[Tensor]]:
    states = dict[nn.Module, Tensor]()

    def note(block: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> None:
        states[block] = (output[0] if isinstance(output, tuple) else output).clone()

    with ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(model.get_submodule(path).register_forward_hook(note))
        output = call(model, x)
    return output, [states[model.get_submodule(path)] for path in paths]


class _Pupil(nn.Module):
    """Returns each row's distance from the teacher. The student has no dropout, as the teacher has
    none, and keeps its batch norms' statistics."""

    def __init__(
        self, student: nn.Module, teacher: nn.Module, states: Sequence[HiddenState]
    ) -> None:
        super().__init__()
        self.student, self._teacher, self._states = student, (teacher,), states

    def forward(self, fastsb_inputs: Inputs) -> Tensor:
        x, (teacher,), states = fastsb_inputs, self._teacher, self._states
        with torch.no_grad():
            expected, taught = _outputs_with_states(teacher, x, [s.original for s in states])
        got, student_states = _outputs_with_states(
            self.student.eval(), x, [s.pruned for s in states]
        )
        losses, masks = row_distances(teacher, x, got, expected), masks_of(teacher, x).values()
        for state, ours, theirs in zip(states, student_states, taught, strict=True):
            if state.kept is not None:
                theirs = theirs.index_select(
                    state.dim, state.kept.nonzero()[:, 0].to(theirs.device)
                )
            if ours.shape != theirs.shape:
                continue
            real = next((m[..., None] for m in masks if m.shape == theirs.shape[:-1]), None)
            counts = (theirs.isfinite() if real is None else real).expand(theirs.shape)
            squares = torch.where(counts, ours - theirs, 0).square().sum() / counts.sum()
            losses = losses + _STATES_WEIGHT / len(states) * squares / variance(theirs, counts)
        return losses


class _Distance(Likelihood):
    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -outputs


class _Steps(Dataset[tuple[Inputs, Tensor]]):
    """The calibration batches, cut to the size of a step."""

    def __init__(self, batches: Batches, size: int) -> None:
        self._batches = batches
        counts = [-(-rows // size) for rows in batches.sizes]
        self._parts = [(b, part, count) for b, count in enumerate(counts) for part in range(count)]

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> tuple[Inputs, Tensor]:
        batch, part, count = self._parts[index]
        parts = split_rows(self._batches[batch], -(-self._batches.sizes[batch] // count))
        x = parts[part % len(parts)]
        return {"fastsb_inputs": x}, torch.zeros(count_rows(x))


def distilled(
    model: nn.Module,
    original: nn.Module,
    states: Sequence[HiddenState],
    batches: Batches,
    options: Mapping[str, Inputs],
    batch_size: int,
) -> nn.Module:
    """Return a trained copy. The options are those of `fit`."""
    learns, model = [p.requires_grad for p in model.parameters()], copy.deepcopy(model)
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    for parameter in model.parameters():  # Few of a table's rows are seen, and none needs repair.
        parameter.requires_grad_(parameter not in tables)
    loader = DataLoader(_Steps(batches, batch_size), batch_size=None, shuffle=True)
    pupil, rows = _Pupil(model, original, states), sum(batches.sizes)
    fit(
        pupil,
        _Distance(),
        loader,
        dataset_size=rows,
        weight_decay=0.0,
        num_samples=1,
        distributed=False,
        depth_search=False,
        **options,
    )
    for parameter, did_learn in zip(model.parameters(), learns, strict=True):
        parameter.requires_grad_(did_learn)
    return model.eval()
