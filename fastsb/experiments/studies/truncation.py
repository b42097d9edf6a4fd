"""Supplement E.4: the adaptive method on MNIST at several truncation levels K."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies.image_protocol import NARROW, SETS, varied

_LEVELS = {"quick": (10, 20), "cpu": (10, 100), "paper": (3, 5, 10, 25, 50, 100)}


def jobs(preset: str) -> list[Job]:
    changes = {
        f"K = {k}": {"model": {"depth": k, "width": NARROW[preset]}} for k in _LEVELS[preset]
    }
    return varied(preset, [*SETS[preset]][:1], changes)
