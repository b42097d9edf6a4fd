"""Compression by SB-LWTA and its baselines."""

from matplotlib.figure import Figure

from fastsb.experiments.findings._comparisons import (
    Group,
    check_training,
    matches,
    together,
    unranked,
)
from fastsb.experiments.findings._content import (
    Findings,
    Outcome,
    Plot,
    Results,
    Runs,
    Table,
    first,
    not_run,
)
from fastsb.experiments.findings._published import VGG
from fastsb.experiments.findings._statistics import (
    NO_RESULTS,
    all_hold,
    at_most,
    cell,
    column,
    no_worse,
    percent,
)
from fastsb.experiments.studies import PUBLISHED_SCALE
from fastsb.experiments.studies.compression import SCALES

# SB-LWTA's row of Table 1 can be judged before the baselines have run.
GROUPED, SUFFICIENT = True, "sb_lwta_2"
TITLE = "Compression"
ABOUT = (
    "The experiments of Panousis, Chatzis and Theodoridis (2019). Every method trains for the same "
    "epochs on the first 90% of the training images. The rest choose its pruning threshold, at a "
    "cost of at most 0.2 points of error, and it is then fine-tuned and rounded. Only VGG's "
    "figures are in that supplement, and the tradeoff study compares whole curves. SB-LWTA "
    "drops single connections and the baselines whole units, so at the same r_W a baseline's "
    "network is the smaller dense one. These networks infer no depth, and so have no row with "
    "fastsb's defaults."
)
NETWORKS = {"LeNet300": "LeNet-300-100", "LeNet5": "LeNet-5", "CifarNet": "the CIFAR ConvNet"}
NETWORKS["VGG"] = "VGG"
NAMES = {"sb_lwta_2": "SB-LWTA-2", "sb_lwta_4": "SB-LWTA-4", "sb_relu": "SB-ReLU"}
BASELINES = {"vibnet": "VIBNet", "bc_gnj": "BC-GNJ", "bc_ghs": "BC-GHS"}
NAMES |= BASELINES
CLAIMS = [
    ("C", "On VGG SB-LWTA-2 matches or beats the three baselines in error, r_W and bits."),
    ("C", "On VGG it reaches the error and r_W of Table 1."),
    ("implied", "Competition does as well as ReLU units under the same prior, in error and r_W."),
    ("B", "Three exponent bits hold the weights of every SB-LWTA layer."),
]
_SCORES = {"error": "error", "kept": "r_W"}


def departures(preset: str) -> list[str]:
    always = [
        "A weight's KL in SB-LWTA is multiplied by the probability of its gate. The objective as "
        "written prunes next to nothing in a run of this length.",
        "Every method's KL is warmed up over 30% of the run and has a weight, listed in the "
        "tables. VIBNet's γ is that weight over N. Where several are tried, the one that keeps "
        "the fewest weights counts, among those within 0.2 points of the best validation error.",
        "Thresholds are chosen on validation images, for VIBNet too in place of σ² < μ². The "
        "pruned network is fine-tuned, on MNIST with 10% input dropout, a step of fastsb's own.",
        "Bits are the sign, exponent and precision of the rounded weights, and the error is that "
        "of the rounded network. VIBNet has no variance to set its precision, and gets the least "
        "from 3 bits up that keeps its error; Table 1 leaves it at 23.",
        "MNIST's pixels are in [0, 1], not [-1, 1], and CIFAR-10's channels are standardised. With "
        "4 competitors LeNet-5 has 52 filters in place of 50.",
    ]
    if preset in PUBLISHED_SCALE:
        return always
    scales = SCALES[preset].items()
    epochs = ", ".join(f"{NETWORKS[n]} {s.epochs[0]} and {s.epochs[1]}" for n, s in scales)
    return [
        f"Training is short. Epochs, and those of fine-tuning: {epochs}.",
        "CIFAR-10 has no augmentation.",
        "VGG is left to the gpu preset.",
        *always,
    ]


def _reaches(group: Group) -> Outcome:
    ours, (error, kept, _) = group["sb_lwta_2"], VGG["sb_lwta_2"]
    limits = {"error": error, "kept": kept}
    close, _ = all_hold([at_most(100 * column(ours, key), 1.1 * limits[key]) for key in limits])
    measured = f"Error {percent(ours, 'error')}% and r_W {percent(ours, 'kept')}%"
    evidence = f"{measured}, against {error}% and {kept}%."
    return Outcome(close, evidence, measured.removeprefix("Error "))


def _matches(ours: Runs, rivals: Group, scores: dict[str, str]) -> Outcome:
    """Judge whether our model is no worse than the rivals.

    A model that is behind in one of error and size, and ahead in the other, is not worse.
    """

    def is_beaten_by(theirs: Runs) -> bool:
        is_behind = any(no_worse(ours, theirs, key) is False for key in scores)
        return is_behind and all(no_worse(theirs, ours, key) for key in _SCORES)

    is_beaten = any(map(is_beaten_by, rivals.values()))
    return matches(ours, rivals, scores).unless_caused_by(None if is_beaten else "the KL's weight")


def _exponents(groups: dict[str, Group]) -> Outcome:
    needed = [
        layer["bits"] - layer["precision"] - 1
        for group in groups.values()
        for method in ("sb_lwta_2", "sb_lwta_4")
        for run in group.get(method, {}).values()
        for layer in run["layers"]
    ]
    return Outcome(
        max(needed) <= 3,
        f"They do in {needed.count(3)} of {len(needed)} layers; the most needed is {max(needed)}. "
        "A layer gets more if over a quarter of its weights would be subnormal.",
        f"in {needed.count(3)} of {len(needed)} layers",
    )


def _table(name: str, group: Group, note: str) -> Table:
    rows = []
    for method, runs in group.items():
        layers = first(runs)["layers"]
        weights = sorted({run["kl_weight"] for run in runs.values()})
        units = [layers[0]["shape"][1], *(layer["shape"][0] for layer in layers)]
        rows.append(
            [NAMES[method], str(len(runs)), ", ".join(f"{weight:g}" for weight in weights)]
            + [percent(runs, key) for key in ("unpruned_error", "error", "kept")]
            + [cell(runs, "mean_bits", 1), "-".join(map(str, units))]
            + ["/".join(str(layer[key]) for layer in layers) for key in ("bits", "precision")]
        )
    title = NETWORKS[name].removeprefix("the ")
    caption = f"{title}, on the test images. The last three columns are of one seed. {note}"
    header = ["Method", "Seeds", "KL weight", "Error unpruned, %", "Error, %", "r_W, %"]
    header += ["Bits a weight", "Inputs and units", "Bits by layer", "Of which precision"]
    return Table(caption.strip(), header, rows)


def _published() -> Table:
    rows = [[NAMES[method], *map(str, figures)] for method, figures in VGG.items()]
    header = ["Method", "Error, %", "r_W, %", "Bit precision"]
    return Table("Table 1 as published, for VGG on CIFAR-10.", header, rows)


def _figure(groups: dict[str, Group]) -> Figure:
    figure = Figure(figsize=(1.6 + 4 * len(groups), 3.6), layout="constrained")
    for i, (name, group) in enumerate(groups.items()):
        axes = figure.add_subplot(1, len(groups), i + 1)
        for method, runs in group.items():
            points = (100 * column(runs, key) for key in ("kept", "error"))
            axes.plot(*points, "s" if method in BASELINES else "o", label=NAMES[method])
        title = NETWORKS[name].removeprefix("the ")
        axes.set(title=title, xlabel="weights kept, %", ylabel="test error, %", xlim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def read(results: Results) -> Findings:
    groups, trained, notes = check_training(results, probe="bc_gnj")

    def against_baselines(name: str) -> Outcome:
        if name not in trained:
            return unranked(name, notes)
        if not BASELINES.keys() <= trained[name].keys():
            return not_run("The baselines have not finished.")
        rivals = {title: trained[name][method] for method, title in BASELINES.items()}
        return _matches(trained[name]["sb_lwta_2"], rivals, _SCORES | {"mean_bits": "bits"})

    outcomes = [
        against_baselines("VGG"),
        _reaches(trained["VGG"]) if "VGG" in trained else NO_RESULTS,
        together(
            (NETWORKS[name], _matches(group["sb_lwta_2"], {"SB-ReLU": group["sb_relu"]}, _SCORES))
            for name, group in trained.items()
            if "sb_relu" in group
        ),
        _exponents(groups),
    ]
    tables = {f"compression-{n}": _table(n, group, notes[n]) for n, group in groups.items()}
    tables["compression-published"] = _published()
    plot = Plot("A point for each seed. Lower and further left is better.", _figure(groups))
    return Findings(outcomes, tables, {"compression": plot})
