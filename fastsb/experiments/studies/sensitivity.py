"""Supplement E.1, the prior; and what it does not vary: the sticks' start, and the seed."""

from typing import Any

from fastsb.experiments.runner import Job
from fastsb.experiments.studies.fitting import RunConfig, with_overrides
from fastsb.experiments.studies.synthetic_protocol import SIZES, adaptive_job, seeds, with_follow_up

DEFAULT, SAME_DATA = "default", "same data"
PRIORS: dict[str, dict[str, Any]] = {
    f"prior {prior}": {"prior": [*prior]} for prior in ((1, 10), (2, 2), (4, 2))
}
STARTS: dict[str, dict[str, Any]] = {
    "no stick open": {"start_depth": 0},
    "6 sticks open": {"start_depth": 6},
}
# With no stick on the input layer, one open stick gives the same residual layers as the default.
UNMASKED = "input not masked"
VARIANTS: dict[str, dict[str, Any]] = {DEFAULT: {}, **PRIORS, **STARTS}
VARIANTS[UNMASKED] = {"mask_input": False, "start_depth": 1}


def _job(config: RunConfig, variant: str, rows: int, seed: int) -> Job:
    """Variants of one seed share their data. SAME_DATA is the default on the data of seed 0."""
    data = {"rows": rows, "seed": 0 if variant == SAME_DATA else seed}
    config = with_overrides(config, model=VARIANTS.get(variant, {}))
    return adaptive_job(f"{rows} points, {variant}", data, config, seed)


def jobs(preset: str) -> list[Job]:
    cases = [
        (variant, rows, seed)
        for variant in (*VARIANTS, SAME_DATA)
        for rows in SIZES
        for seed in seeds(preset, 5 if variant == SAME_DATA else 3)
    ]
    return with_follow_up(preset, lambda config: [_job(config, *case) for case in cases])
