"""Supplement E.3: the adaptive method at several widths M, with its keep rates in training."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies.image_protocol import SETS, varied

_WIDTHS = {"quick": (4, 8), "cpu": (8, 16, 32), "paper": (64, 128, 192, 256, 320)}


def jobs(preset: str) -> list[Job]:
    changes = {f"M = {width}": {"model": {"width": width}} for width in _WIDTHS[preset]}
    return varied(preset, ["mnist"] if preset == "cpu" else [*SETS[preset]], changes)
