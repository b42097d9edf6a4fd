"""The width M, and the keep rates in training."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fastsb.experiments.findings import _image_common
from fastsb.experiments.findings._comparisons import TITLES, Group, derived, grouped, together
from fastsb.experiments.findings._content import Findings, Outcome, Plot, Results, first
from fastsb.experiments.findings._statistics import (
    all_hold,
    cell,
    change_in,
    exceeds,
    largest,
    means,
)
from fastsb.nn import MIN_KEEP_RATE

GROUPED = True
TITLE = "The width M"
ABOUT = "The adaptive network of the image study, with other numbers of feature maps in a layer."
CLAIMS = [
    ("E.3", "The test error is stable in the width M."),
    ("E.3", "A wider network ends with lower keep rates."),
]
_LEAST_PUBLISHED = 64
add_defaults = _image_common.add_defaults


def departures(preset: str) -> list[str]:
    narrow = (
        "Only MNIST is run, at widths below the supplement's least, 64. A narrower network that "
        "does worse therefore leaves the first claim open."
    )
    return [narrow] * (preset != "paper") + _image_common.departures(preset)


def _stable(group: Group) -> Outcome:
    *narrower, (label, widest) = group.items()
    changes = {setting: change_in(runs, widest, "error") for setting, runs in narrower}
    cases = [
        same if int(setting.removeprefix("M = ")) >= _LEAST_PUBLISHED else same or None
        for setting, (_, same) in changes.items()
    ]
    moved = ", ".join(f"{change:+.0%} at {setting}" for setting, (change, _) in changes.items())
    return Outcome(
        all_hold(cases)[0],
        f"From that at {label}, the error moves by {moved}.",
        f"error {largest(change for change, _ in changes.values())} at most",
    )


def _compact(group: Group) -> Outcome:
    group = derived(group, "layers", lambda run: sum(run["keep_rates"]))
    narrowest, *_, widest = group.values()
    sums = ", ".join(f"{cell(runs, 'layers', 2)} at {setting}" for setting, runs in group.items())
    return Outcome(
        exceeds(narrowest, widest, "layers"),
        f"The keep rates add up to {sums}.",
        f"they add up to {means(group.values(), 'layers')}",
    )


def _figure(groups: dict[str, Group]) -> Figure:
    columns = max(map(len, groups.values()))
    figure = Figure(figsize=(1 + 3.6 * columns, 3.1 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), columns, sharex=True, sharey=True, squeeze=False)
    for row, (name, group) in zip(panels, groups.items(), strict=True):
        for axes, (setting, runs) in zip(row, group.items(), strict=False):
            run = first(runs)
            rates = np.ma.masked_less(np.array(run["rates"]).T, MIN_KEEP_RATE)
            for k, layer in enumerate(rates):
                label = f"layer {k + 1}" if layer.count() else None
                axes.plot(run["shares"], layer, color=colormaps["tab10"](k), label=label)
            axes.axhline(MIN_KEEP_RATE, color="grey", linestyle=":", linewidth=1)
            axes.set(title=f"{TITLES.get(name, name)}, {setting}", ylim=(0, 1.02))
    figure.supxlabel("share of the run", size="medium")
    figure.supylabel("keep rate π", size="medium")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def read(results: Results) -> Findings:
    groups = grouped(results)
    outcomes = [together((n, rule(g)) for n, g in groups.items()) for rule in (_stable, _compact)]
    about = "Depth counts the layers with a keep rate of 0.05 or more."
    table = _image_common.variants(groups, about)
    caption = "The keep rates in one run. A layer is dropped from the plot while it is below 0.05."
    return Findings(
        _image_common.fair_to_the_authors(outcomes, results),
        {"width": table},
        {"width": Plot(caption, _figure(groups))},
    )
