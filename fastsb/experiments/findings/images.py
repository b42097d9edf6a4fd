"""Image classification, and what is read from the same networks."""

from fastsb.experiments.findings import _image_common, _image_costs, _image_maps, _image_uncertainty
from fastsb.experiments.findings._comparisons import (
    TITLES,
    Group,
    check_training,
    matches,
    together,
    unranked,
)
from fastsb.experiments.findings._content import (
    DEFAULTS,
    Findings,
    Outcome,
    Plot,
    Results,
    Table,
    first,
)
from fastsb.experiments.findings._published import NAMES
from fastsb.experiments.findings._statistics import cell
from fastsb.experiments.studies.image_protocol import SETS, WIDTHS
from fastsb.models import DROPOUTS, METHODS

GROUPED = True
TITLE = "Image classification"
ABOUT = (
    "The adaptive network against seven baselines, with the same width, epochs and optimiser. Each "
    "trains on the first 90% of the training images, without augmentation. The costs, the "
    "detection of foreign images and the feature maps come from the same networks. The paper's "
    "table of errors is in its main text, so none is quoted."
)
CLAIMS = [
    *(("E.3, E.8", f"On {t} the method matches or beats every baseline.") for t in TITLES.values()),
    ("D, implied", "Its calibration error matches or beats every baseline's."),
    *_image_costs.CLAIMS,
    *_image_uncertainty.CLAIMS,
    _image_maps.CLAIM,
]


def departures(preset: str) -> list[str]:
    always = [
        *_image_common.departures(preset),
        "Each member of the ensemble is trained by itself, for the epochs of any other network.",
        "On a CPU the costs are process time, taken while other jobs run on the other cores. IBP "
        "dropout and stochastic depth predict in one pass, as they are defined to.",
        "The supplement shows feature maps of CIFAR-10 at M = 256; here they are of every set.",
    ]
    if preset == "paper":
        return [*always, "A baseline's depth and own option come from a grid, in place of BOHB."]
    if preset == "gpu":
        return [*always, "No method is tuned. The baselines have five residual layers."]
    epochs = ", ".join(f"{TITLES.get(n, n)} {scale.epochs}" for n, scale in SETS[preset].items())
    return [
        f"The width is {WIDTHS[preset]}, where the supplement's starts at 64. Epochs: {epochs}.",
        "No method is tuned. The baselines have four residual layers and the zoo's defaults.",
        *(
            f"On {TITLES[name]} only these run: {', '.join(NAMES[m] for m in scale.methods)}."
            for name, scale in SETS[preset].items()
            if scale.methods != METHODS
        ),
        "SVHN is not run, nor therefore CIFAR-10 against SVHN.",
        *always,
    ]


def _against_baselines(group: Group, scores: dict[str, str]) -> Outcome:
    """Judge the method against the baselines that have run.

    Some of the baselines can refute a claim about all of them, but cannot confirm it.
    """
    rivals = {NAMES[method]: runs for method, runs in group.items() if method != "adaptive"}
    outcome = matches(group["adaptive"], rivals, scores)
    if outcome.holds and len(group) < len(METHODS):
        return outcome._replace(holds=None, evidence=f"{outcome.evidence} Not every baseline ran.")
    return outcome


def read(results: Results) -> Findings:
    groups, trained, notes = check_training(results, probe="mc_dropout")
    repeated = {name: group for name, group in trained.items() if len(group["adaptive"]) > 1}

    def accuracy(name: str) -> Outcome:
        if name not in trained:
            return unranked(name, notes)
        scores = {"error": "error", "log_likelihood": "log-likelihood"}
        outcome = _against_baselines(trained[name], scores)
        return outcome._replace(evidence=f"{outcome.evidence} {notes[name]}".strip())

    outcomes = [
        *map(accuracy, TITLES),
        together((n, _against_baselines(group, {"ece": "ECE"})) for n, group in repeated.items()),
        *_image_costs.outcomes(*next(iter(groups.items()))),
        *_image_uncertainty.outcomes(_image_uncertainty.measured(trained)),
        together(
            (name, _image_maps.outcome(group))
            for name, group in repeated.items()
            if group.keys() >= {*DROPOUTS}
        ),
    ]
    tables = {
        f"images-{name}": Table(
            f"{TITLES.get(name, name)}, on the test images. {notes[name]}".strip(),
            ["Method", "Seeds", *_image_common.SCORES],
            [[NAMES[m], str(len(runs)), *_image_common.scores(runs)] for m, runs in group.items()],
        )
        for name, group in groups.items()
    }
    tables["images-costs"], plots = _image_costs.table(groups), {}
    if measured := _image_uncertainty.measured(groups):
        tables["images-auroc"] = _image_uncertainty.table(measured)
        caption = (
            "Accuracy on familiar and foreign images together, as the most doubtful are rejected."
        )
        plots["rejection"] = Plot(caption, _image_uncertainty.figure(measured))
    if maps := _image_maps.figure(groups):
        caption = "What the last layer adds for the first test image: up to 12 of the maps in use."
        plots["maps"] = Plot(caption, maps)
    return Findings(_image_common.fair_to_the_authors(outcomes, results), tables, plots)


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    for name, runs in defaults.items():
        if f"images-{name}" not in tables:
            continue
        title, seconds = TITLES.get(name, name), (cell(runs, key, 1) for key in _image_costs.KEYS)
        tables[f"images-{name}"].add(DEFAULTS, str(len(runs)), *_image_common.scores(runs))
        tables["images-costs"].add(title, DEFAULTS, *seconds)
        if "auroc" in first(runs):
            scores = _image_uncertainty.cells(name, DEFAULTS, runs)
            tables["images-auroc"].add(title, DEFAULTS, *scores)
