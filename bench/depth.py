"""Whether the depth follows the data, under fastsb's objective and the paper's:
`python -m bench.depth`.

Each fit has one thread. Finished fits are kept in the output folder, so a stopped study resumes;
empty the folder after a change to training.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from scipy import stats

import fastsb
from bench.formatting import table
from fastsb.datasets import UCI_NAMES, Split, load_uci, periodic, spirals
from fastsb.experiments import reproduce
from fastsb.experiments.runner import Job, JobState, Store, local_pool
from fastsb.experiments.studies import sweep
from fastsb.experiments.studies.fitting import TrainingSet, hold_out, train

PROBLEMS = [
    *("noise 400", "shuffled 400", "linear 400"),
    *(f"periodic {rows}" for rows in (16, 400, 1600)),
    *(f"spirals {degrees}" for degrees in (180, 360, 720)),
    *UCI_NAMES,
]
STARTS, MAX_DEPTHS, REPEATS = (0, 2, 8), (12, 100), 2
# The last cap is all but none. Without any, `fit` would choose the rate itself.
CAPS, CAP_SEEDS = (0.5, 0.7, 0.9, 0.999), 4
_NEW_ROWS, _SAMPLES, _SEED = 2000, 50, 100


def load(problem: str) -> Split:
    """A UCI set's held-out rows are a fifth of a split's training rows."""
    kind, _, size = problem.partition(" ")
    if not size:
        return Split(*hold_out(load_uci(kind, 1), 0.2))
    rows, rng = 200 if kind == "spirals" else int(size), np.random.default_rng(_SEED)
    x, y = rng.normal(size=(rows + _NEW_ROWS, 8)), rng.normal(size=rows + _NEW_ROWS)
    if kind == "periodic":
        x, y = periodic(len(x), seed=_SEED)
    elif kind == "spirals":
        x, y = spirals(len(x), int(size), seed=_SEED)
    elif kind == "shuffled":
        y = rng.integers(3, size=len(x))
    elif kind == "linear":
        y = 0.3 * y + x @ rng.normal(size=8) / 3
    return Split(x[:rows], y[:rows], x[rows:], y[rows:])


def _fit(settings: dict[str, Any], seed: int, _: JobState) -> dict[str, float]:
    """Scores are of standardised targets. The error is the RMSE, or the share of wrong classes."""
    data = load(settings["data"])
    rows = TrainingSet(data.x_train, data.y_train, "cpu")
    fitted = train(rows, {"method": "adaptive", **settings}, seed)

    def error(x: np.ndarray, y: np.ndarray) -> float:
        predicted, y = fitted.predict(x, _SAMPLES), rows.targets(y)
        if rows.classes:
            return float((predicted.logits.argmax(1) != y).float().mean())
        return float((predicted.mean - y).square().mean().sqrt())

    draws = fastsb.sample(fitted.model, rows.inputs(data.x_test), _SAMPLES, seed=0)
    y, likelihood = rows.targets(data.y_test), fitted.likelihood
    as_fitted = float(likelihood.predictive(draws).log_prob(y).mean())
    if not rows.classes:
        likelihood.calibrate(draws, y)
    return {
        "depth": fastsb.summary(fitted.model).depth,
        "keep_rate": fastsb.summary(fitted.model).stacks[0].keep_rates[0],
        "training_error": error(data.x_train[:_NEW_ROWS], data.y_train[:_NEW_ROWS]),
        "error": error(data.x_test, data.y_test),
        "as_fitted": as_fitted,
        "best_scale": float(likelihood.predictive(draws).log_prob(y).mean()),
    }


def fits(problem: str, search: bool) -> list[Job]:
    """Every fit has a seed of its own."""
    jobs, grid = [], itertools.product(STARTS, MAX_DEPTHS, range(REPEATS))
    for seed, (start, most, _) in enumerate(grid, _SEED):
        model, options = {"start_depth": start, "depth": most}, {"depth_search": search}
        settings = {"data": problem, "model": model, "fit": options}
        jobs.append(Job("depth", _fit, settings, seed, label=problem, epochs="default"))
    return jobs


def capped(problem: str, cap: float) -> list[Job]:
    """The caps share their seeds, so that their results can be compared in pairs."""
    settings = {"data": problem, "model": {"max_keep_rate": cap}, "fit": {"depth_search": True}}
    seeds = range(_SEED, _SEED + CAP_SEEDS)
    return [Job("depth", _fit, settings, seed, label=problem, epochs="default") for seed in seeds]


def sweeps() -> list[Job]:
    """The reproduction's own, with the default objective for the one adaptive run."""
    listing: Any = {"label": "sweep", "epochs": "default"}
    return [
        Job(
            "depth",
            sweep.compare,
            job.settings | {"fit": {"depth_search": True}},
            job.seed,
            **listing,
        )
        for job in sweep.jobs("cpu")
    ]


def _depth_tables(store: Store) -> str:
    def values(problem: str, search: bool, key: str, starts: tuple[int, ...] = STARTS) -> Any:
        jobs = (
            job for job in fits(problem, search) if job.settings["model"]["start_depth"] in starts
        )
        return np.array([store.records[job.name]["result"][key] for job in jobs])

    def span(depths: Any) -> str:
        return str(depths[0]) if np.ptp(depths) == 0 else f"{depths.min()} to {depths.max()}"

    keys = "training_error", "error", "as_fitted", "best_scale"
    depths, means = [], []
    for problem in PROBLEMS:
        ours = values(problem, True, "depth")
        paper = (span(values(problem, False, "depth", (start,))) for start in STARTS)
        depths.append([problem.capitalize(), span(ours), f"{ours.mean():.1f}", *paper])
        means.append(
            [
                values(problem, s, k, STARTS if s else (2,)).mean()
                for k in keys
                for s in (True, False)
            ]
        )
    named = [*zip(map(str.capitalize, PROBLEMS), means, strict=True)]
    named.append(("Mean of the UCI sets", np.mean(means[-len(UCI_NAMES) :], 0)))
    scores = [
        [name, *(f"{a:.2f} ({b:.2f})" for a, b in np.reshape(row, (-1, 2)))] for name, row in named
    ]
    starts = (f"The paper's, from {start}" for start in STARTS)
    measures = "Training error", "Held-out error", "Log-likelihood", "With the best noise scale"
    first = table(["Data", "Depth", "Mean", *starts], depths)
    return f"{first}\n\n{table(['Data', *measures], scores)}"


def _dropout_table(store: Store) -> str:
    rows, means = [], []
    for problem in PROBLEMS:
        runs = [
            [store.records[job.name]["result"] for job in capped(problem, cap)]
            for cap in (1.0, *CAPS)
        ]
        scores = np.array([[run["as_fitted"] for run in own] for own in runs])
        gaps = scores[0] - scores[1 + scores[1:].mean(1).argmax()]
        margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
        rates = [run["keep_rate"] for run in runs[0] if run["depth"]]
        means.append(scores.mean(1))
        cells = (f"{value:.2f}" for value in means[-1])
        rate = f"{np.mean(rates):.2f}" if rates else "No layer"
        rows.append([problem.capitalize(), rate, *cells, f"{gaps.mean():.2f} ± {margin:.2f}"])
    rows.append(["Mean", "", *(f"{value:.3f}" for value in np.mean(means, 0)), ""])
    caps = (f"Cap {cap}" for cap in CAPS)
    return table(["Data", "Keep rate", "Default", *caps, "Default less the best cap"], rows)


def _sweep_table(store: Store) -> str:
    rows = []
    for name, jobs in itertools.groupby(sweeps(), lambda job: job.settings["data"]):
        runs = [store.records[job.name]["result"] for job in jobs]
        winners = [max(run["grid"], key=lambda cell: cell["held_out"]) for run in runs]
        pairs = zip(runs, winners, strict=True)
        gaps = [run["adaptive"]["log_likelihood"] - won["log_likelihood"] for run, won in pairs]
        margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
        ours = sum(run["adaptive"]["seconds"] for run in runs)
        ratio = sum(cell["seconds"] for run in runs for cell in run["grid"]) / ours
        rows.append([name.capitalize(), f"{np.mean(gaps):.3f} ± {margin:.3f}", f"{ratio:.1f}x"])
    return table(["Data", "Test log-likelihood less the winner's", "The sweep's time"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/depth"))
    parser.add_argument("--jobs", type=int, default=-1, help="fits at a time (default: all cores)")
    arguments = parser.parse_args()
    jobs = sweeps() + [job for s in (True, False) for p in PROBLEMS for job in fits(p, s)]
    jobs += [job for p in PROBLEMS for cap in (1.0, *CAPS) for job in capped(p, cap)]
    store = Store(arguments.out)
    reproduce.run(jobs, store, local_pool(joblib.effective_n_jobs(arguments.jobs)), "cpu")
    if failed := store.pending(jobs):
        raise SystemExit(f"{len(failed)} fits failed; see {arguments.out / 'failures'}")
    print(_depth_tables(store), _dropout_table(store), _sweep_table(store), sep="\n\n")


if __name__ == "__main__":
    main()
