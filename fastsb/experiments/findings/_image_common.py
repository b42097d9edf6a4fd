"""What the findings of the image studies share: their departures, and their table of scores."""

from fastsb.experiments.findings._comparisons import TITLES, Group
from fastsb.experiments.findings._content import DEFAULTS, Outcome, Results, Runs, Table, preset_of
from fastsb.experiments.findings._statistics import cell, percent
from fastsb.experiments.studies import PUBLISHED_SCALE

SCORES = ["Error, %", "Log-likelihood", "ECE, %"]


def departures(preset: str) -> list[str]:
    always = [
        "AdamW, K = 10 and the prior (1.1, 10) are those of the authors' code. The supplement "
        "gives no number of epochs, no K and no prior for images.",
        "The sticks, their start, the initialisation and the input layer are fastsb's. The mnist "
        "study has the authors'.",
        "Every method that samples predicts with 10 samples. ECE has 15 bins.",
    ]
    if preset in PUBLISHED_SCALE:
        return [*always, "A fit has at most 100 epochs, and ends with the best on validation."]
    return [
        "Training is short, and its learning rate decays to zero on a cosine where the "
        "supplement's is fixed. A fit is scored at its last epoch, not at its best on validation.",
        "The masks' temperature is 0.1, as in the synthetic experiments, where the authors' code "
        "has 0.5 for images. Four sticks start open.",
        *always,
    ]


def fair_to_the_authors(outcomes: list[Outcome], results: Results) -> list[Outcome]:
    """Return the outcomes without the refutations that come from runs below the published size."""
    is_full_size = preset_of(next(filter(None, results.values()))) in PUBLISHED_SCALE
    setting = None if is_full_size else "our narrower networks, shorter training and open start"
    return [outcome.unless_caused_by(setting) for outcome in outcomes]


def scores(runs: Runs) -> list[str]:
    return [percent(runs, "error"), cell(runs, "log_likelihood", 4), percent(runs, "ece")]


def _variant(name: str, setting: str, runs: Runs) -> list[str]:
    sizes = ("depth", 1), ("live_units", 0), ("epoch_seconds", 0), ("prediction_seconds", 1)
    cells = (cell(runs, *size) for size in sizes)
    return [TITLES.get(name, name), setting, str(len(runs)), *scores(runs), *cells]


def variants(groups: dict[str, Group], caption: str) -> Table:
    """Return a table of the adaptive method's results under each setting."""
    rows = [
        _variant(name, *setting_runs)
        for name, group in groups.items()
        for setting_runs in group.items()
    ]
    header = ["Set", "Setting", "Seeds", *SCORES, "Depth", "Live maps", "Epoch, s", "Prediction, s"]
    return Table(caption, header, rows)


def add_defaults(tables: dict[str, Table], results: Results, defaults: Results) -> None:
    """Add the rows of fastsb's defaults to a study's table of `variants`."""
    (table,) = tables.values()
    for name, runs in defaults.items():
        table.add(*_variant(name, DEFAULTS, runs))
