"""What the periodic and the spiral findings share: a network that grows along a series of tasks."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fastsb.estimators.plots import keep_rates
from fastsb.experiments import _panels
from fastsb.experiments.findings._content import Outcome, Results, Runs
from fastsb.experiments.findings._statistics import all_hold, cell, column, exceeds, means, spread

SHARED_START = (
    "The supplement does not say where the sticks start. The first two start at Beta(8, 1) and the "
    "rest at the prior, and batch norm's gain starts at 0.1."
)
DEPARTURES = [
    SHARED_START,
    "Predictions mix 100 samples; the supplement gives no number for these experiments.",
    "The follow-up has the default optimiser of fastsb's fit, and a third of the epochs.",
]
OWN_DEPTH = "With fastsb's defaults the input layer is not masked, and does not count."
LEARNED_NOISE = "The noise scale is learned with the weights; the authors' code uses squared error."


def mostly_on(runs: Runs) -> str:
    """The reported depth also counts the prior's tail, which these layers leave out."""
    return spread((sum(rate >= 0.5 for rate in run["keep_rates"]) for run in runs.values()), 1)


def grows(series: Results) -> Outcome:
    """Each step must have clearly more live units, and on average more layers."""
    steps = [
        bool(column(b, "depth").mean() > column(a, "depth").mean()) and exceeds(b, a, "live_units")
        for a, b in pairwise(series.values())
    ]
    sizes = (
        f"{label}: {cell(runs, 'depth', 1)} layers and {cell(runs, 'live_units', 0)} live units"
        for label, runs in series.items()
    )
    number = (
        f"{means(series.values(), 'depth')} layers; {means(series.values(), 'live_units', 0)} units"
    )
    return Outcome(all_hold(steps)[0], f"{'; '.join(sizes)}.", number)


def draw_structures(bars: list[Axes], grids: list[Axes], shown: dict[str, Any]) -> None:
    """`shown` has, for each label, the result of seed 0, or None if that job did not finish."""
    layers = 2 + max((run["depth"] for run in shown.values() if run), default=0)
    for top, below, (label, run) in zip(bars, grids, shown.items(), strict=True):
        top.set_title(f"{label}: depth {run['depth']}" if run else f"{label}: not finished")
        if run:
            keep_rates(top, run["keep_rates"][:layers])
            _panels.structure(below, np.array([[*map(int, layer)] for layer in run["z"][:layers]]))
