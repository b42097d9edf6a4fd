"""Supplement C.4: five tasks made from MNIST, learned one after another with one head."""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fastsb._types import JsonObject, Options
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import WITH_DEFAULTS
from fastsb.experiments.studies._data import DIGITS, ImageSet, load_images
from fastsb.experiments.studies.fitting import (
    RunConfig,
    default_training,
    hold_out,
    train,
    with_overrides,
)
from fastsb.models import DROPOUTS

TASKS, KINDS, PLAIN = 5, ("permuted", "rotated"), "no_dropout"
_SAMPLES, _DECAY = 10, 0.25
# Each plan has the images, the seeds, a task's epochs, the batch size, the width and the dropout
# rates.
_PLANS = {
    "quick": (DIGITS, 2, 1, 64, 8, [0.2, 0.3]),
    "cpu": ("mnist", 2, 5, 64, 100, [0.2, 0.3, 0.4, 0.5, 0.6]),
    "long": ("mnist", 10, 5, 16, 100, [0.2, 0.3, 0.4, 0.5, 0.6]),
    "paper": ("mnist", 10, 5, 16, 100, [0.2, 0.3, 0.4, 0.5, 0.6]),
}
# The follow-up and fastsb's defaults decide no verdict, so they get fewer seeds.
_SIDE_SEEDS = {"long": 3}
WITH_AUTHORS_STICKS = ("long", "paper")  # These presets learn the sticks as the authors' code does.


def as_task(images: np.ndarray, kind: str, task: int, seed: int) -> np.ndarray:
    """Return the task's images as rows of pixels.

    Task 0 leaves them unchanged, and the last rotation is by 180°.
    """
    if task and kind == "rotated":
        angle = math.pi * task / (TASKS - 1)
        cos, sin = math.cos(angle), math.sin(angle)
        turn, x = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]]), torch.tensor(images).float()
        grid = F.affine_grid(turn, [1, *x.shape[1:]], align_corners=False)
        turned = F.grid_sample(x.transpose(0, 1), grid, align_corners=False)
        images = turned.transpose(0, 1).round().byte().numpy()
    rows = images.reshape(len(images), -1)
    if task and kind == "permuted":
        return rows.take(np.random.default_rng([seed, task]).permutation(rows.shape[1]), 1)
    return rows


def summarise(accuracy: list[list[float]]) -> dict[str, float]:
    """Return the average accuracy and the forgetting.

    `accuracy[t][i]` is the accuracy on task i after task t, for i ≤ t.
    """
    final = accuracy[-1]
    drops = [max(row[i] for row in accuracy[i:]) - final[i] for i in range(len(final) - 1)]
    return {"average_accuracy": float(np.mean(final)), "forgetting": float(np.mean(drops))}


def learn_in_turn(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    """Return the result of the candidate with the best average accuracy on held-out images.

    At the published learning rate and a batch of 16, MC dropout's highest rates can diverge.
    """
    data = load_images(settings["data"])
    x, y, x_held, y_held = hold_out(data)
    taught, held, tests = (
        [as_task(images, settings["kind"], task, seed) for task in range(TASKS)]
        for images in (x, x_held, data.x_test)
    )

    def run(candidate: JsonObject) -> JsonObject:
        config = with_overrides(settings["recipe"], model=candidate)
        if settings.get("softplus"):
            config = with_overrides(config, model={"sticks": "softplus"})
        model: nn.Module | None = None
        accuracy, sizes = [], []
        for task, rows in enumerate(taught):
            train_set = ImageSet(rows, y, workspace.device, standardise=False)
            if not task:
                model = train_set.network(config, TASKS * seed)
            lr = config["fit"]["lr"] * settings["decay"] ** task
            fitted = train(train_set, config, TASKS * seed + task, model, lr=lr)
            seen = (fitted.scores(test, data.y_test, _SAMPLES) for test in tests[: task + 1])
            accuracy.append([1 - scores["error"] for scores in seen])
            sizes += [fitted.structure()] if config["method"] == "adaptive" else []
        held_out = 1 - np.mean(
            [fitted.scores(task_rows, y_held, _SAMPLES)["error"] for task_rows in held]
        )
        result = {"chosen": candidate, "held_out": held_out, "accuracy": accuracy, "sizes": sizes}
        return result | summarise(accuracy)

    tried, diverged = [], []
    for option in settings["candidates"]:
        try:
            tried.append(workspace.once(option, functools.partial(run, option)))
        except FloatingPointError:
            diverged.append(option)
            if diverged == settings["candidates"]:
                raise
    return max(tried, key=lambda result: result["held_out"]) | {"diverged": diverged}


def _job(preset: str, kind: str, method: str, seed: int) -> Job:
    name, _, epochs, batch_size, width, rates = _PLANS[preset]
    fit = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.8, "weight_decay": 0.0}
    fit |= {"schedule": "constant", "epochs": epochs, "batch_size": batch_size}
    model: JsonObject = {"width": width, "depth": 2, "norm": False, "mask_input": True}
    config: RunConfig = {"method": method, "model": model, "fit": fit}
    if method == "adaptive":
        model |= {"depth": 20, "prior": [1.1, 1.0]}
    elif method == PLAIN:
        config["method"], model["p"] = "mc_dropout", 0.0
    candidates = [{"p": p} for p in rates] if method == "mc_dropout" else [{}]
    settings = {"data": name, "kind": kind, "recipe": config, "decay": _DECAY}
    settings["candidates"] = candidates
    listing: Options = {"label": f"{kind}, {method}", "epochs": f"{TASKS} x {epochs}"}
    return Job("continual", learn_in_turn, settings, seed, trials=len(candidates), **listing)


def _as_the_authors(job: Job) -> Job:
    """Return the job with sticks that start at the prior, and are learned through a softplus."""
    if job.settings["recipe"]["method"] != "adaptive":
        return job
    config = with_overrides(job.settings["recipe"], model={"start_depth": 0})
    return replace(job, settings=job.settings | {"recipe": config, "softplus": True})


def _with_defaults(job: Job) -> Job:
    model, fit = job.settings["recipe"]["model"], job.settings["recipe"]["fit"]
    config = default_training(
        {"width": model["width"], "norm": False}, epochs=fit["epochs"], lr=0.01
    )
    settings = job.settings | {"recipe": config}
    return replace(job, settings=settings, label=job.settings["kind"], defaults=True)


def jobs(preset: str) -> list[Job]:
    listed = [
        _job(preset, kind, method, seed)
        for seed in range(_PLANS[preset][1])
        for kind in KINDS
        for method in ("adaptive", *DROPOUTS, PLAIN)
    ]
    side = [job for job in listed if job.seed < _SIDE_SEEDS.get(preset, math.inf)]
    ours = [job for job in side if job.settings["recipe"]["method"] == "adaptive"]
    if preset in WITH_AUTHORS_STICKS:
        change = "the sticks learned as logarithms, two of them open at the start"
        listed = [*map(_as_the_authors, listed), *(replace(j, follow_up=change) for j in side)]
    return listed + [_with_defaults(job) for job in ours if preset in WITH_DEFAULTS]
