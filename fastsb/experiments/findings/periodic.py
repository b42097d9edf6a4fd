"""The periodic function."""

import numpy as np
from matplotlib.figure import Figure

from fastsb.experiments import _panels
from fastsb.experiments.findings import _growth
from fastsb.experiments.findings._content import DEFAULTS, Findings, Outcome, Plot, Results, Table
from fastsb.experiments.findings._statistics import (
    all_hold,
    cell,
    more_likely,
    paired,
    part,
)
from fastsb.experiments.studies.synthetic_protocol import GRID, SIZES, generate

TITLE = "The periodic function"
ABOUT = (
    "One function, seen through 16, 400 and 1,600 noisy points. Each seed has data of its own. "
    "MC dropout gets the depth that the adaptive network inferred. Depths count the input layer. "
    "SGD at a constant rate ends on a noisy step, which accounts for the wide spreads. "
    + _growth.OWN_DEPTH
)
CLAIMS = [
    ("C.1", "At each size the method predicts better than dropout of the same depth."),
    ("A", "The ELBO that training raises is a lower bound on Theorem 1's BIC score."),
]
_COLUMNS = ("depth", 1), ("live_units", 0), ("rmse", 3), ("log_likelihood", 2), ("coverage", 2)


def departures(preset: str) -> list[str]:
    return [
        *_growth.DEPARTURES,
        "Dropout's rate is chosen from the published four on 500 fresh points. Its input layer is "
        "not masked, and it has at least one residual layer.",
        "The sizes come from the authors' code.",
    ]


def _figure(ours: Results, dropout: Results) -> Figure:
    figure = Figure(figsize=(13, 9), layout="constrained")
    bars, grids, bands, rivals = figure.subplots(4, len(ours), height_ratios=[1, 1, 2.4, 2.4])
    _growth.draw_structures(bars, grids, {label: runs.get(0) for label, runs in ours.items()})
    for label, rows, band, rival in zip(ours, SIZES, bands, rivals, strict=True):
        if 0 in ours[label]:
            data = generate({"rows": rows, "seed": 0})
            _panels.band(band, data, GRID, *ours[label][0]["band"])
            _panels.band(rival, data, GRID, *dropout[label][0]["band"])
            band.set_title("adaptive")
            rival.set_title(f"MC dropout, p = {dropout[label][0]['p']}")
    if 0 in ours[label]:
        band.legend(loc="upper center", ncols=2, frameon=False)
    return figure


def read(results: Results) -> Findings:
    ours, dropout = (
        {label: part(runs, name) for label, runs in results.items()}
        for name in ("adaptive", "dropout")
    )
    wins = [more_likely(ours[label], dropout[label]) for label in ours]
    # A rare fit that misses badly moves the mean by several nats, so the median stands beside it.
    gains = [paired(ours[label], dropout[label], "log_likelihood") for label in ours]
    mean, median = (", ".join(f"{of(g):+.2f}" for g in gains) for of in (np.mean, np.median))
    against = (
        f"{label}: {cell(ours[label], 'log_likelihood', 2)} against "
        f"{cell(dropout[label], 'log_likelihood', 2)}"
        for label in ours
    )
    bounded = [run["elbo"] <= run["bic"] for runs in ours.values() for run in runs.values()]
    outcomes = [
        Outcome(
            all_hold(wins)[0],
            f"Clearly better at {wins.count(True)} of {len(ours)} sizes, and too noisy to tell at "
            f"{wins.count(None)}. Test log-likelihood at {'; '.join(against)}.",
            f"{mean} nats (medians {median})",
        ),
        Outcome(
            all(bounded),
            f"The ELBO is below the BIC in {sum(bounded)} of {len(bounded)} runs. They share the "
            "likelihood term, so the bound needs the sticks' KL to exceed |Z| / 2 ln(N / 2π), "
            "and nothing in the objective ties the one to the other.",
            f"in {sum(bounded)} of {len(bounded)} runs",
        ),
    ]
    rows = [
        [label, name, *(cell(runs[label], *c) for c in (*_COLUMNS, ("bic", 0), ("elbo", 0)))]
        for label in ours
        for name, runs in (("adaptive", ours), ("MC dropout", dropout))
    ]
    header = ["Data", "Method", "Depth", "Units in Z", "Test RMSE", "Test log-likelihood"]
    table = Table(
        "The noise has scale 0.1. The BIC and the ELBO are in nats, on the training "
        "rows; all of dropout's units count in Z, and it has no KL.",
        [*header, "90% coverage", "BIC", "ELBO"],
        rows,
    )
    caption = "Keep rates, one sampled structure, and the predictive bands, for seed 0."
    plot = Plot(caption, _figure(ours, dropout))
    return Findings(outcomes, {"periodic": table}, {"periodic": plot})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for label, runs in defaults.items():
        tables["periodic"].add(label, DEFAULTS, *(cell(runs, *c) for c in _COLUMNS))
