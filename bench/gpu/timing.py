"""Verifies and times one contender, in the process of its task."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch._dynamo  # `set_stance` would otherwise import it while all other tasks are paused.
from torch import Tensor

from bench.gpu.settings import Settings, on_kernels, synchronise
from bench.gpu.supervisor import Channel
from bench.workloads import relative_error


class Contender(NamedTuple):
    """One way to do a job.

    Attributes:
        warm_up: It compiles all that `run` needs, and captures any CUDA graph anew.
        run: It does the work that is timed.
        verify: It raises if the result of `run` is wrong.
        repeats: The number of times that `run` does the job.
    """

    warm_up: Callable[[], object]
    run: Callable[[], object]
    verify: Callable[..., None]
    repeats: int = 1


class WrongResultError(Exception):
    """A contender does not compute what the reference does."""


def check_close(name: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    if not (error := relative_error(got.double(), expected.double())) <= tolerance:
        raise WrongResultError(f"{name} is off by {error:.2g} of its norm, above {tolerance:g}")


def check_at_most(name: str, value: float, limit: float) -> None:
    if not value <= limit:
        raise WrongResultError(f"{name} is {value:.3g}, above {limit:.3g}")


def _timed_run(contender: Contender, settings: Settings) -> float:
    gc.collect()  # No run pays for freeing the last one's models and CUDA graphs.
    synchronise(settings)
    start = time.perf_counter()
    result = contender.run()
    synchronise(settings)
    seconds = time.perf_counter() - start
    contender.verify(result)
    return seconds


def _profile(function: Callable[[], object], settings: Settings) -> dict[str, tuple[int, float]]:
    """Return the launches and microseconds of the 25 kernels that take the most time."""
    kind = "CPU" if settings.is_rehearsal else "CUDA"
    activity = getattr(torch.profiler.ProfilerActivity, kind)
    with torch.profiler.profile(activities=[activity]) as trace:
        function()
        synchronise(settings)
    events = sorted(trace.key_averages(), key=lambda event: -event.device_time_total)
    return {event.key[:120]: (event.count, event.device_time_total) for event in events[:25]}


def time_contender(
    build: Callable[[], Contender], settings: Settings, channel: Channel, *, profile: bool = False
) -> None:
    """Report the median seconds of the contender's job, from runs whose results were all right."""
    start = time.perf_counter()
    with on_kernels(settings), warnings.catch_warnings(record=True) as caught:
        # cuDNN must not time its algorithms while other tasks share the GPU. It remembers its
        # choices separately for each value of `deterministic`, so it chooses again below.
        torch.backends.cudnn.deterministic = True
        contender = build()
        contender.warm_up()
        synchronise(settings)
        gc.collect()
        gc.freeze()  # Later collections skip all that has been imported, and so are quick.
        channel.report(preparation_seconds=time.perf_counter() - start)

        channel.wait_until_alone()
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        contender.warm_up()
        end = time.perf_counter() + settings.timing_seconds
        with torch.compiler.set_stance("fail_on_recompile"):
            times = [_timed_run(contender, settings)]
            while time.perf_counter() < end:
                times.append(_timed_run(contender, settings))
        times = [seconds / contender.repeats for seconds in times]
        channel.report(
            seconds=statistics.median(times),
            fastest=min(times),
            slowest=max(times),
            runs=len(times),
        )
        channel.report(warnings=sorted({str(warning.message) for warning in caught}))
        if profile:
            channel.report(warm_up_kernels=_profile(contender.warm_up, settings))
