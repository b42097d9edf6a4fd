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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/uci"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--jobs", type=int, default=-1, help="fits at a time (default: all cores)")
    arguments = parser.parse_args()
    fits = [
        (method, name, split)
        for method in arguments.methods
        for name in UCI_NAMES
        for split in range(5 if name == "protein" else 20)
    ]
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        results = joblib.Parallel(arguments.jobs, batch_size=1, verbose=5)(
            joblib.delayed(jobs.run)(METHODS[m], name, k, arguments.out / m / f"{name}-{k}.json")
            for m, name, k in fits
        )
    scores: report.Scores = {}
    for (method, name, _), result in zip(fits, results, strict=True):
        scores.setdefault(method, {}).setdefault(name, []).append(result)
    print(report.tables(scores))


if __name__ == "__main__":
    main()
