"""Sensitivity to the prior, to the sticks' start and to the seed."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from matplotlib.figure import Figure

from fastsb.estimators.plots import BLUE
from fastsb.experiments.findings import _growth, _statistics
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
    at_most,
    cell,
    change_in,
    column,
    exceeds,
    in_every_setting,
    largest,
    margin,
    means,
)
from fastsb.experiments.studies.synthetic import DEFAULT, PRIORS, SAME_DATA, STARTS, VARIANTS
from fastsb.experiments.studies.synthetic_protocol import SIZES

TITLE = "Depth, the data and the prior"
ABOUT = (
    "The periodic function again. The default has the script's prior, (1.1, 2). "
    "The variants of a seed share its data; 'same data' keeps the data of seed 0 and varies "
    "only the weights, batches and draws."
)
CLAIMS = [
    ("C.1", "More data give more layers and more live units."),
    ("C.1", "The three sizes give about 1, 3 and 4 layers (here: to within one layer)."),
    ("E.1", "The prior makes no difference to the performance, at any of the three sizes."),
    ("E.1", "The KL term holds the sticks nearer to their prior on few data than on many."),
    ("E.1", "It is the larger part of the ELBO on few data, and the likelihood is on many."),
    ("implied", "The inferred depth follows the data, not the sticks' start (to one layer)."),
    ("implied", "The inferred depth follows the data, not the seed (to one layer)."),
]
_PUBLISHED_DEPTHS = (1, 3, 4)
_ALL = [*VARIANTS, SAME_DATA]
_COLUMNS = ("depth", 1), ("rmse", 3)


def departures(preset: str) -> list[str]:
    return [
        *_growth.DEPARTURES,
        "The supplement states no prior for its experiment on depth, so that is judged under each.",
        "The published depths are read from the authors' figure.",
        "The priors of the supplement's Figure 9 were not available. These run from shallow, "
        "(1, 10), to deep, (4, 2).",
    ]


def _runs(results: Results, rows: int, variant: str) -> Runs:
    return results[f"{rows} points, {variant}"]


def _by_size(cells: Iterable[str]) -> str:
    return "; ".join(f"{rows} points: {text}" for rows, text in zip(SIZES, cells, strict=True))


def _near_published(series: Results) -> Outcome:
    """Judge whether our depths are near the published ones.

    The published depths are of one run, so they may differ from our mean as a run does.
    """
    cases: list[bool | None] = []
    for runs, published in zip(series.values(), _PUBLISHED_DEPTHS, strict=True):
        depths = column(runs, "depth")
        excess = abs(depths.mean() - published) - 1
        of_one_run = margin(depths) * math.sqrt(len(depths) + 1)
        cases.append(True if excess <= 0 else False if excess > of_one_run else None)
    evidence = f"Depths {', '.join(cell(runs, 'depth', 1) for runs in series.values())}."
    return Outcome(all_hold(cases)[0], evidence, f"{means(series.values(), 'depth')} layers")


def _under_every_prior(results: Results, rule: Callable[[Results], Outcome]) -> Outcome:
    outcomes = {
        prior: rule({f"{rows} points": _runs(results, rows, prior) for rows in SIZES})
        for prior in (DEFAULT, *PRIORS)
    }
    joined = in_every_setting(outcomes.values(), "the prior")
    by_prior = "; ".join(f"{prior}: {o.verdict}, {o.number}" for prior, o in outcomes.items())
    return joined._replace(evidence=f"{joined.evidence} By prior, {by_prior}.")


def _prior(results: Results) -> Outcome:
    changes = [
        {v: change_in(_runs(results, n, v), _runs(results, n, DEFAULT), "rmse") for v in PRIORS}
        for n in SIZES
    ]
    holds, counts = all_hold([same for size in changes for _, same in size.values()])
    moved = _by_size(", ".join(f"{change:+.0%}" for change, _ in size.values()) for size in changes)
    return Outcome(
        holds,
        f"The test RMSE under {', '.join(PRIORS)} moves from the default's at {moved}. {counts}",
        f"RMSE {largest(change for size in changes for change, _ in size.values())} at most",
    )


def _balance(results: Results) -> list[Outcome]:
    terms = [
        {
            seed: {"fit": (fit := run["training_log_likelihood"]), "kl": fit - run["elbo"]}
            for seed, run in _runs(results, rows, DEFAULT).items()
        }
        for rows in SIZES
    ]
    few, *_, many = (column(runs, "kl") - np.abs(column(runs, "fit")) for runs in terms)
    kls, fits = (_by_size(cell(runs, key, 1) for runs in terms) for key in ("kl", "fit"))
    return [
        Outcome(
            exceeds(terms[-1], terms[0], "kl"),
            f"The KL, in nats, at {kls}.",
            f"{means(terms, 'kl', 0)} nats",
        ),
        Outcome(
            all_hold([at_most(-few, 0), at_most(many, 0)])[0],
            f"Beside that KL, the log-likelihood at {fits}. Its size depends on the targets' unit.",
            f"log-likelihood {means(terms, 'fit', 0)} nats",
        ),
    ]


def _start(results: Results) -> Outcome:
    closed, opened = ([_runs(results, rows, variant) for rows in SIZES] for variant in STARTS)
    gaps = [_statistics.paired(a, b, "depth") for a, b in zip(opened, closed, strict=True)]
    depths = (
        f"{cell(a, 'depth', 1)} and {cell(b, 'depth', 1)}"
        for a, b in zip(closed, opened, strict=True)
    )
    return Outcome(
        all_hold([at_most(gap * np.sign(gap.mean()), 1) for gap in gaps])[0],
        f"Depths with {' and with '.join(STARTS)}, at {_by_size(depths)}.",
        f"{max(abs(gap.mean()) for gap in gaps):.1f} layers apart at most",
    )


def _seed(results: Results) -> Outcome:
    series = [_runs(results, rows, SAME_DATA) for rows in SIZES]
    depths = [column(runs, "depth") for runs in series]
    ranges = (
        f"depth {depth.min():.1f} to {depth.max():.1f}, test RMSE {cell(runs, 'rmse')}"
        for depth, runs in zip(depths, series, strict=True)
    )
    widest = float(max(map(np.ptp, depths)))
    return Outcome(widest <= 1, f"At {_by_size(ranges)}.", f"{widest:.2f} layers apart at most")


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(13, 6), layout="constrained")
    axes = figure.subplots(2, len(SIZES), sharey=True)
    for (row, size), panel in np.ndenumerate(axes):
        key, name = (("rmse", "test RMSE"), ("depth", "depth"))[row]
        for place, variant in enumerate(_ALL):
            values = column(_runs(results, SIZES[size], variant), key)
            panel.plot(values, place + np.linspace(-0.2, 0.2, len(values)), ".", color=BLUE)
            panel.plot(values.mean(), place, "|", color="black", markersize=14)
        panel.set(title=f"{SIZES[size]} points" * (not row), xlabel=name, xlim=(0, None))
        panel.grid(axis="y", color="0.92")
    axes[0, 0].set_yticks(range(len(_ALL)), _ALL)
    axes[0, 0].invert_yaxis()
    return figure


def read(results: Results) -> Findings:
    columns = [(n, c) for c in _COLUMNS for n in SIZES]
    table = Table(
        "By the number of points. Depths count the input layer only where it is masked.",
        ["Variant", *(f"{name}, {n}" for name in ("Depth", "Test RMSE") for n in SIZES)],
        [[v, *(cell(_runs(results, n, v), *c) for n, c in columns)] for v in _ALL],
    )
    plot = Plot("A dot for each seed, and a bar at their mean.", _figure(results))
    outcomes = [_under_every_prior(results, rule) for rule in (_growth.grows, _near_published)]
    outcomes += [_prior(results), *_balance(results), _start(results), _seed(results)]
    return Findings(outcomes, {"sensitivity": table}, {"sensitivity": plot})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    if len(defaults) == len(SIZES):
        cells = (cell(runs, *c) for c in _COLUMNS for runs in defaults.values())
        tables["sensitivity"].add(DEFAULTS, *cells)
