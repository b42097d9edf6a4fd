"""Makes torch's threads sleep, and not spin, while other processes need their cores.

A thread of GCC's OpenMP runtime spins for milliseconds while it waits for its team. If the thread
that it waits for has lost its core, every small operation then costs a whole time slice. A smaller
team would avoid that, but torch's sums depend on the size of the team, and a seeded run must not
depend on the load. So the team keeps its size, and only its way of waiting changes.

The runtime has no call for that. But its manual, under GOMP_SPINCOUNT, says that it hardly spins
while it has more threads than there are cores, and idle threads count.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from fastsb.kernels.cpu import openmp_address

_WINDOW_SECONDS = 0.04  # Linux reports idle time in steps of 10 ms.
_STATISTICS = Path("/proc/stat")


def _idle_seconds(cores: set[int]) -> float:
    """Return the time for which these cores have had nothing to run."""
    names = {f"cpu{core}" for core in cores}
    lines = (line.split() for line in _STATISTICS.read_text().splitlines() if line[:3] == "cpu")
    ticks = sum(int(fields[4]) + int(fields[5]) for fields in lines if fields[0] in names)
    return ticks / os.sysconf("SC_CLK_TCK")


@functools.cache
def _team_starter() -> Callable[[int], None] | None:
    """Return a function that gives the calling thread a team, which stays idle until that thread
    ends. It is None unless the runtime is GCC's, and the system reports its idle time."""
    if sys.platform != "linux" or openmp_address("__kmpc_fork_call"):
        return None
    start, no_work = openmp_address("GOMP_parallel"), openmp_address("omp_get_thread_num")
    if not (start and os.access(_STATISTICS, os.R_OK) and _idle_seconds(os.sched_getaffinity(0))):
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_uint
    parallel = ctypes.CFUNCTYPE(None, pointer, pointer, count, count)(start)
    return lambda threads: parallel(no_work, None, threads, 0)


def _crowded_windows(threads: int, cores: set[int], stop: threading.Event) -> Iterator[bool]:
    """Yield after each window whether other processes left too few cores, until `stop` is set."""

    def clocks() -> tuple[float, float]:
        return time.monotonic(), _idle_seconds(cores) + time.process_time()

    wall, available = clocks()
    while not stop.wait(_WINDOW_SECONDS):
        (earlier_wall, earlier_available), (wall, available) = (wall, available), clocks()
        yield available - earlier_available < (threads - 0.5) * (wall - earlier_wall)


def _watch(threads: int, start_team: Callable[[int], None], stop: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    windows = _crowded_windows(threads, cores, stop)
    while any(windows):
        with ThreadPoolExecutor(1) as owner:
            owner.submit(start_team, max(len(cores) - threads, 0) + 2)
            all(windows)  # This returns at the first window that is not crowded.


@contextmanager
def yielding_cores(threads: int) -> Iterator[None]:
    """Within the block, a team of this many threads does not spin on cores that others need."""
    if threads == 1 or (start_team := _team_starter()) is None:
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, start_team, stop), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
