"""The breadth table. `-k` selects by interface, title or size, as in -k 'onnx and small'."""

import re

import pytest

from bench.breadth import JOBS


def name(job):
    return "_".join(re.findall(r"\w+", f"{job.interface} {job.title}")).lower()


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("job", JOBS, ids=name)
def test_breadth(race, benchmark, monkeypatch, tmp_path, job, size):
    monkeypatch.chdir(tmp_path)
    ours, theirs = job.build(job.sizes[size == "large"])
    results = race("breadth", job.title, {"fastsb": ours, job.rival: theirs})
    benchmark.extra_info.update(interface=job.interface, size=size)
    if size == "small" and job.draws > 1:
        calls = {"fastsb": ours, job.rival: theirs}
        results = {name: [call() for _ in range(job.draws)] for name, call in calls.items()}
    assert job.agree(results["fastsb"], results[job.rival]), results
