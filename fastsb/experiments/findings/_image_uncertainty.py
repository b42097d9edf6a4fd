"""Table 6 and Figure 14: telling images out of distribution by the predictive entropy."""

import numpy as np
from matplotlib.figure import Figure

from fastsb.experiments.findings._comparisons import TITLES, Group, derived, matches
from fastsb.experiments.findings._content import Outcome, Runs, Table, first
from fastsb.experiments.findings._published import AUROC, NAMES
from fastsb.experiments.findings._statistics import (
    NO_RESULTS,
    all_hold,
    cell,
    clearly_above,
    column,
    exceeds,
    reaches,
    spread,
)
from fastsb.experiments.studies.inspection import REJECTED

CLAIMS = [
    ("E.6", "On MNIST its AUROC matches or beats those of the single networks of Table 6."),
    ("E.6", "On CIFAR-10 against SVHN it reaches the AUROC of Table 6."),
    ("E.6", "There the ensemble rejects best, and the method beats DUN at high rejection rates."),
]
_SINGLE_NETWORKS = "mc_dropout", "concrete_dropout", "stochastic_depth", "dun"


def measured(groups: dict[str, Group]) -> dict[str, Group]:
    return {name: group for name, group in groups.items() if "auroc" in first(group["adaptive"])}


def reaches_table_6(name: str, runs: Runs) -> Outcome:
    mean, deviation = AUROC[name, "adaptive"]
    holds = reaches(column(runs, "auroc"), mean, deviation)
    evidence = f"{cell(runs, 'auroc', 3)}, against {mean} ± {deviation} published."
    return Outcome(holds, evidence, f"{cell(runs, 'auroc', 3)} against {mean} ± {deviation}")


def _rejects(group: Group) -> Outcome:
    high = REJECTED >= 0.5
    group = derived(group, "area", lambda run: np.mean(run["rejection"]))
    group = derived(group, "high", lambda run: np.array(run["rejection"])[high].mean())
    best = max(group, key=lambda method: column(group[method], "area").mean())
    ours, theirs = group["adaptive"], group["dun"]
    is_beaten = clearly_above(group[best], group["ensemble"], "area")
    leads = True if best == "ensemble" else False if is_beaten else None
    return Outcome(
        all_hold([leads, exceeds(ours, theirs, "high")])[0],
        f"{NAMES[best]} has the highest curve. With half or more rejected, the method's accuracy "
        f"is {cell(ours, 'high', 3)} and DUN's {cell(theirs, 'high', 3)}.",
        f"best: {NAMES[best]}",
    )


def outcomes(groups: dict[str, Group]) -> list[Outcome]:
    """Judge the claims, given the groups that have an AUROC and are not undertrained."""
    digits, colour = [NO_RESULTS], [NO_RESULTS] * 2
    if group := groups.get("mnist"):
        group = derived(group, "missed", lambda run: 1 - run["auroc"])
        rivals = {NAMES[method]: group[method] for method in _SINGLE_NETWORKS}
        ours = group["adaptive"]
        digits = [matches(ours, rivals, {"missed": "1 - AUROC"})]
    if group := groups.get("cifar10"):
        colour = [reaches_table_6("cifar10", group["adaptive"]), _rejects(group)]
    return digits + colour


def cells(name: str, method: str, runs: Runs) -> list[str]:
    theirs = AUROC.get((name, method))
    halves = column(runs, "rejection")[:, np.searchsorted(REJECTED, 0.5)]
    published = "{:.3f} ± {:.3f}".format(*theirs) if theirs else ""
    return [cell(runs, "auroc", 3), published, spread(halves, 3)]


def table(groups: dict[str, Group]) -> Table:
    rows = [
        [TITLES.get(name, name), NAMES[method], *cells(name, method, runs)]
        for name, group in groups.items()
        for method, runs in group.items()
    ]
    caption = "Table 6. MNIST is set against Fashion-MNIST, and CIFAR-10 against SVHN."
    return Table(caption, ["Set", "Method", "AUROC", "Published", "Accuracy, half rejected"], rows)


def figure(groups: dict[str, Group]) -> Figure:
    drawing = Figure(figsize=(2 + 6 * len(groups), 4.4), layout="constrained")
    for i, (name, group) in enumerate(groups.items()):
        axes = drawing.add_subplot(1, len(groups), i + 1)
        best = np.minimum(first(group["adaptive"])["familiar_share"] / (1 - REJECTED), 1)
        axes.plot(100 * REJECTED, best, color="black", label="The most possible")
        for method, runs in group.items():
            width = 2.6 if method == "adaptive" else 1.2
            accuracy = column(runs, "rejection").mean(0)
            axes.plot(100 * REJECTED, accuracy, lw=width, label=NAMES[method])
        axes.set(title=TITLES.get(name, name), xlabel="images rejected, %", ylabel="accuracy")
    drawing.legend(*drawing.axes[0].get_legend_handles_labels(), loc="outside right center")
    return drawing
