"""MNIST with the authors' settings."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastsb.estimators.plots import BLUE
from fastsb.experiments.findings import _image_common
from fastsb.experiments.findings._content import Findings, Plot, Results, Runs, Table, first
from fastsb.experiments.findings._image_uncertainty import reaches_table_6
from fastsb.experiments.findings._statistics import cell
from fastsb.experiments.studies.images import AUTHORS_EPOCHS

TITLE = "MNIST with the authors' settings"
ABOUT = (
    "The adaptive network at the authors' width of 64. It has the supplement's optimiser settings "
    "and max pooling. From their code it has AdamW, torch's initialisation, a batch-normalised and "
    "masked input layer, a temperature of 0.5, and softplus sticks that start at the prior."
)
CLAIMS = [("E.6", "On MNIST against Fashion-MNIST the method reaches the AUROC of Table 6.")]


def departures(preset: str) -> list[str]:
    shorter = f"Training is shorter than the {AUTHORS_EPOCHS} epochs of the authors' code."
    always = "A fit ends with its best epoch on validation, and predicts with 10 samples."
    return [shorter] * (preset != "paper") + [always]


def _figure(runs: Runs) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch", ylabel="validation loss", yscale="log")
    for losses in (run["validation_losses"] for run in runs.values()):
        axes.plot(range(1, len(losses) + 1), losses, ".-", color=BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def read(results: Results) -> Findings:
    (runs,) = results.values()
    epochs = len(first(runs)["validation_losses"])
    shorter = f"our {epochs} epochs" if epochs < AUTHORS_EPOCHS else None
    sizes = (cell(runs, *column) for column in (("auroc", 3), ("depth", 1), ("live_units", 0)))
    table = Table(
        "The scores are of the test images. The depth counts the input layer.",
        ["Seeds", "Epochs", *_image_common.SCORES, "AUROC", "Depth", "Live maps"],
        [[str(len(runs)), str(epochs), *_image_common.scores(runs), *sizes]],
    )
    outcome = reaches_table_6("mnist", runs).unless_caused_by(shorter)
    plot = Plot("Each line is one seed.", _figure(runs))
    return Findings([outcome], {"mnist": table}, {"mnist": plot})
