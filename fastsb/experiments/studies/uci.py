"""Supplement C.2: eight methods on nine tables. Each split has a search of its own, inside its
training rows, since one split's training rows are another's test rows."""

import math
from dataclasses import replace

from fastsb._types import Json, JsonObject
from fastsb.datasets import UCI_NAMES, Split, count_splits
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import WITH_DEFAULTS
from fastsb.experiments.studies._data import OFFLINE, load_table
from fastsb.experiments.studies._search import Space, between, budgets, search
from fastsb.experiments.studies.fitting import (
    RunConfig,
    TrainingSet,
    default_training,
    hold_out,
    train,
    with_overrides,
)
from fastsb.models import METHODS

SAMPLES, VALIDATION_SHARE = 10, 0.15

_METHOD_SPACES: dict[str, Space] = {
    "mc_dropout": {"p": between(5e-3, 0.5, 0.2)},
    "concrete_dropout": {"length_scale": between(1e-4, 2.0, 1e-2)},
    "ibp_dropout": {"concentration": between(0.54, 5.0, 1.1)},
    "bal": {"skip": between(5e-3, 0.99, 0.1)},
    "ensemble": {"depth": {"choices": [5, 10, 15, 20], "default": 5}},
}
_SGD = {
    "lr": between(1e-4, 1.0, 1e-2),
    "momentum": between(0.0, 0.99, 0.5, log=False),
    "weight_decay": between(1e-6, 0.1, 5e-4),
}
# A few trials cannot find SGD's narrow range of stable rates, and would rank the methods by luck.
_ADAMW = {"lr": between(1e-3, 0.1, 1e-2), "weight_decay": between(1e-3, 1.0, 0.05)}

# Each set has the least and the most epochs of a trial, and the factor by which the last fit may be
# longer.
_CPU_EPOCHS = {
    "boston": (30, 270, 1),
    "concrete": (18, 162, 1),
    "energy": (36, 324, 1),
    "kin8nm": (2, 18, 3),
    "naval": (1, 9, 6),
    "power": (1, 9, 5),
    "protein": (1, 3, 6),
    "wine": (9, 81, 1),
    "yacht": (72, 648, 1),
}
# The last fit may have the paper's epochs or 16,000 steps, whichever is less.
_LONG_EPOCHS = dict.fromkeys(("boston", "concrete", "energy", "yacht"), (74, 666, 3)) | {
    "kin8nm": (6, 55, 5),
    "naval": (4, 38, 5),
    "power": (5, 47, 5),
    "protein": (1, 10, 5),
    "wine": (37, 333, 3),
}
_TRIALS = {"quick": 2, "cpu": 8, "long": 16, "paper": 100}
# The baselines run on this many splits.
_SHARED_SPLITS = {"quick": 2, "cpu": 5, "long": 3, "paper": 20}
_PAPER_EPOCHS = dict.fromkeys(UCI_NAMES, 500) | {"wine": 1000}
_PAPER_EPOCHS |= dict.fromkeys(("boston", "concrete", "energy", "yacht"), 2000)


def has_published_epochs(preset: str, name: str) -> bool:
    """Return whether the last fit on this set may be as long as the supplement's."""
    if preset != "long":
        return preset == "paper"
    _, most, stretch = _LONG_EPOCHS[name]
    return most * stretch >= 0.99 * _PAPER_EPOCHS[name]


def _config(settings: JsonObject, values: JsonObject, epochs: int) -> JsonObject:
    of_fit = {name: value for name, value in values.items() if name in _SGD}
    of_model = {name: value for name, value in values.items() if name not in _SGD}
    return with_overrides(settings["recipe"], model=of_model, fit=of_fit | {"epochs": epochs})


def _tune(settings: JsonObject, data: Split, seed: int, workspace: JobState) -> JsonObject:
    train_set = TrainingSet(data.x_train, data.y_train, workspace.device)
    patience = settings["patience"]
    rows = train_set.inputs(data.x_test), train_set.targets(data.y_test)
    stopping = {"validation": rows, "patience": patience} if patience else {}

    def objective(values: JsonObject, budget: int) -> tuple[float | None, int]:
        config = _config(settings, values, budget)
        # A trial trains one network, as it does for every other method.
        if config["method"] == "ensemble":
            config = with_overrides(config, model={"members": 1})
        try:
            fitted = train(train_set, config, seed, **stopping)
        except FloatingPointError:
            return None, budget
        loss = -fitted.scores(data.x_test, data.y_test, SAMPLES)["log_likelihood"]
        losses = fitted.history.validation_loss
        best = 1 + losses.index(min(losses)) if losses else budget
        return loss if math.isfinite(loss) else None, best

    return search(
        lambda *trial: workspace.once(trial, lambda: objective(*trial)),
        settings["space"],
        rungs=settings["budgets"],
        trials=settings["trials"],
        pruner=settings["pruner"],
        seed=seed,
    )


def _validate(config: RunConfig, data: Split, seed: int, workspace: JobState) -> dict[str, float]:
    """Return the validation scores of a network that is trained without the validation rows."""

    def scores() -> dict[str, float]:
        x, y, x_held, y_held = hold_out(data, VALIDATION_SHARE)
        fitted = train(TrainingSet(x, y, workspace.device), config, seed)
        scale = fitted.noise_scale(x_held, y_held, SAMPLES)
        return {"noise_scale": scale} | fitted.scores(x_held, y_held, SAMPLES)

    return workspace.once(["validation", config], scores)


def _test(config: RunConfig, data: Split, seed: int, workspace: JobState) -> JsonObject:
    """Return the test scores.

    Those under "fitted_noise" use the noise scale that a second network, trained without the
    validation rows, needs on them.
    """
    scale = _validate(config, data, seed, workspace)["noise_scale"]
    fitted = train(TrainingSet(data.x_train, data.y_train, workspace.device), config, seed)
    result: JsonObject = fitted.scores(data.x_test, data.y_test, SAMPLES)
    result["fitted_noise"] = fitted.with_noise_scale(scale).scores(
        data.x_test, data.y_test, SAMPLES
    )
    return result | (fitted.structure() if config["method"] == "adaptive" else {})


def fit_untuned(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    return _test(
        settings["recipe"], load_table(settings["data"], settings["split"]), seed, workspace
    )


def tune_and_test(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    data = load_table(settings["data"], settings["split"])
    rows = hold_out(data, VALIDATION_SHARE)
    best = workspace.once("search", lambda: _tune(settings, rows, seed, workspace))

    def likelihood(epochs: int) -> float:
        config = _config(settings, best["values"], epochs)
        return _validate(config, data, seed, workspace)["log_likelihood"]

    epochs = best["epochs"]
    # The loss was still falling, but a longer fit may overfit.
    if epochs == settings["budgets"][-1]:
        longer = epochs * settings["stretch"]
        epochs = max(epochs, longer, key=likelihood) if "validate_stretch" in settings else longer
    result = _test(_config(settings, best["values"], epochs), data, seed, workspace)
    return result | {"epochs": epochs, "search": best}


def _job(preset: str, method: str, name: str, split: int) -> Job:
    if preset == "paper":
        least, most, stretch = _PAPER_EPOCHS[name] // 10, _PAPER_EPOCHS[name], 1
        fit, pruner = {"optimizer": "sgd", "schedule": "constant"}, "hyperband"
        common, depth = _SGD, between(1, 40, 5, log=False)
    else:
        least, most, stretch = (_LONG_EPOCHS if preset == "long" else _CPU_EPOCHS).get(
            name, (1, 3, 1)
        )
        fit, pruner = {"optimizer": "adamw", "schedule": "cosine"}, "halving"
        common, depth = _ADAMW, between(1, 20, 5)
    model: JsonObject = {"width": 8 if preset == "quick" else 100}
    if method == "adaptive":
        model |= {"mask_input": True, "depth": 40}
    searched = {} if method == "adaptive" else {"depth": depth} | _METHOD_SPACES.get(method, {})
    rungs, trials = budgets(least, most), _TRIALS[preset]
    settings = {
        "data": name,
        "split": split,
        "recipe": {"method": method, "model": model, "fit": fit | {"batch_size": 128}},
        "space": common | searched,
        "budgets": rungs,
        "trials": trials,
        "pruner": pruner,
        "patience": least if preset == "paper" else None,
        "stretch": stretch,
    } | ({"validate_stretch": True} if preset == "long" else {})
    label, epochs = f"{name}, {method}", f"{'/'.join(map(str, rungs))}, then up to {most * stretch}"
    return Job(
        "uci", tune_and_test, settings, seed=split, label=label, epochs=epochs, trials=trials
    )


def _again(job: Job, change: str, **model: Json) -> Job:
    config = with_overrides(job.settings["recipe"], model=model)
    return replace(job, settings=job.settings | {"recipe": config}, follow_up=change)


def _with_defaults(job: Job) -> Job:
    name = job.settings["data"]
    settings = {"data": name, "split": job.seed, "recipe": default_training({})}
    return Job("uci", fit_untuned, settings, job.seed, label=name, epochs="default", defaults=True)


def jobs(preset: str) -> list[Job]:
    """Return the jobs split by split, so that a study that is stopped early still compares every
    method.
    """
    splits = {OFFLINE: 2} if preset == "quick" else {n: count_splits(n) for n in UCI_NAMES}
    main = [
        _job(preset, method, name, split)
        for split in range(max(splits.values()))
        for name in splits
        for method in METHODS
        if split < splits[name] and (method == "adaptive" or split < _SHARED_SPLITS[preset])
    ]
    ours = [job for job in main if job.settings["recipe"]["method"] == "adaptive"]
    main += [_with_defaults(job) for job in ours if preset in WITH_DEFAULTS]
    # This preset needs no follow-ups, since it fits the noise scale and trains for longer.
    if preset == "long":
        return main
    # Batch norm on the input layer adds noise in training, which the learned scale takes in.
    change = "an input layer neither masked nor normalised"
    plain = [_again(job, change, mask_input=False) for job in ours]
    # These two sets reward the baselines' depth, which the sticks may be too slow to reach.
    hard = [job for job in ours if job.settings["data"] in ("power", "protein") and job.seed < 5]
    opened = [_again(job, "six sticks open at the start", start_depth=6) for job in hard]
    return main + plain + opened
