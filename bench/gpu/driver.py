"""Runs stages one after another, each in a process of its own and within a time limit.

A stage yields (name, findings) for each thing that it has measured; findings with an "error" count
as a failure. Its file is rewritten after each, so whatever ends the run, they are kept.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fastsb._files import write_atomically

Findings = Iterator[tuple[str, dict[str, Any]]]
Stage = Callable[[], Findings]
SECONDS = 290


def _work(stage: Stage, parent: Connection) -> None:
    os.setpgrp()  # so that its own workers can be stopped with it
    try:
        for finding in stage():
            parent.send(finding)
    except Exception:
        parent.send(("stage", {"error": traceback.format_exc()}))
    parent.send(None)


def _supervise(stage: Stage, seconds: float) -> Findings:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(stage, sender))
    worker.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            if (finding := receiver.recv()) is None:
                return
            yield finding
        yield "stage", {"error": f"it was stopped after {seconds:g} s"}
    except EOFError:
        worker.join(5)
        yield "stage", {"error": f"its process died, with exit code {worker.exitcode}"}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.kill()
        worker.join()


def _run_stage(
    name: str, stage: Stage, path: Path, machine: dict[str, str], seconds: float
) -> bool:
    start, findings = time.monotonic(), {}

    def save(status: str) -> None:
        result = {"status": status, "seconds": time.monotonic() - start, "machine": machine}
        write_atomically(path, json.dumps({**result, "findings": findings}, indent=1).encode())

    for subject, found in _supervise(stage, seconds):
        findings[subject] = found
        save("unfinished")
        print(f"{name}: {subject}: {found.get('error', 'done')}", flush=True)
    passed = not any("error" in found for found in findings.values())
    save("passed" if passed else "failed")
    print(
        f"{name} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", flush=True
    )
    return passed


def run(
    stages: dict[str, Stage], folder: Path, *, machine: dict[str, str], seconds: float = SECONDS
) -> bool:
    """Writes folder/NAME.json for each stage, and says whether all passed."""
    folder.mkdir(parents=True, exist_ok=True)
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # which stops the stage too
    try:
        passed = [
            _run_stage(name, stage, folder / f"{name}.json", machine, seconds)
            for name, stage in stages.items()
        ]
    finally:
        signal.signal(signal.SIGTERM, before)
    return all(passed)
