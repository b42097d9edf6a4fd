"""The GPU benchmark's supervisor, on tasks that stand in for crashing and hanging contenders."""

import signal
import sys
from collections import defaultdict
from functools import partial

import pytest

from bench.gpu.supervisor import Interrupted, Task, deadline, run_tasks
from tests.gpu import stand_ins

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")


def test_a_task_that_fails_or_hangs_costs_only_its_own_result(tmp_path):
    findings = defaultdict(dict)
    tasks = [
        Task("raising", stand_ins.raising, 600),
        Task("dying", stand_ins.dying_alone, 600, 600),
        Task("hanging alone", stand_ins.hanging_alone, 600, 0.05),
        Task("hanging", partial(stand_ins.compiling, tmp_path / "pids"), 0.05),
        Task("passing", stand_ins.passing, 600, 600),
    ]
    run_tasks(tasks, lambda name, new: findings[name].update(new), slots=2, log=tmp_path / "log")
    assert {name: finding.get("error") for name, finding in findings.items()} == {
        "raising": "MemoryError: the card is full",
        "dying": "its process died, with exit code 7",
        "hanging alone": "it was stopped at its time limit",
        "hanging": "it was stopped at its time limit",
        "passing": None,
    }
    assert findings["passing"] == {"seconds": 1.0, "finished": True}


def test_compilers_are_paused_during_a_timing_and_killed_at_the_deadline(tmp_path):
    findings, pid_file = defaultdict(dict), tmp_path / "pids"

    def record(name, finding):
        findings[name].update(finding)
        if "finished" in finding:
            findings[name]["resumed"] = stand_ins.reaches_state(
                findings["compiling"]["pids"][1], "S"
            )
            signal.setitimer(signal.ITIMER_REAL, 0.05)  # The deadline is now about to pass.

    tasks = [
        Task("compiling", partial(stand_ins.compiling, pid_file), 600),
        Task("timed", partial(stand_ins.watching, pid_file), 600, 600),
    ]
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted, match="the deadline"), deadline(600):
        run_tasks(tasks, record, slots=2, log=tmp_path / "log")
    assert findings["timed"] == {"paused": [True, True], "finished": True, "resumed": True}
    assert all(stand_ins.reaches_state(pid, "Z") for pid in findings["compiling"]["pids"])
    assert signal.getsignal(signal.SIGTERM) is handler
