"""The sticks of an adaptive network, noted as it trains."""

from typing import Any

import torch
from torch import Tensor

from fastsb.experiments.studies.fitting import Fitted, RunConfig, TrainingSet, train
from fastsb.training import count_batches

_POINTS = 30


def train_traced(
    train_set: TrainingSet, config: RunConfig, seed: int, **options: Any
) -> tuple[Fitted, list[tuple[float, Tensor]]]:
    """`train`, with the share of the run and the sticks' a and b, (2, K), at even steps.

    The notes are buffers of the model, so that a checkpoint holds them too.
    """
    model: Any = train_set.network(config, seed)
    sticks, fit = model.stack.sticks, config["fit"]
    steps = fit["epochs"] * count_batches(len(train_set.x), fit["batch_size"])
    taken, noted_at = train_set.y.new_zeros(1 + 1 + _POINTS, dtype=torch.int64).split(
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
        fitted = train(train_set, config, seed, model, **options)
    for name in buffers:
        delattr(model, name)
    notes = zip(noted_at.tolist(), values, strict=True)
    return fitted, [(step / steps, ab) for step, ab in notes if step]
