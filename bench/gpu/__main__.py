"""Checks and times the kernels on a GPU. Each stage ends within the deadline, whatever hangs."""

import argparse
import datetime
import importlib
import json
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path

from bench.gpu.supervisor import PROCESSES, Finding, Interrupted, Task, deadline, run_tasks
from fastsb._files import write_atomically

_STAGES = ("jobs", "parity", "tiles")
# This much of the time is kept for starting Python, stopping the tasks and printing.
_MARGIN_SECONDS = 12


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument(
        "stage",
        nargs="?",
        default="jobs",
        choices=_STAGES,
        help="time whole jobs (the default), run the kernels' tests, or try other tile sizes",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="receives STAGE.json and .log"
    )
    parser.add_argument("--seconds", type=float, default=540, help="the deadline (default: 540)")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the tasks whose names contain this"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run tiny sizes on the CPU, in Triton's interpreter"
    )
    arguments = parser.parse_args(argv)
    if not _MARGIN_SECONDS < arguments.seconds < 1e6:
        parser.error(f"--seconds must be from {_MARGIN_SECONDS} to 1e6, got {arguments.seconds:g}")
    return arguments


def _prepare_processes(rehearse: bool) -> None:
    """Set what torch and Triton read when they are imported."""
    os.environ["TRITON_INTERPRET"] = "1" if rehearse else "0"
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    preloaded = ["torch"]  # Importing more could open the GPU, which a forked process cannot use.
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        preloaded += ["torch._dynamo", "bench.gpu.jobs", "fastsb.kernels.triton"]
    PROCESSES.set_forkserver_preload(preloaded)


def main(argv: list[str] | None = None) -> int:
    """Run one stage, and return 0 if all of its tasks finished and passed."""
    start, arguments = time.monotonic(), _parse(argv)
    _prepare_processes(arguments.rehearse)
    # These modules import torch, which has to come after its environment is set.
    from bench.gpu import first_use, report
    from bench.gpu.settings import REHEARSAL, Settings

    settings = REHEARSAL if arguments.rehearse else Settings()
    all_tasks = importlib.import_module(f"bench.gpu.{arguments.stage}").tasks(settings)
    if not (tasks := [task for task in all_tasks if arguments.only in task.name]):
        sys.exit(
            f"--only must be part of a name like {all_tasks[0].name!r}, got {arguments.only!r}"
        )
    if arguments.rehearse:  # The tasks' own limits are meant for a GPU.
        tasks = [
            t._replace(seconds=arguments.seconds, seconds_alone=arguments.seconds) for t in tasks
        ]
    checks, path = first_use.tasks(settings), arguments.out / f"{arguments.stage}.json"
    findings: dict[str, Finding] = {task.name: {} for task in (*checks, *tasks)}
    machine: Finding = {}
    results = {"date": datetime.date.today().isoformat(), "is_rehearsal": arguments.rehearse}
    results |= {"machine": machine, "findings": findings}

    def record(name: str, finding: Finding) -> None:
        findings[name] |= finding
        results["seconds"] = time.monotonic() - start
        write_atomically(path, json.dumps(results, indent=1).encode())
        if finding.get("finished"):
            print(
                f"{results['seconds']:4.0f} s  {name}: {report.outcome(findings[name])}", flush=True
            )

    arguments.out.mkdir(parents=True, exist_ok=True)
    run = partial(run_tasks, log=path.with_suffix(".log").absolute())
    try:
        with deadline(arguments.seconds - _MARGIN_SECONDS - (time.monotonic() - start)):
            describe = Task("machine", partial(first_use.describe_machine, settings), seconds=120)
            run([describe], lambda _, finding: machine.update(finding), slots=1)
            if "error" in machine:
                sys.exit(f"python -m bench.gpu cannot run: {machine['error']}")
            run(checks, record, slots=machine["slots"])
            run(tasks, record, slots=machine["slots"])
    except Interrupted as cause:
        print(f"The run was stopped by {cause}.")
    print(f"\n{report.render(arguments.stage, results)}", flush=True)
    return int(not all(map(report.has_passed, findings.values())))


if __name__ == "__main__":
    exit_code = main()
    if multiprocessing.active_children():  # Python would wait for one that is stuck in the driver.
        os._exit(exit_code)
    sys.exit(exit_code)
