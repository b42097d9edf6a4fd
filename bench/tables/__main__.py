"""The estimators against other packages on 35 public tables: `python -m bench.tables`.

Each fit has one thread. Finished fits are kept in the output folder, so a stopped study resumes;
empty the folder after a change to the estimator. Tune with --development, which leaves the test
tables alone.
"""

import argparse
import itertools
from pathlib import Path

import joblib
import pandas as pd

from bench.tables import data, jobs, report
from bench.tables.methods import FORECASTERS, METHODS
from fastsb.experiments import reproduce
from fastsb.experiments.runner import Store, local_pool

_ALL = [*(METHODS | FORECASTERS)]
# These are too slow for every table.
_FROM_R = [name for name, source in data.TABLES.items() if not source.item.endswith(".gz")]
_TABLES_OF = {"8 CatBoosts": data.TEST, "RealMLP": _FROM_R, "TabM": _FROM_R}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/tables"))
    parser.add_argument("--methods", nargs="+", choices=_ALL, default=_ALL)
    parser.add_argument("--development", action="store_true", help="leave out the test tables")
    parser.add_argument("--splits", type=int, default=1, help="random splits of each table")
    parser.add_argument("--jobs", type=int, default=-1, help="fits at a time (default: all cores)")
    arguments = parser.parse_args()
    tables, seeds = (
        data.DEVELOPMENT if arguments.development else data.TABLES,
        range(arguments.splits),
    )
    fits = [
        jobs.job(method, table, seed)
        for method, table, seed in itertools.product(arguments.methods, tables, seeds)
        if method in METHODS and table in _TABLES_OF.get(method, tables)
    ]
    forecasts = [
        jobs.forecast_job(method, table, seed)
        for method, table, seed in itertools.product(arguments.methods, tables, seeds)
        if method in FORECASTERS and table in data.REGRESSIONS
    ]
    store = Store(arguments.out)
    pool = local_pool(joblib.effective_n_jobs(arguments.jobs))
    reproduce.run(fits + forecasts, store, pool, "cpu")
    if failed := store.pending(fits + forecasts):
        raise SystemExit(f"{len(failed)} fits failed; see {arguments.out / 'failures'}")
    results = (
        pd.DataFrame([job.settings | store.records[job.name]["result"] for job in own])
        for own in (fits, forecasts)
    )
    if {"fastsb", "CatBoost", *FORECASTERS} <= {*arguments.methods}:
        print(report.tables(*results))


if __name__ == "__main__":
    main()
