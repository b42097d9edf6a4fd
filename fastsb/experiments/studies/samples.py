"""Supplement E.7: how a and b move in training, for each number S of structures in a step."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies.fitting import RunConfig, with_overrides
from fastsb.experiments.studies.synthetic_protocol import adaptive_job, seeds, with_follow_up

_COUNTS = (1, 5, 10, 15, 20)


def _job(config: RunConfig, count: int, seed: int) -> Job:
    config = with_overrides(config, fit={"num_samples": count})
    return adaptive_job(f"S = {count}", {"rows": 400, "seed": seed}, config, seed, "trace")


def jobs(preset: str) -> list[Job]:
    cases = [(count, seed) for count in _COUNTS for seed in seeds(preset, 6)]
    return with_follow_up(preset, lambda config: [_job(config, *case) for case in cases])
