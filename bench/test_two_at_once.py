"""Two fits that start together, each in a process that takes all the cores."""

import time

import pytest
import torch
from torch import nn

import fastsb
from bench.jobs import Fitter, images, readme_data
from bench.processes import CORES, Timed


def fused():
    net = nn.Sequential(nn.Linear(8, 64), fastsb.nn.AdaptiveDepthMLP(64), nn.Linear(64, 1))
    return Fitter(net, *readme_data(), epochs=150)


def general():
    net = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 1))
    net.register_forward_hook(lambda *_: None)  # A model with a hook is never fused.
    return Fitter(net, *readme_data(), epochs=10)


def estimator():
    x, y = (values.numpy() for values in readme_data(500))
    return lambda: fastsb.SBRegressor(random_state=0).fit(x, y[:, 0]).held_out_["rmse"]


def convnet():
    return Fitter(fastsb.models.ConvNet(), *images(256), likelihood="Categorical", epochs=1)


JOBS = {
    fused: "The README's first model, on the fused route",
    general: "A plain network with a hook, on the general route",
    estimator: "`SBRegressor`",
    convnet: "`ConvNet`",
}


def prepare(job):
    """This runs in the workers."""
    torch.manual_seed(0)
    return globals()[job]()


@pytest.mark.parametrize("job", JOBS)
def test_two_at_once(race, worker, job):
    workers = [worker(len(CORES), name) for name in ("first", "second")]
    arguments = "bench.test_two_at_once:prepare", job.__name__

    def together(workers):
        start_at = time.time() + 0.3  # Both processes are ready by then.
        runs = [process.start(*arguments, start_at=start_at) for process in workers]
        results = [run.result() for run in runs]
        assert results[0].result == results[-1].result
        return Timed(results[0].result, max(result.seconds for result in results))

    together(workers)  # The processes start, and import what the job needs.
    contenders = {"fastsb": lambda: together(workers), "One alone": lambda: together(workers[:1])}
    race("two at once", JOBS[job], contenders)
