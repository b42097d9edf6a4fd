"""The curves of error against the weights kept, for SB-LWTA and its baselines."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from fastsb.experiments.findings import compression
from fastsb.experiments.findings._comparisons import Group, grouped, together
from fastsb.experiments.findings._content import Findings, Outcome, Plot, Results, Runs, Table
from fastsb.experiments.findings._statistics import all_hold, column, no_worse, paired, percent
from fastsb.experiments.studies.compression import UNIT_GATES

GROUPED = True
TITLE = "Error against size"
ABOUT = (
    "Each method is trained and pruned as in the compression study, under several weights on its "
    "KL term. That gives a curve of the test error against the weights kept. Two methods are "
    "compared by their mean error over the sizes that both curves reach, interpolated in the "
    "logarithm of the size. Unit gates are fastsb's addition, and no verdict rests on them."
)
CLAIMS = [("implied", "For the same number of weights, SB-LWTA-2 is as accurate as the baselines.")]
_NAMES = compression.NAMES | {UNIT_GATES: "SB-LWTA-2 with unit gates (ours)"}
_COMPARED_SIZES = 9

Curve = list[Runs]  # A curve holds the runs for each weight on the KL term.


def departures(preset: str) -> list[str]:
    return ["The supplement has no such curves. Training is as in the compression study."]


def _curves(group: Group) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for setting, runs in group.items():
        curves.setdefault(setting.partition(" x ")[0], []).append(runs)
    return curves


def _points(curve: Curve, seed: int) -> np.ndarray:
    """Return the logarithms of the sizes in rising order, and below them their errors."""
    runs = [point[seed] for point in curve]
    return np.array(sorted((np.log(max(run["kept"], 1e-9)), run["error"]) for run in runs)).T


def errors_at_equal_size(first: Curve, second: Curve) -> tuple[Runs, Runs]:
    """Return both curves' mean errors, for each seed in which their sizes overlap."""
    errors: tuple[Runs, Runs] = {}, {}
    for seed in sorted(set.intersection(*map(set, first + second))):
        points = _points(first, seed), _points(second, seed)
        least, most = max(sizes[0] for sizes, _ in points), min(sizes[-1] for sizes, _ in points)
        for runs, curve in zip(errors, points, strict=True) if least <= most else ():
            sizes = np.linspace(least, most, _COMPARED_SIZES)
            runs[seed] = {"error": np.interp(sizes, *curve).mean()}
    return errors


def _against_baselines(curves: dict[str, Curve]) -> Outcome:
    cases, gaps = [], []
    for method, name in compression.BASELINES.items():
        ours, theirs = errors_at_equal_size(curves["sb_lwta_2"], curves[method])
        cases.append(no_worse(ours, theirs, "error") if ours else None)
        gap = f"{100 * paired(ours, theirs, 'error').mean():+.2f}" if ours else "no overlap"
        gaps.append(f"{gap} ({name})")
    number = f"points of error: {', '.join(gaps)}"
    return Outcome(all_hold(cases)[0], f"Its excess in {number}.", number)


def _table(network: str, curves: dict[str, Curve]) -> Table:
    rows = [
        [_NAMES[method], f"{column(runs, 'kl_weight')[0]:g}", str(len(runs))]
        + [percent(runs, key) for key in ("error", "kept")]
        for method, curve in curves.items()
        for runs in curve
    ]
    caption = f"{compression.NETWORKS[network]}, on the test images."
    return Table(caption, ["Method", "KL weight", "Seeds", "Error, %", "r_W, %"], rows)


def _figure(networks: dict[str, dict[str, Curve]]) -> Figure:
    figure = Figure(figsize=(3 + 5 * len(networks), 3.8), layout="constrained")
    for i, (network, curves) in enumerate(networks.items()):
        axes = figure.add_subplot(1, len(networks), i + 1, xscale="log")
        for method, curve in curves.items():
            sizes, errors = ([100 * column(runs, k) for runs in curve] for k in ("kept", "error"))
            style = "s--" if method in compression.BASELINES else "o-"
            means = ([part.mean() for part in values] for values in (sizes, errors))
            (line,) = axes.plot(*means, style, label=_NAMES[method])
            axes.plot(np.hstack(sizes), np.hstack(errors), ".", color=line.get_color(), alpha=0.4)
        title = compression.NETWORKS[network]
        axes.set(title=title, xlabel="weights kept, %", ylabel="test error, %")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def read(results: Results) -> Findings:
    networks = {network: _curves(group) for network, group in grouped(results).items()}
    outcome = together(
        (compression.NETWORKS[network], _against_baselines(curves))
        for network, curves in networks.items()
    )
    tables = {f"tradeoff-{name}": _table(name, curves) for name, curves in networks.items()}
    plot = Plot("A line joins the means, and each dot is one seed.", _figure(networks))
    return Findings([outcome], tables, {"tradeoff": plot})
