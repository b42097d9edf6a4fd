"""The number of structures in a step."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fastsb.experiments.findings import _growth
from fastsb.experiments.findings._content import DEFAULTS, Findings, Outcome, Plot, Results, Table
from fastsb.experiments.findings._statistics import (
    all_hold,
    cell,
    change_in,
    exceeds,
    largest,
    means,
)

TITLE = "The sample size S"
ABOUT = "The periodic function at 400 points, with S structures drawn for each step."
CLAIMS = [
    ("E.7", "From S = 5 on, the sample size makes no difference to the final performance."),
    ("E.7", "A larger S costs more."),
]


_COLUMNS = ("depth", 1), ("rmse", 3), ("log_likelihood", 2), ("job_seconds", 1)


def departures(preset: str) -> list[str]:
    return [
        *_growth.DEPARTURES,
        "The supplement gives neither the data size nor the values of S for its Figure 16. These "
        "are the values of its image experiment.",
    ]


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(13, 5.6), layout="constrained")
    axes = figure.subplots(2, 4, sharex=True)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(results)))
    for colour, (label, runs) in zip(colours, results.items(), strict=True):
        traces = [run["trace"] for run in runs.values()]
        progress = [point[0] for point in traces[0]]
        values = np.array([[point[1:] for point in trace] for trace in traces])
        for (row, stick), panel in np.ndenumerate(axes):
            seeds = values[:, :, row, stick]
            panel.plot(progress, seeds.mean(0), color=colour, label=label)
            panel.fill_between(progress, seeds.min(0), seeds.max(0), color=colour, alpha=0.12, lw=0)
            panel.set(title=f"${'ab'[row]}_{stick + 1}$", xlabel="share of the run" * row)
    axes[0, 0].legend(frameon=False)
    return figure


def read(results: Results) -> Findings:
    _, (_, five), *larger = results.items()
    changes = {label: change_in(runs, five, "rmse") for label, runs in larger}
    moved = ", ".join(f"{change:+.0%} at {label}" for label, (change, _) in changes.items())
    times = (f"{cell(runs, 'job_seconds', 1)} s at {label}" for label, runs in results.items())
    holds, counts = all_hold([same for _, same in changes.values()])
    outcomes = [
        Outcome(
            holds,
            f"From {cell(five, 'rmse')} at S = 5, the test RMSE moves by {moved}. {counts}",
            f"RMSE {largest(change for change, _ in changes.values())} at most",
        ),
        Outcome(
            exceeds(larger[-1][1], five, "job_seconds"),
            f"{', '.join(times)}.",
            f"{means(results.values(), 'job_seconds')} s",
        ),
    ]
    table = Table(
        f"Times are of one core. {_growth.OWN_DEPTH}",
        ["Samples", "Depth", "Test RMSE", "Test log-likelihood", "Seconds"],
        [[label, *(cell(runs, *c) for c in _COLUMNS)] for label, runs in results.items()],
    )
    caption = "The first four sticks' a and b in training: the mean and the range over seeds."
    return Findings(outcomes, {"samples": table}, {"samples": Plot(caption, _figure(results))})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for runs in defaults.values():
        tables["samples"].add(DEFAULTS, *(cell(runs, *c) for c in _COLUMNS))
