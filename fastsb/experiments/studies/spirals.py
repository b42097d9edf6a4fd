"""Supplement E.2: two spiral arms, wound ever more tightly."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies._synthetic import adaptive_job, protocol, seeds

DEGREES = (180, 360, 720)


def spiral(degrees: int, seed: int) -> dict[str, int]:
    return {"rows": 200, "degrees": degrees, "seed": seed}


def jobs(preset: str) -> list[Job]:
    recipe = protocol(preset)
    return [
        adaptive_job(
            f"{degrees} degrees",
            spiral(degrees, seed),
            recipe,
            seed,
            *([] if seed else ["picture"]),
        )
        for degrees in DEGREES
        for seed in seeds(preset, 5)
    ]
