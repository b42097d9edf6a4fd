"""The studies of image classification."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies import PUBLISHED_SCALE
from fastsb.experiments.studies._data import DIGITS, TURNED_DIGITS
from fastsb.experiments.studies.fitting import AUTHORS_STICKS, LONGER, with_overrides
from fastsb.experiments.studies.image_protocol import (
    NARROW,
    SETS,
    WIDTHS,
    classify,
    job,
    published,
    varied,
    with_defaults,
)

_WIDTHS = {"quick": (4, 8), "cpu": (8, 16, 32), "paper": (64, 128, 192, 256, 320)}
_LEVELS = {"quick": (10, 20), "cpu": (10, 100), "paper": (3, 5, 10, 25, 50, 100)}
_SAMPLE_PLANS = {
    "quick": ([DIGITS], (1, 5)),
    "cpu": (["mnist"], (1, 5, 10)),
    "paper": (["svhn", "cifar10"], (1, 5, 10, 15, 20)),
}
AUTHORS_EPOCHS = 50
_MNIST_PLANS = {  # Each plan has the images, the width, the epochs and the seeds.
    "quick": (DIGITS, 4, 2, 2),
    "cpu": ("mnist", 64, 16, 2),
    "long": ("mnist", 64, 16, 2),
    "paper": ("mnist", 64, AUTHORS_EPOCHS, 5),
}

_WIDTHS["long"], _LEVELS["long"] = _WIDTHS["cpu"], _LEVELS["cpu"]
_SAMPLE_PLANS["long"] = _SAMPLE_PLANS["cpu"]


def jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement C.3, E.5, E.6 and E.8.

    They go set by set, so that an early stop leaves whole tables.
    """
    listed = []
    for name, scale in SETS[preset].items():
        for seed in range(scale.seeds):
            for method in scale.methods:
                listed.append(job(preset, name, method, published(preset, name, method), seed))
        # The larger presets stop early, and need no check for undertraining.
        if preset not in PUBLISHED_SCALE:
            usual = published(preset, name, "mc_dropout")
            longer = with_overrides(usual, fit={"epochs": 2 * scale.epochs})
            listed.append(job(preset, name, LONGER, longer, 0, test=False))
        listed += with_defaults(preset, [name], WIDTHS[preset])
    return listed


def mnist_jobs(preset: str) -> list[Job]:
    """Return the method on MNIST, as in the authors' code wherever the supplement is silent."""
    name, width, epochs, seeds = _MNIST_PLANS[preset]
    model = AUTHORS_STICKS | {"width": width, "depth": 10, "prior": [1.1, 10.0], "temperature": 0.5}
    model |= {"initialisation": "torch", "mask_input": True, "input_norm": True}
    fit: dict[str, object] = {"lr": 3e-3, "weight_decay": 1e-6, "decay_all": True, "batch_size": 64}
    # The patience never ends a run early, but makes it end with its best epoch on validation.
    fit |= {"epochs": epochs, "patience": epochs, "num_samples": 5, "schedule": "constant"}
    settings: dict[str, object] = {"data": name}
    settings |= {"recipe": {"method": "adaptive", "model": model, "fit": fit}}
    foreign = TURNED_DIGITS if name == DIGITS else "fashion_mnist"
    settings |= {"candidates": [{}], "keep": ["test"], "foreign": foreign}
    return [
        Job("images", classify, settings, seed, label=name, epochs=epochs) for seed in range(seeds)
    ]


def width_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement E.3: the adaptive method at several widths M, with its keep
    rates in training.
    """
    changes = {f"M = {width}": {"model": {"width": width}} for width in _WIDTHS[preset]}
    names = [*SETS[preset]][: None if preset == "paper" else 1]
    return varied(preset, names, changes) + with_defaults(preset, names, WIDTHS[preset])


def truncation_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement E.4: the adaptive method on MNIST at several truncation levels
    K.
    """
    changes = {
        f"K = {k}": {"model": {"depth": k, "width": NARROW[preset]}} for k in _LEVELS[preset]
    }
    names = [*SETS[preset]][:1]
    return varied(preset, names, changes) + with_defaults(preset, names, NARROW[preset])


def image_samples_jobs(preset: str) -> list[Job]:
    """Return the jobs of supplement E.7: the validation loss on images, for each number S of
    structures in a step.
    """
    (names, counts), model = _SAMPLE_PLANS[preset], {"width": NARROW[preset]}
    changes = {f"S = {count}": {"model": model, "fit": {"num_samples": count}} for count in counts}
    return varied(preset, names, changes) + with_defaults(preset, names, NARROW[preset])
