"""The protocol of supplement C.1, which the studies on synthetic data share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch

import fastsb
from fastsb._types import Json, JsonObject
from fastsb.datasets import Split, periodic, spirals
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import WITH_DEFAULTS
from fastsb.experiments.studies.fitting import (
    AUTHORS_STICKS,
    Fitted,
    RunConfig,
    TrainingSet,
    default_training,
    train,
    train_traced,
    with_overrides,
)

SIZES, SAMPLES, WIDTH = (16, 400, 1600), 100, 20
GRID = np.linspace(-2, 2, 161)  # The predictive band is evaluated at these points.
_FEW_SEEDS = 10  # A follow-up, and fastsb's defaults, get at most this many seeds.
_TEST_ROWS, _MAP_SIDE, _TRACED_STICKS, _DRAWN_LAYERS = 1800, 48, 4, 12


_FRESH_ROWS, _FRESH_SEEDS = 500, 1_000_000
_MOST_AUTHORS_SEEDS = 10
AUTHORS_CODE = "the authors' script in place of the supplement"
_OUR_START = "fastsb's sticks, start and loss"


def _with_our_start(preset: str) -> RunConfig:
    """Return the supplement's network and optimiser, with fastsb's defaults where it is silent."""
    fit = {"optimizer": "sgd", "lr": 3e-3, "momentum": 0.9, "weight_decay": 1e-5}
    fit |= {"schedule": "constant", "batch_size": 200, "epochs": 2 if preset == "quick" else 3000}
    model = {"width": WIDTH, "depth": 100, "mask_input": True}
    return {"method": "adaptive", "model": model, "fit": fit}


def as_published(preset: str) -> RunConfig:
    """Return the supplement's settings where it states any, and else those of the authors' code."""
    model = AUTHORS_STICKS | {"initialisation": "he"}
    config = with_overrides(_with_our_start(preset), model=model, fit={"decay_all": True})
    return config | {"squared_error": True}


def _as_follow_up(name: str, jobs: Iterable[Job]) -> list[Job]:
    """Return the jobs of the first few seeds, labelled as a follow-up."""
    return [replace(job, follow_up=name) for job in jobs if job.seed < _FEW_SEEDS]


def with_follow_ups(
    preset: str, job: Callable[..., Job], cases: Iterable[tuple[object, ...]]
) -> list[Job]:
    """Return job(config, *case) for each case as published, and again with three changes.

    The first has the optimiser and the initialisation of the authors' script, which differ from the
    supplement's. The others show what fastsb's own choices do to the results.
    """
    published, ours, cases = as_published(preset), _with_our_start(preset), [*cases]

    def jobs(config: RunConfig) -> list[Job]:
        return [job(config, *case) for case in cases]

    listed = [
        published_job
        for published_job in jobs(published)
        if published_job.seed < _MOST_AUTHORS_SEEDS
    ]
    listed += [replace(our_job, follow_up=_OUR_START) for our_job in jobs(ours)]
    if preset == "quick":
        return listed
    shorter = {"batch_size": 200, "epochs": math.ceil(published["fit"]["epochs"] / 3)}
    adamw = shorter | {"optimizer": "adamw", "weight_decay": 0.01}
    script = with_overrides(published, model={"initialisation": "torch"}, fit=adamw)
    listed += _as_follow_up(AUTHORS_CODE, jobs(script))
    return listed + _as_follow_up(f"{_OUR_START}, and its optimiser", jobs(ours | {"fit": shorter}))


def with_defaults(preset: str, data: dict[str, dict[str, int]]) -> list[Job]:
    """Return the jobs of fastsb's default training at the same width, on each labelled kind of
    data.
    """
    config = default_training({"width": WIDTH})
    return [
        replace(adaptive_job(label, source | {"seed": seed}, config, seed), defaults=True)
        for label, source in data.items()
        for seed in range(_FEW_SEEDS * (preset in WITH_DEFAULTS))
    ]


def seeds(preset: str, *, cpu: int, long: int) -> range:
    return range({"quick": 2, "cpu": cpu, "long": long, "paper": 10}[preset])


def generate(data: JsonObject) -> Split:
    """Generate a split. `data` holds "rows" and "seed", and for spirals also "degrees"."""
    rows, seed = data["rows"], data["seed"]
    if "degrees" in data:
        x, y = spirals(rows + _TEST_ROWS, data["degrees"], seed=seed)
    else:
        x, y = periodic(rows + _TEST_ROWS, seed=seed)
    return Split(x[:rows], y[:rows], x[rows:], y[rows:])


def training_set(data: Split, config: RunConfig, device: str) -> TrainingSet:
    """Return the training set.

    The authors leave the periodic function in its own units, and standardise the spirals.
    """
    is_raw = bool(config.get("squared_error")) and data.y_train.dtype.kind == "f"
    return TrainingSet(data.x_train, data.y_train, device, standardise=not is_raw)


def fresh_rows(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points of the periodic function that are neither training nor test rows."""
    return periodic(_FRESH_ROWS, seed=_FRESH_SEEDS + seed)


def with_noise(fitted: Fitted, config: RunConfig, seed: int) -> Fitted:
    """Return the fit with a noise scale.

    Squared error learns none, so it is estimated on fresh rows.
    """
    if fitted.train_set.classes or not config.get("squared_error"):
        return fitted
    return fitted.with_noise_scale(fitted.noise_scale(*fresh_rows(seed), SAMPLES))


def evidence(fitted: Fitted, units: float) -> dict[str, float]:
    """Return Theorem 1's BIC = ln p(D | W, Z) - |Z| / 2 ln(N / 2π), and the ELBO, both in nats.

    Each is an expectation over hard structures, in the units of training. |Z| is `units`. Under
    squared error the likelihood's term is the authors', which leaves out the Gaussian's constant.
    """
    x, y = fitted.train_set.x, fitted.train_set.y
    with torch.no_grad():
        fit = -len(x) * float(fitted.likelihood(fastsb.sample(fitted.model, x, SAMPLES, seed=0), y))
        kl = float(fastsb.kl_loss(fitted.model, 1))
    if any(not scale.requires_grad for scale in fitted.likelihood.parameters()):
        fit += len(x) * math.log(math.pi) / 2
    penalty = units / 2 * math.log(len(x) / (2 * math.pi))
    return {"training_log_likelihood": fit, "bic": fit - penalty, "elbo": fit - kl}


def _rounded(values: torch.Tensor, digits: int) -> Json:
    return values.detach().double().round(decimals=digits).tolist()


def band(fitted: Fitted) -> list[list[float]]:
    """Return the lower end of the 90% interval, the mean and the upper end, along GRID."""
    predicted, train_set = fitted.predict(GRID[:, None], SAMPLES), fitted.train_set
    lower, upper = predicted.interval()
    standard = torch.stack([lower, predicted.mean, upper])
    return _rounded(train_set.centre + train_set.scale * standard, 2)


def picture(fitted: Fitted, data: Split) -> JsonObject:
    """Return a draw of Z, and the band or the map of class probabilities."""
    torch.manual_seed(0)
    z = fitted.model.stack.sticks(1)[0, :_DRAWN_LAYERS].int().tolist()
    shown: JsonObject = {"z": ["".join(map(str, layer)) for layer in z]}
    if not fitted.train_set.classes:
        return shown | {"band": band(fitted)}
    reach = 1.1 * float(np.abs(data.x_train).max())
    axis = np.linspace(-reach, reach, _MAP_SIDE)
    probabilities = fitted.predict(np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2), SAMPLES).probs
    return shown | {"reach": reach, "map": _rounded(probabilities[:, 1].view(_MAP_SIDE, -1), 2)}


def fit_adaptive(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    data, config = generate(settings["data"]), settings["recipe"]
    train_set = training_set(data, config, workspace.device)
    if "trace" in settings["keep"]:
        fitted, trace = train_traced(train_set, config, seed)
        result = {"trace": [[share, *_rounded(ab[:, :_TRACED_STICKS], 3)] for share, ab in trace]}
    else:
        fitted, result = train(train_set, config, seed), {}
    structure = fitted.structure()
    if "sticks" in config["model"]:
        structure["depth"] = fitted.sampled_depth()
    structure |= evidence(fitted, structure["live_units"])
    fitted = with_noise(fitted, config, seed)
    scores = fitted.scores(data.x_test, data.y_test, SAMPLES)
    shown = picture(fitted, data) if "picture" in settings["keep"] else {}
    return result | structure | scores | shown


def adaptive_job(label: str, data: JsonObject, config: RunConfig, seed: int, *keep: str) -> Job:
    settings = {"data": data, "recipe": config, "keep": [*keep]}
    epochs = config["fit"].get("epochs", "default")
    return Job("synthetic", fit_adaptive, settings, seed, label=label, epochs=epochs)
