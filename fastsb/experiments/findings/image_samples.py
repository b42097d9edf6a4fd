"""The number of structures in a step, on images."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastsb.experiments.findings import _image_common
from fastsb.experiments.findings._comparisons import TITLES, Group, derived, grouped, together
from fastsb.experiments.findings._content import Findings, Outcome, Plot, Results
from fastsb.experiments.findings._statistics import all_hold, cell, exceeds, means, no_worse
from fastsb.experiments.studies.image_protocol import NARROW

GROUPED = True
TITLE = "The sample size S on images"
ABOUT = "The adaptive network of the image study, with S structures drawn for each step."
CLAIMS = [
    ("E.7", "The validation loss falls sooner with a larger S."),
    ("E.7", "A larger S ends at a validation loss that is no worse."),
]
add_defaults = _image_common.add_defaults


def departures(preset: str) -> list[str]:
    smaller = f"MNIST at a width of {NARROW[preset]} stands in for CIFAR-10 and SVHN, at fewer S."
    return [smaller] * (preset != "paper") + _image_common.departures(preset)


def _listed(group: Group) -> str:
    return ", ".join(f"{cell(runs, 'loss', 4)} at {setting}" for setting, runs in group.items())


def _sooner(group: Group) -> Outcome:
    group = derived(group, "loss", lambda run: run["validation_losses"][0])
    one, *_, most = group.values()
    return Outcome(
        exceeds(one, most, "loss"),
        f"After one epoch it is {_listed(group)}.",
        means(group.values(), "loss", 3),
    )


def _ends_well(group: Group) -> Outcome:
    group = derived(group, "loss", lambda run: min(run["validation_losses"]))
    one, *larger = group.values()
    holds, _ = all_hold([no_worse(runs, one, "loss") for runs in larger])
    return Outcome(
        holds, f"At its lowest it is {_listed(group)}.", means(group.values(), "loss", 3)
    )


def _figure(groups: dict[str, Group]) -> Figure:
    figure = Figure(figsize=(6 * len(groups), 3.6), layout="constrained")
    for i, (name, group) in enumerate(groups.items()):
        axes = figure.add_subplot(1, len(groups), i + 1)
        for setting, runs in group.items():
            curves = [run["validation_losses"] for run in runs.values()]
            losses = np.array([*zip(*curves, strict=False)])  # Runs may stop early.
            epochs = 1 + np.arange(len(losses))
            axes.plot(epochs, losses.mean(1), ".-", label=setting)
            axes.fill_between(epochs, losses.min(1), losses.max(1), alpha=0.15, lw=0)
        axes.set(title=TITLES.get(name, name), xlabel="epoch", ylabel="validation loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[0].legend(frameon=False)
    return figure


def read(results: Results) -> Findings:
    groups = grouped(results)
    outcomes = [together((n, rule(g)) for n, g in groups.items()) for rule in (_sooner, _ends_well)]
    table = _image_common.variants(groups, "Times are of one core, with an epoch at batch 256.")
    plot = Plot("The validation loss: the mean and the range over seeds.", _figure(groups))
    return Findings(
        _image_common.fair_to_the_authors(outcomes, results),
        {"image-samples": table},
        {"image-samples": plot},
    )
