"""What the periodic and the spiral findings share: a network that grows along a series of tasks."""

from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes

from fastsb._types import JsonObject
from fastsb.estimators.plots import keep_rates
from fastsb.experiments import _panels
from fastsb.experiments.findings._content import Outcome, Results
from fastsb.experiments.findings._statistics import all_hold, cell, exceeds, means

DEPARTURES = [
    "Where the supplement is silent, the settings are those of the authors' code: sticks that "
    "start at the prior and learn through a softplus, a batch-norm gain of 1, weight decay on "
    "every parameter, and squared error on the periodic function's own units.",
    "The authors report the depth of one sampled structure. Here it is the mean of 100.",
    "Predictions mix 100 samples; the supplement gives no number for these experiments. Squared "
    "error learns no noise scale, so for a log-likelihood one is fitted on 500 fresh points.",
    "The authors' script has AdamW, torch's initialisation and 1,000 epochs, where the supplement "
    "has SGD, He's initialisation and 3,000. A verdict on which the two disagree is inconclusive.",
    "The other follow-ups have fastsb's sticks, start and loss, and count the layers with a keep "
    "rate of at least 0.05 as the depth. A claim is refuted only if they refute it too.",
]
OWN_DEPTH = "With fastsb's defaults the input layer is not masked, and does not count."


def grows(series: Results) -> Outcome:
    """Judge whether each step of the series has clearly more layers and clearly more live units."""
    steps = [
        exceeds(b, a, key) for a, b in pairwise(series.values()) for key in ("depth", "live_units")
    ]
    sizes = (
        f"{label}: {cell(runs, 'depth', 1)} layers and {cell(runs, 'live_units', 0)} live units"
        for label, runs in series.items()
    )
    number = (
        f"{means(series.values(), 'depth')} layers; {means(series.values(), 'live_units', 0)} units"
    )
    return Outcome(all_hold(steps)[0], f"{'; '.join(sizes)}.", number)


def draw_structures(bars: list[Axes], grids: list[Axes], shown: JsonObject) -> None:
    """Draw the keep rates and a sampled structure.

    `shown` maps each label to the result of seed 0, or to None if that job did not finish.
    """
    layers = 2 + max((round(run["depth"]) for run in shown.values() if run), default=0)
    for top, below, (label, run) in zip(bars, grids, shown.items(), strict=True):
        top.set_title(f"{label}: depth {run['depth']:.2g}" if run else f"{label}: not finished")
        if run:
            keep_rates(top, run["keep_rates"][:layers])
            _panels.structure(below, np.array([[*map(int, layer)] for layer in run["z"][:layers]]))
