"""Runs the races. Each compiles in a process of its own; then they are timed one at a time."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from bench.gpu.races import RACES, Race

_ROUNDS = 15


def _time(race: Race) -> dict[str, float]:
    """Median microseconds for one input, on the host's clock, with the contenders taking turns."""
    seconds: dict[str, list[float]] = {name: [] for name in race.contenders}
    for _ in range(_ROUNDS):
        for name, contender in race.contenders.items():
            contender(race.inputs[0])
            torch.cuda.synchronize()
            start = time.perf_counter()
            for value in race.inputs:
                contender(value)
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(v) / len(race.inputs) for name, v in seconds.items()}


def profile(contender: Any, inputs: Any) -> dict[str, tuple[float, float]]:
    """For each kernel, its launches and its microseconds for one input."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for value in inputs:
            contender(value)
        torch.cuda.synchronize()
    return {
        event.key: (event.count / len(inputs), event.device_time_total / len(inputs))
        for event in trace.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    }


def _run(name: str, ready: Any, turn: Any) -> dict[str, Any]:
    try:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
            race = RACES[name]()
            for contender in race.contenders.values():
                for value in race.inputs:
                    contender(value)
        torch.cuda.synchronize()
    finally:
        ready.wait()
    with turn:
        times = _time(race)
        return {
            "us": times,
            "kernels": {k: profile(c, race.inputs) for k, c in race.contenders.items()},
        }


def run_all() -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(RACES), context) as pool:
        ready, turn = manager.Barrier(len(RACES)), manager.Lock()
        jobs = {name: pool.submit(_run, name, ready, turn) for name in RACES}
        return {name: job.result() for name, job in jobs.items()}
