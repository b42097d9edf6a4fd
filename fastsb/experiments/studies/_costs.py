"""Supplement E.5: what a trained image network costs to train further, and to predict with."""

import copy
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from fastsb.experiments._eager import conv_batched
from fastsb.experiments._eager_images import EagerImageTrainer, predict_images
from fastsb.experiments.studies.fitting import Fitted, RunConfig, TrainingSet, train

BATCH, _STEPS = 256, 8
_LAYOUTS = torch.channels_last, torch.contiguous_format


def timed(device: str, work: Callable[[], Any]) -> tuple[Any, float]:
    """The result and its seconds. On a CPU they are the process's own, which other jobs' use of
    the cores does not add to."""

    def clock() -> float:
        if device == "cpu":
            return time.process_time()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    start = clock()
    return work(), clock() - start


def _first(train_set: TrainingSet, steps: int) -> TrainingSet:
    part = copy.copy(train_set)
    part.x, part.y = train_set.x[: steps * BATCH], train_set.y[: steps * BATCH]
    return part


def epoch_seconds(fitted: Fitted, config: RunConfig) -> float:
    """From a few steps of a copy of the model, after one that warms up."""
    train_set, model = fitted.train_set, copy.deepcopy(fitted.model)
    options: dict[str, Any] = {"epochs": 1, "batch_size": BATCH, "patience": None}
    train(_first(train_set, 1), config, 0, model, **options)
    part = _first(train_set, _STEPS)
    _, seconds = timed(train_set.device, lambda: train(part, config, 0, model, **options))
    return seconds * len(train_set.y) / len(part.y)


def eager_seconds(
    fitted: Fitted, config: RunConfig, test_rows: int, samples: int
) -> dict[str, float]:
    """Of the adaptive network in plain PyTorch, in whichever form is quickest on one batch."""
    train_set, model, fit = fitted.train_set, fitted.model, config["fit"]
    part = _first(train_set, _STEPS)
    batches = [*zip(part.x.split(BATCH), part.y.split(BATCH), strict=True)]

    def per_row(forms: list[Any]) -> float:
        def run(form: Callable[..., Any], count: int) -> float:
            torch.manual_seed(0)  # every form meets the same structures
            return timed(train_set.device, lambda: [form(*batch) for batch in batches[:count]])[1]

        best = min(forms, key=lambda form: min(run(form, 1), run(form, 1)))
        return run(best, _STEPS) / len(part.y)

    def predict(layout: torch.memory_format, x: torch.Tensor, _: torch.Tensor) -> None:
        predict_images(model, x, masks, layout)

    torch.manual_seed(0)
    masks = model.stack.sticks(samples)
    options = {"rows": len(train_set.y), "num_samples": fit["num_samples"], "lr": fit["lr"]}
    forms = itertools.product((None, conv_batched), _LAYOUTS)
    steps = [EagerImageTrainer(model, stack=s, layout=each, **options).step for s, each in forms]
    predictions = [functools.partial(predict, each) for each in _LAYOUTS]
    return {
        "epoch_seconds": per_row(steps) * len(train_set.y),
        "prediction_seconds": per_row(predictions) * test_rows,
    }
