"""The nine UCI sets on all their standard splits: `python -m bench.uci`.

Each fit has one thread. Finished fits are kept in the output folder, so a stopped study resumes;
empty the folder after a change to the estimator.
"""

import argparse
from pathlib import Path

import joblib

from bench.uci import jobs, report
from bench.uci.methods import METHODS
from fastsb.datasets import UCI_NAMES
from fastsb.datasets._uci import count_splits
from fastsb.experiments import reproduce
from fastsb.experiments.runner import Store, local_pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/uci"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--jobs", type=int, default=-1, help="fits at a time (default: all cores)")
    arguments = parser.parse_args()
    fits = [
        jobs.job(method, name, split)
        for method in arguments.methods
        for name in UCI_NAMES
        for split in range(count_splits(name))
    ]
    store = Store(arguments.out)
    workers = joblib.effective_n_jobs(arguments.jobs)
    reproduce.run(fits, store, local_pool(workers), "cpu")
    if failed := store.pending(fits):
        raise SystemExit(f"{len(failed)} fits failed; see {arguments.out / 'failures'}")
    scores: report.Scores = {}
    for fit in fits:
        by_set = scores.setdefault(fit.settings["method"], {})
        by_set.setdefault(fit.settings["data"], []).append(store.records[fit.name]["result"])
    print(report.tables(scores))


if __name__ == "__main__":
    main()
