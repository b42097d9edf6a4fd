"""The UCI results by set and method, their ranks, and their tables and figure."""

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from fastsb.estimators.plots import BLUE, RED
from fastsb.experiments.findings._content import Results, Runs, Table
from fastsb.experiments.findings._published import NAMES, PUBLISHED
from fastsb.experiments.findings._statistics import cell, column, spread
from fastsb.models import METHODS

# The paper follows DUN, which scores the Gaussian with the mixture's mean and variance.
LIKELIHOOD = "gaussian_log_likelihood"
Sets = dict[str, dict[str, Runs]]  # by set, then method


def shared_splits(results: Results) -> Sets:
    """Each set that has splits on which every method finished, with those splits alone."""
    sets = {}
    for name in dict.fromkeys(label.split(",")[0] for label in results):
        runs = {method: results.get(f"{name}, {method}", {}) for method in METHODS}
        if shared := sorted(set.intersection(*map(set, runs.values()))):
            sets[name] = {method: {s: runs[method][s] for s in shared} for method in METHODS}
    return sets


def published(key: str, name: str, method: str) -> tuple[float, ...] | None:
    return PUBLISHED["rmse" if key == "rmse" else "log_likelihood"].get((name, method))


def as_published(key: str, name: str, method: str) -> str:
    found = published(key, name, method)
    return "" if found is None else "{:.2f} ± {:.2f}".format(*found)


def ranks(sets: Sets, key: str) -> np.ndarray:
    """(sets, methods), by the mean score; 1 is the best."""
    means = np.array([[column(runs, key).mean() for runs in s.values()] for s in sets.values()])
    return stats.rankdata(means if key == "rmse" else -means, axis=1)


def _comparison(sets: Sets, key: str, caption: str) -> Table:
    places, beside_paper, rows = None if key == "rmse" else 2, key in (LIKELIHOOD, "rmse"), []
    for name, methods in sets.items():
        cells = (cell(runs, key, places) for runs in methods.values())
        rows.append([f"{name.capitalize()} ({len(methods['adaptive'])})", *cells])
        if beside_paper and published(key, name, "adaptive"):
            rows.append(["published", *(as_published(key, name, method) for method in METHODS)])
    if key != "coverage":
        rows.append(["Rank", *(spread(each, 2) for each in ranks(sets, key).T)])
    if beside_paper:
        rows.append(["published", *(as_published(key, "rank", method) for method in METHODS)])
    return Table(caption, ["Set (splits)", *NAMES.values()], rows)


def comparisons(sets: Sets) -> dict[str, Table]:
    moments = "Table 7: the test log-likelihood of the Gaussian with the mixture's moments."
    mixture = "The test log-likelihood of the mixture itself."
    return {
        "uci-log-likelihood": _comparison(sets, LIKELIHOOD, moments),
        "uci-rmse": _comparison(sets, "rmse", "Table 8: the test RMSE."),
        "uci-mixture": _comparison(sets, "log_likelihood", mixture),
        "uci-coverage": _comparison(sets, "coverage", "The coverage of 90% intervals."),
    }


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
