"""Jobs in processes of their own: against the last release, beside each other, and the demo."""

import json
import math
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT, RELEASE = Path(__file__).parent.parent, "d8bb1a7"
CORES = len(os.sched_getaffinity(0))


class Worker:
    """A process that runs bench/jobs.py with the fastsb in `tree`."""

    def __init__(self, stack, tree, threads):
        environment = {**os.environ, "PYTHONPATH": str(tree), "OMP_NUM_THREADS": str(threads)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-P", ROOT / "bench" / "jobs.py"]
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        self.results = []
        assert Path(self("ready")).is_relative_to(tree)

    def start(self, job):
        print(job, file=self._process.stdin, flush=True)

    def finish(self):
        self.results.append(json.loads(self._process.stdout.readline()))
        return self.results[-1]

    def __call__(self, job):
        self.start(job)
        return self.finish()


@pytest.fixture
def worker():
    with ExitStack() as stack:
        yield lambda tree, threads: Worker(stack, tree, threads)


@pytest.fixture(scope="session")
def release():
    tree = ROOT / "build" / f"release-{RELEASE}"
    if not [*tree.glob("fastsb/_C*.so")]:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs a clone that has commit {RELEASE}")
        tree.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=tree, check=True)
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(
            build, cwd=tree, check=True, env=os.environ | {"FASTSB_REQUIRE_KERNELS": "1"}
        )
    return tree


@pytest.mark.parametrize(("rows", "seeds"), [(1000, 3), (50_000, 1)])
def test_regressor_fit(race, threads, worker, release, rows, seeds):
    workers = {"release": worker(release, threads), "fastsb": worker(ROOT, threads)}
    scores = {name: each.results for name, each in workers.items()}
    for results in scores.values():
        results.clear()
    rounds = [[f"regressor {rows} {seed}"] for seed in range(seeds)]
    race(f"SBRegressor.fit, {rows:,} rows", workers, rounds, scores=scores)
    assert all(math.isfinite(run["log_likelihood"]) for run in scores["fastsb"])


def test_predict_interval(race, threads, worker, release):
    workers = {"release": worker(release, threads), "fastsb": worker(ROOT, threads)}
    for each in workers.values():
        each("regressor 1000")
    race("predict_interval", workers, [["intervals 1000"]])
    assert all(abs(each.results[-1]["coverage"] - 0.9) < 0.04 for each in workers.values())


BUSY = {
    "MLP": "mlp",
    "SBRegressor": "regressor 1000",
    "LeNet300": "images LeNet300 300",
    "ConvNet": "images ConvNet 10",
}


@pytest.mark.parametrize("name", BUSY)
def test_two_fits_at_once(race, worker, name):
    """Each takes every core. "fastsb" is the pair."""
    first, second = worker(ROOT, CORES), worker(ROOT, CORES)

    def pair(job):
        first.start(job), second.start(job)
        assert first.finish() == second.finish()

    race(f"busy {name}", {"alone": first, "fastsb": pair}, [[BUSY[name]]] * 3, busy=name)


def test_demo(race, tmp_path):
    def demo(_):
        subprocess.run([sys.executable, "-m", "fastsb", "demo"], cwd=tmp_path, check=True)

    race("demo", {"fastsb": demo}, [[None]])
