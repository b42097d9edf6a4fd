"""The command that reruns the papers' experiments."""

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

from fastsb.cli._outputs import check_output
from fastsb.experiments.studies import PRESETS, STUDIES

if TYPE_CHECKING:
    from fastsb.experiments.runner import Job, Store


def _list(plans: dict[str, list["Job"]], store: "Store") -> None:
    rows = []
    for study, jobs in plans.items():
        for job in jobs:
            state = "failed" if job.name in store.failures else "to do"
            state = "done" if job.name in store.records else state
            label = job.label + " (follow-up)" * bool(job.follow_up)
            rows.append((study, label, job.seed, job.epochs, job.trials, state))
    headers = "STUDY", "JOB", "SEED", "EPOCHS", "TRIALS", "STATE"
    print(tabulate(rows, headers, tablefmt="plain", disable_numparse=True))


def _reproduce(arguments: argparse.Namespace) -> None:
    from fastsb.experiments import reproduce, runner

    plans = reproduce.plan(arguments.studies, arguments.preset)
    jobs = [*{job.name: job for jobs in plans.values() for job in jobs}.values()]
    out = arguments.out or Path("fastsb-results", arguments.preset)
    if not arguments.dry_run:
        check_output(out / "report.html", flag="--out")
    store = runner.Store(out)
    if arguments.dry_run:
        _list(plans, store)
    print(f"{len(jobs)} jobs, {len(store.pending(jobs))} to do, in {out}", flush=True)
    if arguments.dry_run:
        return
    if not arguments.report_only:
        for job in jobs:  # A job that failed earlier is tried again.
            store.failures.pop(job.name, None)
        options = "device", "workers", "dask", "ray", "time_limit"
        where = {name: getattr(arguments, name) for name in options}
        reproduce.run(jobs, store, reproduce.choose_pool(**where), arguments.device)
    print(f"Report: {reproduce.report(arguments.preset, store, [*plans])}")
    if arguments.report_only:
        return
    if failed := [job for job in store.pending(jobs) if job.name in store.failures]:
        ((reason, _),) = Counter(store.failures[job.name] for job in failed).most_common(1)
        raise RuntimeError(
            f"{len(failed)} of {len(jobs)} jobs failed, most often with {reason}. See "
            f"{out / 'failures'}; the same command runs them again"
        )
    if left := store.pending(jobs):
        print(f"Stopped at the time limit, with {len(left)} jobs to do; the same command goes on")


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("reproduce", help="rerun the papers' experiments, and report")
    parser.set_defaults(run=_reproduce)
    add = parser.add_argument
    add("studies", nargs="+", metavar="STUDY", help=f"all, or any of: {', '.join(STUDIES)}")
    presets = "quick (default): seconds, offline; cpu and long: hours and a day on two cores; "
    presets += "gpu: VGG, CIFAR-10 and SVHN; paper: as published"
    add("--preset", choices=PRESETS, default="quick", help=presets)
    out = "for results and the report; a study resumes from it (default: fastsb-results/PRESET)"
    add("--out", type=Path, metavar="DIR", help=out)
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--time-limit", type=float, metavar="SECONDS", help="stop then, to go on later")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--workers", type=int, metavar="N", help="local processes (default: the cores; 1 on a GPU)")
    add("--dask", metavar="ADDRESS", help="a Dask scheduler, as tcp://HOST:8786")
    add("--ray", metavar="ADDRESS", help="a Ray cluster, as HOST:6379 or auto")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--dry-run", action="store_true", help="list the jobs, and run none")
    add("--report-only", action="store_true", help="write the report from the results so far")
