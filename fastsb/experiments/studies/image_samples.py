"""Supplement E.7: the validation loss on images, for each number S of structures in a step."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies._data import DIGITS
from fastsb.experiments.studies.image_protocol import NARROW, varied

_PLANS = {
    "quick": ([DIGITS], (1, 5)),
    "cpu": (["mnist"], (1, 5, 10)),
    "paper": (["svhn", "cifar10"], (1, 5, 10, 15, 20)),
}


def jobs(preset: str) -> list[Job]:
    (names, counts), model = _PLANS[preset], {"width": NARROW[preset]}
    changes = {f"S = {count}": {"model": model, "fit": {"num_samples": count}} for count in counts}
    return varied(preset, names, changes)
