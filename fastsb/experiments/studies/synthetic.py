"""The studies on the periodic function and the spirals."""

import functools
from itertools import product

from fastsb._types import JsonObject
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import synthetic_protocol as protocol
from fastsb.experiments.studies.fitting import RunConfig, train, with_overrides
from fastsb.experiments.studies.synthetic_protocol import SAMPLES, SIZES, WIDTH, adaptive_job, seeds

_RATES = [0.2, 0.4, 0.6, 0.8]
DEFAULT, SAME_DATA = "default", "same data"
PRIORS: dict[str, JsonObject] = {
    f"prior {prior}": {"prior": [*prior]} for prior in ((1, 10), (2, 2), (4, 2))
}
STARTS: dict[str, JsonObject] = {
    "no stick open": {"start_depth": 0},
    "6 sticks open": {"start_depth": 6},
}
# With no stick on the input layer, one open stick gives the same residual layers as the default.
UNMASKED = "input not masked"
VARIANTS: dict[str, JsonObject] = {DEFAULT: {}, **PRIORS, **STARTS}
VARIANTS[UNMASKED] = {"mask_input": False, "start_depth": 1}
DEGREES = (180, 360, 720)
_COUNTS = (1, 5, 10, 15, 20)
_BY_SIZE = {f"{rows} points": {"rows": rows} for rows in SIZES}
# Under SGD the RMSEs of two settings differ by about 40% from seed to seed. This many seeds bring
# the 95% interval of their mean down to the 10% that counts as a difference.
_RMSE_SEEDS = 60
# To show that there is no difference, the interval has to fit within that 10% from any small mean.
_EQUIVALENCE_SEEDS = 150
# The fewer the points, the more the gain over dropout varies from seed to seed, and the less a run
# costs.
_DROPOUT_SEEDS = dict(zip(SIZES, (200, 60, 20), strict=True))


def against_dropout(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    """Fit the adaptive network and MC dropout of the same depth.

    Dropout's rate is chosen on fresh rows, which the adaptive network does not train on.
    """
    ours = workspace.once("adaptive", lambda: protocol.fit_adaptive(settings, seed, workspace))
    data = protocol.generate(settings["data"])
    train_set = protocol.training_set(data, settings["recipe"], workspace.device)
    held_out = protocol.fresh_rows(seed)
    layers = max(round(ours["depth"]), 2)  # The number of layers includes the input layer.

    def dropout(p: float) -> JsonObject:
        model = {"width": WIDTH, "depth": layers - 1, "p": p}
        config = settings["recipe"] | {"method": "mc_dropout", "model": model}
        fitted = train(train_set, config, seed)
        result: JsonObject = {"p": p, "depth": layers, "live_units": layers * WIDTH}
        result |= protocol.evidence(fitted, layers * WIDTH)
        fitted = protocol.with_noise(fitted, config, seed)
        result["held_out"] = fitted.scores(*held_out, SAMPLES)["log_likelihood"]
        result |= fitted.scores(data.x_test, data.y_test, SAMPLES)
        return result | ({"band": protocol.band(fitted)} if settings["keep"] else {})

    tried = [workspace.once(p, functools.partial(dropout, p)) for p in settings["rates"]]
    return {"adaptive": ours, "dropout": max(tried, key=lambda result: result["held_out"])}


def _periodic_job(config: RunConfig, rows: int, seed: int) -> Job:
    settings = {"data": {"rows": rows, "seed": seed}, "recipe": config, "rates": _RATES}
    settings["keep"] = [] if seed else ["picture"]
    epochs, label, trials = config["fit"]["epochs"], f"{rows} points", 1 + len(_RATES)
    return Job(
        "periodic", against_dropout, settings, seed, label=label, epochs=epochs, trials=trials
    )


def periodic_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement C.1: the periodic function at three sizes, against dropout of
    the same depth.
    """
    cases = [(n, seed) for n in SIZES for seed in seeds(preset, cpu=5, long=_DROPOUT_SEEDS[n])]
    listed = protocol.with_follow_ups(preset, _periodic_job, cases)
    return listed + protocol.with_defaults(preset, _BY_SIZE)


def _sensitivity_job(config: RunConfig, variant: str, rows: int, seed: int) -> Job:
    """Return one variant's job.

    The variants of a seed share their data, except SAME_DATA, which always has the data of seed 0.
    """
    data = {"rows": rows, "seed": 0 if variant == SAME_DATA else seed}
    config = with_overrides(config, model=VARIANTS.get(variant, {}))
    return adaptive_job(f"{rows} points, {variant}", data, config, seed)


def sensitivity_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement E.1, which varies the prior, and further ones that vary the
    sticks' start and the seed.
    """
    cases = [
        (variant, rows, seed)
        for variant in (*VARIANTS, SAME_DATA)
        for rows in SIZES
        for seed in seeds(
            preset,
            cpu=5 if variant == SAME_DATA else 3,
            long=_RMSE_SEEDS if variant in (DEFAULT, *PRIORS) else 10,
        )
    ]
    listed = protocol.with_follow_ups(preset, _sensitivity_job, cases)
    return listed + protocol.with_defaults(preset, _BY_SIZE)


def spiral(degrees: int, seed: int) -> dict[str, int]:
    return {"rows": 200, "degrees": degrees, "seed": seed}


def spirals_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement E.2: two spiral arms, wound ever more tightly."""

    def job(config: RunConfig, degrees: int, seed: int) -> Job:
        keep = [] if seed else ["picture"]
        return adaptive_job(f"{degrees} degrees", spiral(degrees, seed), config, seed, *keep)

    listed = protocol.with_follow_ups(preset, job, product(DEGREES, seeds(preset, cpu=5, long=30)))
    return listed + protocol.with_defaults(preset, {f"{d} degrees": spiral(d, 0) for d in DEGREES})


def samples_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement E.7: how a and b move in training, for each number S of
    structures in a step.
    """

    def job(config: RunConfig, count: int, seed: int) -> Job:
        config = with_overrides(config, fit={"num_samples": count})
        return adaptive_job(f"S = {count}", {"rows": 400, "seed": seed}, config, seed, "trace")

    cases = product(_COUNTS, seeds(preset, cpu=6, long=_EQUIVALENCE_SEEDS))
    listed = protocol.with_follow_ups(preset, job, cases)
    return listed + protocol.with_defaults(preset, {"400 points": {"rows": 400}})
