"""Continual learning."""

import numpy as np
from matplotlib.figure import Figure

from fastsb.experiments.findings._comparisons import Group, derived, grouped, matches, together
from fastsb.experiments.findings._content import (
    DEFAULTS,
    Findings,
    Outcome,
    Plot,
    Results,
    Runs,
    Table,
)
from fastsb.experiments.findings._published import NAMES
from fastsb.experiments.findings._statistics import (
    NO_RESULTS,
    cell,
    exceeds,
    means,
    percent,
    spread,
)
from fastsb.experiments.studies import WITH_DEFAULTS
from fastsb.experiments.studies.continual import KINDS, PLAIN, TASKS, WITH_AUTHORS_STICKS
from fastsb.models import DROPOUTS

GROUPED = True
TITLE = "Continual learning"
ABOUT = (
    "Five tasks, each MNIST under a permutation of its pixels or a rotation, learned in turn with "
    "one head and no replay. The supplement gives the protocol and the main text its results, so "
    "the claims are implied."
)
CLAIMS = [
    *(
        ("C.4, implied", f"On {kind} MNIST its average accuracy matches or beats the dropouts'.")
        for kind in KINDS
    ),
    ("C.4, implied", "It forgets no more than the dropouts do."),
    ("C.4, implied", "The network grows as tasks arrive."),
]
_NAMES = NAMES | {PLAIN: "No dropout"}
_DEFAULTS_DECAY = (
    "fastsb's defaults have AdamW and a batch of 128, but the same decay of the learning rate from "
    "task to task, which leaves them little for the last."
)
_SIZES = ("depth", "Layers"), ("live_units", "Live units")


def departures(preset: str) -> list[str]:
    batch, sticks = (
        "64; its source has 16",
        "Two sticks start open, and all are learned as logarithms",
    )
    if preset in WITH_AUTHORS_STICKS:
        batch = "16, as in its source"
        sticks = "Its sticks start at the prior and, like the authors', learn through a softplus"
    return [
        f"The supplement gives no batch size. Here it is {batch}.",
        "Reducing the learning rate by 0.25 after a task is read as multiplying it by 0.25. "
        "Momentum starts afresh with each task.",
        "The first task is MNIST itself, and the rotations are by 0, 45, 90, 135 and 180 degrees.",
        "No network has batch norm, which C.4 alone does not mention. Every method masks its input "
        "layer and counts it in its depth. Pixels are in [0, 1].",
        "MC dropout's rate is chosen for each seed on the last 10% of the training images, on "
        "which no method trains; a rate at which training diverges is passed over. The other "
        "methods have nothing tuned.",
        f"The adaptive network is truncated at 20 layers. {sticks}.",
        *[_DEFAULTS_DECAY] * (preset in WITH_DEFAULTS),
    ]


def _against_dropouts(group: Group, key: str, name: str) -> Outcome:
    group = derived(group, "error", lambda run: 1 - run["average_accuracy"])
    return matches(group["adaptive"], {NAMES[m]: group[m] for m in DROPOUTS}, {key: name})


def _after(runs: Runs, task: int) -> Runs:
    return {seed: run["sizes"][task] for seed, run in runs.items()}


def _grows(runs: Runs) -> Outcome:
    start, end = _after(runs, 0), _after(runs, -1)
    sizes = (
        f"{cell(r, 'depth', 1)} layers and {cell(r, 'live_units', 0)} units" for r in (start, end)
    )
    holds = exceeds(end, start, "live_units")
    evidence = "{} after the first task, and {} after the last.".format(*sizes)
    number = f"{means([start], 'live_units', 0)} to {means([end], 'live_units', 0)} units"
    return Outcome(holds, evidence, number)


def _scores(runs: Runs) -> list[str]:
    final = 100 * np.array([run["accuracy"][-1] for run in runs.values()])
    overall = (percent(runs, key, 1) for key in ("average_accuracy", "forgetting"))
    return [*(spread(task, 1) for task in final.T), *overall]


def _sizes(runs: Runs, key: str) -> list[str]:
    return [cell(_after(runs, task), key, 1) for task in range(TASKS)]


def _accuracies(groups: dict[str, Group]) -> Table:
    rows = []
    for kind, group in groups.items():
        for method, runs in group.items():
            rates = sorted({run["chosen"]["p"] for run in runs.values() if run["chosen"]})
            name = _NAMES[method] + f" (p = {', '.join(map(str, rates))})" * bool(rates)
            rows.append([kind.capitalize(), name, *_scores(runs)])
    header = ["Tasks", "Method", *(f"Task {i + 1}" for i in range(TASKS)), "Average", "Forgetting"]
    return Table("Test accuracy in % after the last task, and forgetting in points.", header, rows)


def _depths(groups: dict[str, Group]) -> Table:
    rows = [
        [kind.capitalize(), name, *_sizes(g["adaptive"], key)]
        for kind, g in groups.items()
        for key, name in _SIZES
    ]
    header = ["Tasks", "Size", *(f"After task {i + 1}" for i in range(TASKS))]
    return Table("The adaptive network's size, with its input layer.", header, rows)


def _figure(groups: dict[str, Group]) -> Figure:
    figure = Figure(figsize=(13, 0.5 + 2.7 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), TASKS, sharex=True, sharey="row", squeeze=False)
    for row, (kind, group) in zip(panels, groups.items(), strict=True):
        for i, axes in enumerate(row):
            for method, runs in group.items():
                later = np.mean([[a[i] for a in run["accuracy"][i:]] for run in runs.values()], 0)
                width = 2.6 if method == "adaptive" else 1.2
                axes.plot(range(i + 1, TASKS + 1), later, ".-", lw=width, label=_NAMES[method])
            axes.set(title=f"{kind.capitalize()}, task {i + 1}", xticks=range(1, TASKS + 1))
    figure.supxlabel("tasks learned", size="medium")
    figure.supylabel("test accuracy", size="medium")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def read(results: Results) -> Findings:
    groups = grouped(results)
    named = [(kind.capitalize(), group) for kind, group in groups.items()]
    errors = {k: _against_dropouts(group, "error", "average error") for k, group in groups.items()}
    outcomes = [
        *(errors.get(kind, NO_RESULTS) for kind in KINDS),
        together((n, _against_dropouts(group, "forgetting", "forgetting")) for n, group in named),
        together((n, _grows(group["adaptive"])) for n, group in named),
    ]
    tables = {"continual": _accuracies(groups), "continual-depth": _depths(groups)}
    plot = Plot("Each task's accuracy as later ones are learned.", _figure(groups))
    return Findings(outcomes, tables, {"continual": plot})


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for kind, runs in defaults.items():
        tables["continual"].add(kind.capitalize(), DEFAULTS, *_scores(runs))
        for key, name in _SIZES:
            label = f"{name} past the input layer, {DEFAULTS}"
            tables["continual-depth"].add(kind.capitalize(), label, *_sizes(runs, key))
