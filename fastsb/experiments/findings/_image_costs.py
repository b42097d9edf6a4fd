"""Table 5: the seconds for an epoch of training, and for predicting the test images."""

from fastsb.experiments.findings._comparisons import TITLES, Group
from fastsb.experiments.findings._content import Outcome, Table
from fastsb.experiments.findings._published import COSTS, NAMES
from fastsb.experiments.findings._statistics import ONE_SEED, all_hold, cell, column, exceeds, part
from fastsb.models import DROPOUTS

CLAIMS = [
    ("E.5", "Training takes less than ten times as long as with any of the dropouts."),
    ("E.5", "IBP dropout trains more slowly than the method."),
    ("E.5", "Prediction is no slower than with the slowest of the dropouts."),
    ("E.5", "An ensemble predicts more slowly than the method."),
    ("implied", "The fused kernels train and predict faster than eager PyTorch."),
]
_TRAINING, _PREDICTION = KEYS = "epoch_seconds", "prediction_seconds"


def outcomes(name: str, group: Group) -> list[Outcome]:
    ours, eager, title = group["adaptive"], part(group["adaptive"], "eager"), TITLES.get(name, name)
    if len(ours) < 2:
        return [ONE_SEED] * len(CLAIMS)

    def ratio(method: str, key: str) -> float:
        return column(ours, key).mean() / column(group[method], key).mean()

    def timed(holds: bool | None, key: str, *methods: str) -> Outcome:
        listed = ", ".join(f"{ratio(m, key):.1f} times {NAMES[m]}'s" for m in methods)
        ratios = ", ".join(f"{ratio(m, key):.1f}" for m in methods)
        number = f"the method takes {ratios} times as long"
        return Outcome(holds, f"On {title} the method's time is {listed}.", number)

    def slower(method: str, key: str) -> Outcome:
        return timed(exceeds(group[method], ours, key), key, method)

    gains = [column(eager, key).mean() / column(ours, key).mean() for key in KEYS]
    return [
        timed(all(ratio(m, _TRAINING) < 10 for m in DROPOUTS), _TRAINING, *DROPOUTS),
        slower("ibp_dropout", _TRAINING),
        timed(any(ratio(m, _PREDICTION) <= 1.1 for m in DROPOUTS), _PREDICTION, *DROPOUTS),
        slower("ensemble", _PREDICTION),
        Outcome(
            all_hold([exceeds(eager, ours, key) for key in KEYS])[0],
            "On {} eager PyTorch takes {:.1f} times as long to train, and {:.1f} times as long to "
            "predict.".format(title, *gains),
            "{:.1f} and {:.1f} times as fast".format(*gains),
        ),
    ]


def table(groups: dict[str, Group]) -> Table:
    rows = []
    for name, group in groups.items():
        methods = {NAMES[m]: (runs, COSTS.get((name, m))) for m, runs in group.items()}
        methods["Adaptive, eager PyTorch"] = part(group["adaptive"], "eager"), None
        for label, (runs, theirs) in methods.items():
            ours = (cell(runs, key, 1) for key in KEYS)
            published = [f"{seconds:.1f}" for seconds in theirs] if theirs else ["", ""]
            rows.append([TITLES.get(name, name), label, *ours, *published])
    caption = (
        "Table 5: seconds of one core, or of the GPU, for an epoch at batch 256, scaled up from "
        "eight steps, and to predict the test images. The published ones are of other sizes of "
        "network, on a GPU."
    )
    header = ["Set", "Method", "Epoch", "Prediction", "Published epoch", "Published prediction"]
    return Table(caption, header, rows)
