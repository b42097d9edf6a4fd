"""The spirals."""

import numpy as np
from matplotlib.figure import Figure

from fastsb.estimators.plots import BLUE, RED
from fastsb.experiments.findings import _growth
from fastsb.experiments.findings._content import DEFAULTS, Findings, Plot, Results, Table
from fastsb.experiments.findings._statistics import cell
from fastsb.experiments.studies.synthetic import DEGREES, spiral
from fastsb.experiments.studies.synthetic_protocol import generate

TITLE = "Spirals"
ABOUT = "Two arms, 200 training points and 1,800 test points. Each seed has data of its own."
CLAIMS = [("E.2", "A more tightly wound spiral gives more layers and more live units.")]
_COLUMNS = ("depth", 1), ("live_units", 0), ("error", 3), ("log_likelihood", 3)


def departures(preset: str) -> list[str]:
    return _growth.DEPARTURES


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    bars, grids, maps = figure.subplots(3, len(results), height_ratios=[1, 1, 3.4])
    shown = {label: runs.get(0) for label, runs in results.items()}
    _growth.draw_structures(bars, grids, shown)
    for axes, degrees, run in zip(maps, DEGREES, shown.values(), strict=True):
        if run:
            x, y = generate(spiral(degrees, 0))[:2]
            axis = np.linspace(-run["reach"], run["reach"], len(run["map"]))
            mesh = axes.pcolormesh(axis, axis, run["map"], cmap="RdBu", shading="gouraud")
            mesh.set_clim(-0.35, 1.35)
            axes.scatter(*x.T, 14, np.where(y, BLUE, RED), edgecolors="white", linewidths=0.4)
            axes.set_aspect("equal")
    return figure


def read(results: Results) -> Findings:
    table = Table(
        f"Depths count the input layer. {_growth.OWN_DEPTH}",
        ["Rotation", "Depth", "Live units", "Test error", "Test log-likelihood"],
        [[label, *(cell(runs, *c) for c in _COLUMNS)] for label, runs in results.items()],
    )
    caption = "Keep rates, one sampled structure, and each arm's probability, for seed 0."
    plot = Plot(caption, _figure(results))
    return Findings([_growth.grows(results)], {"spirals": table}, {"spirals": plot})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for label, runs in defaults.items():
        tables["spirals"].add(f"{label}, {DEFAULTS}", *(cell(runs, *c) for c in _COLUMNS))
