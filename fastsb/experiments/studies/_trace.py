"""The sticks of an adaptive network, noted as it trains."""

from typing import Any

import torch
from torch import Tensor

from fastsb.experiments.studies._fitting import Fitted, Problem, Recipe, train
from fastsb.training._data import count_batches

_POINTS = 30


def train_traced(
    problem: Problem, recipe: Recipe, seed: int, **options: Any
) -> tuple[Fitted, list[tuple[float, Tensor]]]:
    """`train`, with the share of the run and the sticks' a and b, (2, K), at even steps.

    The notes are buffers of the model, so that a checkpoint holds them too.
    """
    model: Any = problem.network(recipe, seed)
    sticks, fit = model.stack.sticks, recipe["fit"]
    steps = fit["epochs"] * count_batches(len(problem.x), fit["batch_size"])
    taken, noted_at = problem.y.new_zeros(1 + 1 + _POINTS, dtype=torch.int64).split(
        [1, 1 + _POINTS]
    )
    values = sticks.log_a.new_zeros(1 + _POINTS, 2, len(sticks.log_a))
    buffers = {"taken": taken, "noted_at": noted_at, "noted": values}
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)

    def note(*_: Any) -> None:
        if model.training:
            step, count = int(taken.add_(1)), int(noted_at.count_nonzero())
            if step * _POINTS >= count * steps:
                noted_at[count], values[count] = step, torch.stack(sticks.concentrations()).detach()

    with model.register_forward_pre_hook(note):
        fitted = train(problem, recipe, seed, model, **options)
    for name in buffers:
        delattr(model, name)
    notes = zip(noted_at.tolist(), values, strict=True)
    return fitted, [(step / steps, ab) for step, ab in notes if step]
