import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import fastsb
from fastsb.experiments.runner import JobState, Store, local_pool
from tests.experiments.tasks import expected, make, run
from tests.helpers import ROOT


def logged(log):
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_result_is_kept_with_its_provenance_and_not_redone(tmp_path, here):
    jobs = make(tmp_path / "log", [None, None])
    run(tmp_path, jobs + jobs, here)
    record = json.loads((tmp_path / "jobs" / f"{jobs[1].name}.json").read_text())
    assert record["result"]["total"] == pytest.approx(expected(1), rel=1e-5)
    assert (record["format"], record["seed"], record["settings"]) == (1, 1, jobs[1].settings)
    assert record["versions"]["fastsb"] == fastsb.__version__
    assert record["versions"]["torch"] == torch.__version__
    assert record["hardware"]["cores"] == os.cpu_count()
    assert record["hardware"]["processor"]
    assert not any((tmp_path / "work").iterdir())

    store = run(tmp_path, jobs, here)
    store.write_summary()
    for path in (tmp_path / "jobs").iterdir():
        path.unlink()
    assert run(tmp_path, jobs, here).records == store.records
    assert len(logged(tmp_path / "log")) == 4
    assert len(store.pending(make(tmp_path / "other settings", [None]))) == 1


def test_failed_and_crashed_jobs_stop_no_other_and_are_tried_again(tmp_path, here):
    jobs = make(tmp_path / "log", ["raise", "crash", None, "nan", None, None])
    store = run(tmp_path, jobs, local_pool(2))
    assert {r["seed"]: r["result"]["total"] for r in store.records.values()} == pytest.approx(
        {seed: expected(seed) for seed in (2, 4, 5)}, rel=1e-5
    )
    failures = Store(tmp_path).failures
    assert failures == store.failures
    assert failures[jobs[0].name] == "ValueError: bad <b>luck</b>"
    assert failures[jobs[1].name].startswith("ProcessExpired")
    assert "not JSON compliant" in failures[jobs[3].name]
    assert "in steps" in (tmp_path / "failures" / f"{jobs[0].name}.txt").read_text()
    (tmp_path / "log.mended").touch()
    assert jobs[0].name in run(tmp_path, jobs[:1], here).records
    assert jobs[0].name not in Store(tmp_path).failures


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
@pytest.mark.full
def test_a_killed_study_resumes_within_the_job_and_leaves_no_worker(tmp_path, here, how):
    log, hold = tmp_path / "log", tmp_path / "log.hold1"
    log.touch()
    hold.touch()
    # A shell's background jobs start with SIGINT ignored.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from tests.experiments.tasks import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=ROOT) as study:
        try:
            wait_for(lambda: log.read_text().count("\n") == 4)
            study.send_signal(how)
            study.wait(60)
        finally:
            study.kill()
    wait_for(lambda: ended(logged(log)[-1][2]))
    hold.unlink()
    store = run(tmp_path, make(log, [None] * 3), here)
    totals = sorted((r["seed"], r["result"]["total"]) for r in store.records.values())
    assert totals == [(seed, pytest.approx(expected(seed), rel=1e-5)) for seed in range(3)]
    # Only the step that was cut ran twice.
    assert [line[:2] for line in logged(log)[4:]] == [(1, 1), (2, 0), (2, 1)]


def test_a_reused_step_still_counts_its_time(tmp_path):
    JobState(tmp_path, "cpu").once("key", lambda: time.sleep(0.2))
    space = JobState(tmp_path, "cpu")
    start = space.clock()
    assert space.once("key", lambda: 1 / 0) is None
    assert space.clock() - start >= 0.2


def test_a_worker_that_cannot_write_still_works(tmp_path):
    (tmp_path / "file").touch()
    assert JobState(tmp_path / "file" / "work", "cpu").once("key", lambda: (1, 2)) == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "na', "must be the result of a job.*delete it"),
        ("[]", "must be the result of a job"),
        ('{"format": 1, "name": 3}', "its name is 3"),
        ('{"format": 2}', "result format 2.*upgrade fastsb"),
    ],
)
@pytest.mark.parametrize("name", ["jobs/a.json", "summary.jsonl"])
def test_a_bad_result_is_named_and_left_alone(tmp_path, name, text, message):
    (tmp_path / "jobs").mkdir()
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{message}"):
        Store(tmp_path)
    assert (tmp_path / name).read_text() == text
