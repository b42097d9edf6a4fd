"""Contenders in a process of their own, which is held to a number of cores.

XLA and OpenMP size their thread pools when they are first imported, so this module imports neither.
"""

import multiprocessing
import os
import pkgutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from pebble import ProcessPool

CORES = sorted(os.sched_getaffinity(0))
_MOST_SECONDS = 40


class Timed(NamedTuple):
    """A result with the time that it took, for a contender that holds the clock itself."""

    result: object
    seconds: float


def _hold_to(cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    os.environ["OMP_NUM_THREADS"] = str(len(cores))
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = f"--xla_cpu_multi_thread_eigen={str(len(cores) > 1).lower()}"


def _run(prepare: str, arguments: tuple, clock: Callable[[], float], start_at: float) -> Timed:
    job = pkgutil.resolve_name(prepare)(*arguments)
    time.sleep(max(start_at - time.time(), 0))
    start = clock()
    return Timed(job(), clock() - start)


class Worker:
    """A process that may use only the first `threads` cores."""

    def __init__(self, threads: int, clock: Callable[[], float]) -> None:
        context, self._clock = multiprocessing.get_context("spawn"), clock
        self._pool = ProcessPool(
            max_workers=1, initializer=_hold_to, initargs=[CORES[:threads]], context=context
        )

    def start(self, prepare: str, *arguments: object, start_at: float = 0.0) -> Future[Timed]:
        """Call "module:function" on the arguments, and time the function that it returns."""
        job = [prepare, arguments, self._clock, start_at]
        return self._pool.schedule(_run, job, timeout=_MOST_SECONDS)

    def run(self, prepare: str, *arguments: object) -> Timed:
        return self.start(prepare, *arguments).result()

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()
