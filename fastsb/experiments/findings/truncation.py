"""The truncation level K."""

from matplotlib.figure import Figure

from fastsb.estimators.plots import BLUE
from fastsb.experiments.findings import _image_common
from fastsb.experiments.findings._comparisons import Group, grouped
from fastsb.experiments.findings._content import Findings, Outcome, Plot, Results
from fastsb.experiments.findings._statistics import all_hold, change_in, column, largest
from fastsb.experiments.studies.image_protocol import NARROW

GROUPED = True
TITLE = "The truncation level K"
ABOUT = "The adaptive network of the image study on MNIST, with at most K layers."
CLAIMS = [
    ("E.4", "From K = 10 on, the truncation makes no difference to the performance."),
    ("E.4", "From K = 10 on, it makes no difference to the time for training or prediction."),
]
_SCORES = {"error": "test error", "log_likelihood": "log-likelihood"}
_COSTS = {"epoch_seconds": "time for an epoch", "prediction_seconds": "time to predict"}
add_defaults = _image_common.add_defaults


def departures(preset: str) -> list[str]:
    return [f"The width is {NARROW[preset]}.", *_image_common.departures(preset)]


def _unmoved(group: Group, scores: dict[str, str]) -> Outcome:
    larger = [setting for setting in group if int(setting.removeprefix("K = ")) > 10]
    changes = {
        f"{name} at {setting}": change_in(group[setting], group["K = 10"], key)
        for key, name in scores.items()
        for setting in larger
    }
    holds, counts = all_hold([same for _, same in changes.values()])
    moved = ", ".join(f"{change:+.0%} in the {what}" for what, (change, _) in changes.items())
    return Outcome(
        holds,
        f"Against K = 10: {moved}. {counts}",
        f"{largest(change for change, _ in changes.values())} at most",
    )


def _figure(group: Group) -> Figure:
    figure = Figure(figsize=(11, 3), layout="constrained")
    shown = {"error": "test error"} | {key: f"{name}, s" for key, name in _COSTS.items()}
    for axes, (key, name) in zip(figure.subplots(1, 3), shown.items(), strict=True):
        for setting, runs in group.items():
            axes.bar(setting, column(runs, key).mean(), color=BLUE, alpha=0.3)
            axes.plot([setting] * len(runs), column(runs, key), ".", color=BLUE)
        axes.set_title(name)
    return figure


def read(results: Results) -> Findings:
    groups = grouped(results)
    (group,) = groups.values()
    table = _image_common.variants(groups, "Times are of one core, with an epoch at batch 256.")
    plot = Plot("A dot for each seed, and a bar to their mean.", _figure(group))
    outcomes = [_unmoved(group, _SCORES), _unmoved(group, _COSTS)]
    return Findings(
        _image_common.fair_to_the_authors(outcomes, results),
        {"truncation": table},
        {"truncation": plot},
    )
