"""Supplement E.2: two spiral arms, wound ever more tightly."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies.fitting import RunConfig
from fastsb.experiments.studies.synthetic_protocol import adaptive_job, seeds, with_follow_up

DEGREES = (180, 360, 720)


def spiral(degrees: int, seed: int) -> dict[str, int]:
    return {"rows": 200, "degrees": degrees, "seed": seed}


def _job(config: RunConfig, degrees: int, seed: int) -> Job:
    keep = [] if seed else ["picture"]
    return adaptive_job(f"{degrees} degrees", spiral(degrees, seed), config, seed, *keep)


def jobs(preset: str) -> list[Job]:
    cases = [(degrees, seed) for degrees in DEGREES for seed in seeds(preset, 5)]
    return with_follow_up(preset, lambda config: [_job(config, *case) for case in cases])
