"""Runs the races. Each compiles in a process of its own; then they are timed one at a time."""

import multiprocessing
import statistics
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from bench.gpu.driver import SECONDS, Findings
from bench.gpu.races import Race

_ROUNDS = 15
_COMPILE_SECONDS = SECONDS - 80  # the rest is for starting and for timing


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


def measure(race: Race) -> dict[str, Any]:
    times = _time(race)
    return {
        "us": times,
        "kernels": {k: profile(c, race.inputs) for k, c in race.contenders.items()},
    }


def _serve(build: Callable[[], Race], measure: Callable[[Race], Any], parent: Connection) -> None:
    """Reports that the race is ready, waits for its turn, and reports the times."""
    try:
        warnings.filterwarnings("error", "fastsb is running its slow")  # never time the reference
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
            race = build()
            for contender in race.contenders.values():
                for value in race.inputs:
                    contender(value)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # nothing may be queued while another race is timed
        parent.send({})
        parent.recv()
        parent.send(measure(race))
    except Exception:
        parent.send({"error": traceback.format_exc()})


def _answer(child: Connection, seconds: float | None) -> dict[str, Any]:
    try:
        if child.poll(seconds):
            return child.recv()
    except (EOFError, ConnectionError):
        return {"error": "its process died"}
    return {"error": "it was still compiling; run the stage again, which continues from the cache"}


def _stop(pid: int) -> None:
    """With the compiler's workers, which would disturb the timing."""
    with suppress(psutil.NoSuchProcess):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run_races(
    races: dict[str, Callable[[], Race]],
    *,
    measure: Callable[[Race], Any] = measure,
    compile_seconds: float = _COMPILE_SECONDS,
) -> Findings:
    """A race that fails, or is not ready in time, is stopped before the others are timed."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + compile_seconds
    workers = {}
    for name, build in races.items():
        ours, theirs = context.Pipe()
        workers[name] = context.Process(target=_serve, args=(build, measure, theirs)), ours
        workers[name][0].start()
        theirs.close()
    for name, (worker, pipe) in [*workers.items()]:
        if failure := _answer(pipe, max(deadline - time.monotonic(), 0)):
            _stop(worker.pid)
            del workers[name]
            yield name, failure
    for name, (worker, pipe) in workers.items():
        pipe.send("go")
        yield name, _answer(pipe, None)
        worker.join()
