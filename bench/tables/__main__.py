"""The estimators against other packages on 35 public tables: `python -m bench.tables`.

Each fit has one thread. Finished fits are kept in the output folder, so a stopped study resumes;
empty the folder after a change to the estimator. Tune with --development, which leaves the test
tables alone.
"""

import argparse
from pathlib import Path

import joblib
import pandas as pd

from bench.tables import data, jobs, report
from bench.tables.methods import METHODS
from fastsb.experiments import reproduce
from fastsb.experiments.runner import Store, local_pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/tables"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--development", action="store_true", help="leave out the test tables")
    parser.add_argument("--splits", type=int, default=1, help="random splits of each table")
    parser.add_argument("--jobs", type=int, default=-1, help="fits at a time (default: all cores)")
    arguments = parser.parse_args()
    fits = [
        jobs.job(method, table, seed)
        for method in arguments.methods
        for table in (data.DEVELOPMENT if arguments.development else data.TABLES)
        for seed in range(arguments.splits)
    ]
    store = Store(arguments.out)
    reproduce.run(fits, store, local_pool(joblib.effective_n_jobs(arguments.jobs)), "cpu")
    if failed := store.pending(fits):
        raise SystemExit(f"{len(failed)} fits failed; see {arguments.out / 'failures'}")
    if {"fastsb", "CatBoost"} <= {*arguments.methods}:
        runs = [fit.settings | store.records[fit.name]["result"] for fit in fits]
        print(report.tables(pd.DataFrame(runs)))


if __name__ == "__main__":
    main()
