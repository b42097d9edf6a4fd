"""Supplement C.3, E.5, E.6 and E.8: eight methods on images, and all that is read from them."""

from fastsb.experiments.runner import Job
from fastsb.experiments.studies.fitting import LONGER, with_overrides
from fastsb.experiments.studies.image_protocol import SETS, job, published
from fastsb.models import METHODS


def jobs(preset: str) -> list[Job]:
    """Set by set, so that a study stopped early has whole tables."""
    listed = []
    for name, scale in SETS[preset].items():
        for seed in range(scale.seeds):
            listed += [job(preset, name, m, published(preset, name, m), seed) for m in METHODS]
        if preset != "paper":  # which stops early instead
            usual = published(preset, name, "mc_dropout")
            longer = with_overrides(usual, fit={"epochs": 2 * scale.epochs})
            listed.append(job(preset, name, LONGER, longer, 0, test=False))
    return listed
