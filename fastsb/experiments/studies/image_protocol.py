"""The protocol of supplement C.3, which the studies of image classification share."""

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

from fastsb._metrics import class_scores
from fastsb._types import Json, JsonObject
from fastsb.datasets import Split
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import PUBLISHED_SCALE, WITH_DEFAULTS, inspection
from fastsb.experiments.studies._data import DIGITS, TURNED_DIGITS, ImageSet, load_images
from fastsb.experiments.studies.fitting import (
    Fitted,
    RunConfig,
    default_training,
    hold_out,
    train,
    train_traced,
    with_overrides,
)
from fastsb.models import DROPOUTS, METHODS

SAMPLES, _TRACED_LAYERS = 10, 10


class _Budget(NamedTuple):
    """The size of the study on one set.

    `foreign` names the set that serves as out-of-distribution images.
    """

    epochs: int
    seeds: int
    foreign: str | None = None
    methods: tuple[str, ...] = METHODS


SETS = {
    "quick": {DIGITS: _Budget(2, 2, TURNED_DIGITS)},
    "cpu": {
        "mnist": _Budget(4, 2, "fashion_mnist"),
        "fashion_mnist": _Budget(4, 2),
        "cifar10": _Budget(4, 1),
    },
    "long": {
        "mnist": _Budget(4, 5, "fashion_mnist"),
        "fashion_mnist": _Budget(32, 3, methods=("adaptive", "mc_dropout", "ensemble")),
        "cifar10": _Budget(24, 1, methods=("adaptive", "mc_dropout")),
    },
    "gpu": {"cifar10": _Budget(100, 2, "svhn"), "svhn": _Budget(100, 2)},
    "paper": {
        "mnist": _Budget(100, 5, "fashion_mnist"),
        "fashion_mnist": _Budget(100, 5),
        "svhn": _Budget(100, 5),
        "cifar10": _Budget(100, 5, "svhn"),
    },
}
WIDTHS = {"quick": 4, "cpu": 32, "long": 32, "gpu": 256, "paper": 256}
NARROW = WIDTHS | {"cpu": 16, "long": 16}  # The studies of K and S use these widths.
# This is the number of a baseline's layers, and of the sticks that start open.
_LAYERS = {"quick": 2, "cpu": 4, "long": 4, "gpu": 5, "paper": 5}
# Only the paper preset tunes the baselines, on this grid.
_GRID: dict[str, dict[str, list[Json]]] = {
    "mc_dropout": {"p": [0.05, 0.1, 0.2]},
    "concrete_dropout": {"length_scale": [1e-4, 1e-2, 1.0]},
    "ibp_dropout": {"concentration": [0.54, 1.1, 5.0]},
    "bal": {"skip": [0.01, 0.1, 0.5]},
}


def published(preset: str, name: str, method: str = "adaptive") -> RunConfig:
    fit: JsonObject = {"lr": 3e-3, "weight_decay": 1e-6, "batch_size": 64}
    fit |= {"epochs": SETS[preset][name].epochs, "num_samples": 5 if method == "adaptive" else 1}
    whole = preset in PUBLISHED_SCALE
    fit |= {"schedule": "constant", "patience": 20} if whole else {"schedule": "cosine"}
    model: JsonObject = {"width": WIDTHS[preset], "depth": _LAYERS[preset]}
    if method == "adaptive":
        model |= {"depth": 10, "start_depth": _LAYERS[preset], "prior": [1.1, 10.0]}
        model["temperature"] = 0.5 if whole else 0.1
    return {"method": method, "model": model, "fit": fit}


def _fit(
    train_set: ImageSet, data: Split, config: RunConfig, seed: int, workspace: JobState
) -> tuple[Fitted, JsonObject]:
    """Train one network. The test rows of `data` serve as the validation images."""
    options: JsonObject = {"checkpoint": workspace.checkpoint(config)}
    if config["fit"].get("depth_search"):
        return (fitted := train(train_set, config, seed, **options)), fitted.structure()
    if config["method"] == "adaptive" or "patience" in config["fit"]:
        options["validation"] = train_set.inputs(data.x_test), train_set.targets(data.y_test)
    if config["method"] != "adaptive":
        return train(train_set, config, seed, **options), {}
    fitted, trace = train_traced(train_set, config, seed, **options)
    rates = [(ab[0] / ab.sum(0)).cumprod(0)[:_TRACED_LAYERS].tolist() for _, ab in trace]
    return fitted, fitted.structure() | {
        "validation_losses": fitted.history.validation_loss,
        "shares": [round(share, 3) for share, _ in trace],
        "rates": [[round(rate, 3) for rate in at_step] for at_step in rates],
    }


def classify(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    """Train each of the "candidates", and measure the one that validates best."""
    data, keep = load_images(settings["data"]), settings["keep"]
    rows = hold_out(data)
    train_set = ImageSet(rows.x_train, rows.y_train, workspace.device, standardise=True)

    @functools.lru_cache(1)  # An earlier candidate is restored from its checkpoint.
    def trained(i: int) -> tuple[RunConfig, Fitted, JsonObject]:
        config = with_overrides(settings["recipe"], model=settings["candidates"][i])
        return config, *_fit(train_set, rows, config, seed, workspace)

    def validate(i: int) -> dict[str, float]:
        return trained(i)[1].scores(rows.x_test, rows.y_test, SAMPLES)

    count = len(settings["candidates"])
    tried = [workspace.once(i, functools.partial(validate, i)) for i in range(count)]
    best = max(range(count), key=lambda i: tried[i]["log_likelihood"])
    result: JsonObject = {"chosen": settings["candidates"][best], "validation": tried[best]}
    if "test" not in keep:
        return result
    config, fitted, structure = trained(best)
    predicted, seconds = inspection.timed(
        workspace.device, lambda: fitted.predict(data.x_test, SAMPLES)
    )
    y = torch.tensor(data.y_test, dtype=torch.int64)
    result |= class_scores(predicted.logits.cpu(), y)._asdict() | structure
    result |= {
        "prediction_seconds": seconds,
        "epoch_seconds": inspection.epoch_seconds(fitted, config),
    }
    if settings["foreign"]:
        foreign = fitted.predict(load_images(settings["foreign"]).x_test, SAMPLES)
        result |= inspection.uncertainty(predicted, y, foreign)
    if config["method"] in ("adaptive", *DROPOUTS):
        result |= inspection.maps_in_use(fitted.model)
    if "maps" in keep:
        result["maps"] = inspection.last_maps(fitted.model, train_set.inputs(data.x_test[:1]))
    if "eager" in keep:
        result["eager"] = inspection.eager_seconds(fitted, config, len(y), SAMPLES)
    return result


def _candidates(preset: str, method: str) -> list[JsonObject]:
    if preset != "paper" or method == "adaptive":
        return [{}]
    grid = {"depth": [5, 10, 15, 20]} | _GRID.get(method, {})
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def job(preset: str, name: str, label: str, config: RunConfig, seed: int, test: bool = True) -> Job:
    """Return one job.

    With the published settings it is identical to the image study's, so the studies share its
    result.
    """
    method = config["method"]
    whole, keep = config == published(preset, name, method), ["test"] * test
    keep += ["maps"] * (whole and seed == 0 and method in ("adaptive", *DROPOUTS))
    keep += ["eager"] * (whole and method == "adaptive")
    candidates = _candidates(preset, method) if test else [{}]
    foreign = SETS[preset][name].foreign if whole else None
    settings: JsonObject = {"data": name, "recipe": config, "candidates": candidates}
    settings |= {"keep": keep, "foreign": foreign}
    label, epochs, trials = f"{name}, {label}", config["fit"]["epochs"], len(candidates)
    return Job("images", classify, settings, seed, label=label, epochs=epochs, trials=trials)


def with_defaults(preset: str, names: list[str], width: int) -> list[Job]:
    """Return the jobs of fastsb's default training, with the same epochs."""
    listed = []
    for name in names if preset in WITH_DEFAULTS else ():
        scale = SETS[preset][name]
        config = default_training({"width": width}, epochs=scale.epochs)
        for seed in range(scale.seeds):
            default_job = job(preset, name, "defaults", config, seed)
            settings = default_job.settings | {"foreign": scale.foreign}
            listed.append(replace(default_job, settings=settings, label=name, defaults=True))
    return listed


def varied(preset: str, names: list[str], changes: dict[str, RunConfig]) -> list[Job]:
    """Return the adaptive method's jobs under each labelled change to its "model" and "fit"."""
    return [
        job(preset, name, label, with_overrides(published(preset, name), **change), seed)
        for name in names
        for seed in range(SETS[preset][name].seeds)
        for label, change in changes.items()
    ]
