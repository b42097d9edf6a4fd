"""The UCI results by set and method, their ranks, and their tables and figure."""

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from fastsb.estimators.plots import BLUE, RED
from fastsb.experiments.findings._content import DEFAULTS, Results, Runs, Table
from fastsb.experiments.findings._published import NAMES, PUBLISHED
from fastsb.experiments.findings._statistics import cell, column, part, spread
from fastsb.models import METHODS

# The paper follows DUN, which scores the Gaussian with the mixture's mean and variance.
LIKELIHOOD = "gaussian_log_likelihood"
Sets = dict[str, dict[str, Runs]]  # The keys are the set, and then the method.


# This key holds the scores under a noise scale fitted on validation rows. Results of the first
# release lack it.
FITTED = "fitted_noise"
# Each table has a score, a flag for the fitted noise scale, and a caption.
_TABLES = {
    "uci-log-likelihood": (
        LIKELIHOOD,
        False,
        "Table 7: the test log-likelihood of the Gaussian with the mixture's moments.",
    ),
    "uci-rmse": ("rmse", False, "Table 8: the test RMSE."),
    "uci-fitted": (
        LIKELIHOOD,
        True,
        "Table 7 with each network's noise scale fitted on validation rows, by a second network "
        "that is trained without them. A learned scale takes in batch norm's jitter.",
    ),
    "uci-mixture": ("log_likelihood", False, "The test log-likelihood of the mixture itself."),
    "uci-coverage": ("coverage", False, "The coverage of 90% intervals."),
    "uci-fitted-coverage": ("coverage", True, "That coverage with the fitted noise scale."),
}


def shared_splits(results: Results) -> Sets:
    """Return each set's results on the splits that every method has finished."""
    sets = {}
    for name in dict.fromkeys(label.split(",")[0] for label in results):
        runs = {method: results.get(f"{name}, {method}", {}) for method in METHODS}
        if shared := sorted(set.intersection(*map(set, runs.values()))):
            sets[name] = {method: {s: runs[method][s] for s in shared} for method in METHODS}
    return sets


def _with_fitted_scores(runs: Runs) -> Runs:
    return {split: run | run[FITTED] for split, run in runs.items()}


def with_fitted_noise(sets: Sets) -> Sets:
    """Return the scores under the fitted noise scale, for the sets whose runs all have them."""
    return {
        name: {method: _with_fitted_scores(runs) for method, runs in methods.items()}
        for name, methods in sets.items()
        if all(FITTED in run for runs in methods.values() for run in runs.values())
    }


def published(key: str, name: str, method: str) -> tuple[float, ...] | None:
    return PUBLISHED["rmse" if key == "rmse" else "log_likelihood"].get((name, method))


def as_published(key: str, name: str, method: str) -> str:
    figures = published(key, name, method)
    return "" if figures is None else "{:.2f} ± {:.2f}".format(*figures)


def ranks(sets: Sets, key: str) -> np.ndarray:
    """Return the ranks (sets, methods) of the mean scores, where 1 is the best."""
    means = np.array([[column(runs, key).mean() for runs in s.values()] for s in sets.values()])
    return stats.rankdata(means if key == "rmse" else -means, axis=1)


def _cell(runs: Runs, key: str) -> str:
    return cell(runs, key, None if key == "rmse" else 2)


def _comparison(sets: Sets, key: str, fitted: bool, caption: str) -> Table:
    beside_paper, rows = key in (LIKELIHOOD, "rmse") and not fitted, []
    for name, methods in sets.items():
        cells = (_cell(runs, key) for runs in methods.values())
        rows.append([f"{name.capitalize()} ({len(methods['adaptive'])})", *cells])
        if beside_paper and published(key, name, "adaptive"):
            rows.append(["published", *(as_published(key, name, method) for method in METHODS)])
    if key != "coverage":
        rows.append(["Rank", *(spread(method_ranks, 2) for method_ranks in ranks(sets, key).T)])
    if beside_paper:
        rows.append(["published", *(as_published(key, "rank", method) for method in METHODS)])
    return Table(caption, ["Set (splits)", *NAMES.values()], rows)


def comparisons(sets: Sets) -> dict[str, Table]:
    either = {False: sets, True: with_fitted_noise(sets)}
    return {
        name: _comparison(either[fitted], key, fitted, caption)
        for name, (key, fitted, caption) in _TABLES.items()
        if either[fitted]
    }


def add_defaults(tables: dict[str, Table], sets: Sets, defaults: Results) -> None:
    """Add fastsb's defaults as a last column, on the splits that the other methods share."""
    by_row = {
        f"{name.capitalize()} ({len(splits)})": {split: runs[split] for split in splits}
        for name, runs in defaults.items()
        if name in sets and (splits := sets[name]["adaptive"].keys()) <= runs.keys()
    }
    for name in tables.keys() & _TABLES.keys():
        key, fitted, _ = _TABLES[name]
        tables[name].header.append(DEFAULTS)
        for row in tables[name].rows:
            runs = by_row.get(row[0], {})
            row.append(_cell(part(runs, FITTED) if fitted else runs, key) if runs else "")


def figure(sets: Sets) -> Figure:
    columns = min(len(sets), 3)
    rows = -(-len(sets) // columns)
    drawing = Figure(figsize=(2 + 3.7 * columns, 0.4 + 2.6 * rows), layout="constrained")
    for i, (name, methods) in enumerate(sets.items()):
        axes = drawing.add_subplot(rows, columns, i + 1)
        scores = np.array([column(runs, LIKELIHOOD) for runs in methods.values()])
        places = np.arange(len(METHODS))
        axes.plot(scores, places, ".", color=BLUE, alpha=0.35)
        axes.plot(scores.mean(1), places, "|", color=BLUE, ms=13, mew=2.5, label="mean of splits")
        if all(theirs := [published(LIKELIHOOD, name, method) for method in METHODS]):
            axes.plot(np.array(theirs)[:, 0], places, "x", color=RED, label="published")
        axes.set_yticks(places, NAMES.values() if i % columns == 0 else [])
        axes.set(title=name.capitalize(), ylim=(len(METHODS) - 0.4, -0.6))
        axes.grid(axis="y", color="0.92")
    drawing.supxlabel("test log-likelihood", size="medium")
    legend = drawing.axes[0].get_legend_handles_labels()
    drawing.legend(*legend, loc="outside upper center", ncols=2)
    return drawing
