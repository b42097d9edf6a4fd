"""One adaptive run against a sweep."""

import numpy as np
from matplotlib.figure import Figure

from fastsb.estimators.plots import BLUE, RED
from fastsb.experiments.findings._content import (
    DEFAULTS,
    Findings,
    Outcome,
    Plot,
    Results,
    Runs,
    Table,
)
from fastsb.experiments.findings._statistics import (
    all_hold,
    as_likely,
    cell,
    clearly_above,
    paired,
    part,
    spread,
)

TITLE = "One adaptive run against a sweep"
ABOUT = (
    "An MLP, trained once on the paper's objective, against MC dropout on a grid of depths and "
    "rates. Every network has the default optimiser, the same steps and the same kernels. Held-out "
    "rows set each network's noise scale and choose the sweep's winner. The dropout networks take "
    "one sample a step and normalise their input layer; the adaptive one takes five and does not."
)
CLAIMS = [
    ("implied", "One adaptive run predicts as well as the winner of a sweep."),
    ("implied", "It takes less time than the sweep."),
]


_COLUMNS = ("log_likelihood", 2), ("rmse", None), ("depth", 1), ("seconds", 1)


def departures(preset: str) -> list[str]:
    return ["The supplement has no such experiment."]


def _winners(runs: Runs) -> Runs:
    """Return each split's best grid cell, with the seconds of its whole grid."""
    return {
        split: max(run["grid"], key=lambda entry: entry["held_out"])
        | {"seconds": sum(entry["seconds"] for entry in run["grid"])}
        for split, run in runs.items()
    }


def _medians(runs: Runs) -> Runs:
    """Return the grid's median scores, which a guess at the depth and the rate would
    typically get.
    """
    keys = "log_likelihood", "rmse", "depth", "seconds"
    return {
        split: {key: np.median([entry[key] for entry in run["grid"]]) for key in keys}
        for split, run in runs.items()
    }


def _figure(results: Results) -> Figure:
    columns = min(len(results), 4)
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(4.3 * columns + 0.5, 4 * rows), layout="constrained")
    for i, (name, runs) in enumerate(results.items()):
        axes = figure.add_subplot(rows, columns, i + 1)

        def centre(entries: Runs) -> np.ndarray:
            return np.mean([[e["seconds"], e["log_likelihood"]] for e in entries.values()], 0)

        grids = part(runs, "grid")
        count = len(next(iter(grids.values())))
        cells = np.array([centre(part(grids, j)) for j in range(count)])  # type: ignore[arg-type]
        axes.plot(*cells.T, "o", color="0.65", markersize=4, label="one cell of the grid")
        axes.plot(*centre(_winners(runs)), "s", color=RED, label="the sweep's winner")
        axes.plot(*centre(part(runs, "adaptive")), "*", color=BLUE, ms=14, label="adaptive")
        axes.set(title=name.capitalize(), xlabel="seconds on one core", xlim=(0, None))
        axes.set_ylabel("test log-likelihood")
    figure.axes[0].legend(frameon=False)
    return figure


def read(results: Results) -> Findings:
    ours = {name: part(runs, "adaptive") for name, runs in results.items()}
    winners = {name: _winners(runs) for name, runs in results.items()}
    behind = [name for name in ours if clearly_above(winners[name], ours[name], "log_likelihood")]
    gains = {name: paired(ours[name], winners[name], "log_likelihood") for name in ours}
    gaps = (f"{name} {spread(set_gains, 2)}" for name, set_gains in gains.items())
    ratios = [winners[n][s]["seconds"] / run["seconds"] for n in ours for s, run in ours[n].items()]
    outcomes = [
        Outcome(
            all_hold([as_likely(ours[name], winners[name]) for name in ours])[0],
            f"Clearly behind on {len(behind)} of {len(ours)} sets. Its test log-likelihood less "
            f"the winner's: {', '.join(gaps)}.",
            f"{', '.join(f'{set_gains.mean():+.2f}' for set_gains in gains.values())} nats",
        ),
        Outcome(
            min(ratios) > 1,
            f"The sweep takes {spread(ratios, 1)} times as long.",
            f"{np.mean(ratios):.0f} times less",
        ),
    ]
    rows = [
        [name.capitalize(), contender, *(cell(runs, *c) for c in _COLUMNS)]
        for name in results
        for contender, runs in (
            ("adaptive", ours[name]),
            ("the sweep's winner", winners[name]),
            ("the grid's median", _medians(results[name])),
        )
    ]
    table = Table(
        "Depths count residual layers. The winner's time is that of the whole sweep.",
        ["Data", "Network", "Test log-likelihood", "Test RMSE", "Depth", "Seconds"],
        rows,
    )
    plot = Plot("Quality against total time, as means over the splits.", _figure(results))
    return Findings(outcomes, {"sweep": table}, {"sweep": plot})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for name, runs in defaults.items():
        cells = (cell(part(runs, "adaptive"), *c) for c in _COLUMNS)
        tables["sweep"].add(name.capitalize(), DEFAULTS, *cells)
