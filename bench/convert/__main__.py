"""Shrinks two fine-tuned models with `convert` and with its baselines:

    python -m bench.convert train     # resumes from what is in --out
    python -m bench.convert report    # times the results, so it needs idle cores

Each method's settings are chosen on validation rows, at its second share and with a seed of their
own, before the fine-tuning that all share. Only the chosen settings see the test rows.
"""

import argparse
from pathlib import Path

import joblib

from bench.convert import jobs, report
from bench.convert.tasks import TASKS
from fastsb.experiments import reproduce
from fastsb.experiments.runner import Store, local_pool

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("step", choices=["train", "report"])
parser.add_argument("--out", type=Path, default=Path("build/convert"))
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
parser.add_argument("--jobs", type=int, default=-1, help="runs at a time (default: all cores)")
parser.add_argument("--figure", type=Path, default=Path("docs/images/convert.png"))

if __name__ == "__main__":
    arguments = parser.parse_args()
    store = Store(arguments.out)
    if arguments.step == "report":
        report.main(arguments.tasks, store, arguments.figure)
        raise SystemExit
    for name in arguments.tasks:
        TASKS[name].trained(store.folder)
    for stage in (jobs.trials, jobs.finals):
        listed = [job for name in arguments.tasks for job in stage(name, store)]
        reproduce.run(listed, store, local_pool(joblib.effective_n_jobs(arguments.jobs)), "cpu")
        if failed := store.pending(listed):
            raise SystemExit(f"{len(failed)} runs failed; see {store.folder / 'failures'}")
