"""Shrinks four trained models without labels, with `compress(calibration=)` and with its rivals:

    python -m bench.refit run       # resumes from what is in --out
    python -m bench.refit report    # times the graphs, so it needs idle cores

Each run has one thread. Tune with --development, which scores on training rows.
"""

import argparse
from pathlib import Path

from bench.refit import report, runs
from fastsb.experiments import reproduce
from fastsb.experiments.runner import Store, local_pool

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("step", choices=["run", "report"])
parser.add_argument("--out", type=Path, default=Path("build/refit"))
parser.add_argument("--tasks", nargs="+", choices=runs.RUNS, default=[*runs.RUNS])
parser.add_argument("--development", action="store_true", help="leave the test sets alone")
parser.add_argument("--figure", type=Path, default=Path("docs/images/refit.png"))

if __name__ == "__main__":
    arguments = parser.parse_args()
    store = Store(arguments.out)
    for name in arguments.tasks:
        listed = runs.jobs(name, arguments.development)
        if arguments.step == "report":
            report.main(listed, store, arguments.figure)
            continue
        reproduce.run(listed, store, local_pool(1), "cpu")
        if failed := store.pending(listed):
            raise SystemExit(f"{len(failed)} runs failed; see {store.folder / 'failures'}")
