"""Supplement E.7: how a and b move in training, for each number S of structures in a step."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies._fitting import revised
from fastsb.experiments.studies._synthetic import adaptive_job, protocol, seeds

_COUNTS = (1, 5, 10, 15, 20)


def jobs(preset: str) -> list[Job]:
    recipes = {count: revised(protocol(preset), fit={"num_samples": count}) for count in _COUNTS}
    return [
        adaptive_job(f"S = {count}", {"rows": 400, "seed": seed}, recipe, seed, "trace")
        for count, recipe in recipes.items()
        for seed in seeds(preset, 3)
    ]
