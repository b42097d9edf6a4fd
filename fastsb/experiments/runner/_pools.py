"""Where jobs run. A pool yields each job with its outcome as it ends, even if its worker died."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from fastsb import _checks
from fastsb._types import JsonObject
from fastsb.experiments.runner._job import Job, execute, failure

if TYPE_CHECKING:
    from distributed import Worker

Outcomes = Generator[tuple[Job, JsonObject], None, None]
# The arguments are the jobs, their work folder and the device.
Pool = Callable[[list[Job], Path, str], Outcomes]


def _outcome(fetch: Callable[..., JsonObject], *arguments: object) -> JsonObject:
    try:
        return fetch(*arguments)
    except Exception as error:
        return failure(error)


def _end_with_the_study() -> None:
    """Make this worker exit when its parent does. In the middle of a job it would not notice."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    # tqdm's own lock is a semaphore, which a sudden exit would leak.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=watch, daemon=True).start()


def local_pool(workers: int, *, time_limit: float | None = None) -> Pool:
    """Return a pool of local processes.

    After `time_limit` seconds it stops the running jobs, and yields no more.
    """
    pebble = _checks.installed("pebble", "studies", "running a study")

    def run(jobs: list[Job], work: Path, device: str) -> Outcomes:
        context = multiprocessing.get_context("spawn")
        pool = pebble.ProcessPool(
            min(workers, len(jobs)), initializer=_end_with_the_study, context=context
        )
        try:
            running = {pool.schedule(execute, [job, work, device]): job for job in jobs}
            with suppress(TimeoutError):
                for future in as_completed(running, time_limit):
                    yield running[future], _outcome(future.result)
        finally:
            pool.stop()
            pool.join()

    return run


def _add_executor(dask_worker: "Worker") -> None:
    """Give the worker an executor with one thread, however many it has for other tasks."""
    dask_worker.executors.setdefault("fastsb", ThreadPoolExecutor(1))


def dask_pool(address: str) -> Pool:
    distributed, dask = (
        _checks.installed(name, "dask", "a Dask cluster") for name in ("distributed", "dask")
    )

    def run(jobs: list[Job], work: Path, device: str) -> Outcomes:
        with distributed.Client(address, set_as_default=False) as client:
            client.register_worker_callbacks(_add_executor)
            with dask.annotate(executor="fastsb"):
                running = {
                    client.submit(execute, job, work, device, pure=False, priority=-i): job
                    for i, job in enumerate(jobs)
                }
            for future in distributed.as_completed(running, loop=client.loop):
                if client.status != "running" or future.cancelled():
                    raise ConnectionError(
                        f"the Dask scheduler at {address} dropped the study; run again to resume"
                    )
                yield running[future], _outcome(future.result)

    return run


def ray_pool(address: str) -> Pool:
    """Return a pool on the Ray cluster at this address."""
    if address == "local":  # Ray would start a head node that listens on the network.
        raise ValueError(
            "--ray must be the address of a running cluster, got 'local'; leave the flag out to "
            "use this machine's cores, or start Ray yourself and pass --ray auto"
        )
    ray = _checks.installed("ray", "ray", "a Ray cluster")

    def run(jobs: list[Job], work: Path, device: str) -> Outcomes:
        with ray.init(address, logging_level="error"):
            remote = ray.remote(num_cpus=1, num_gpus=int(device.startswith("cuda")))(execute)
            running = {remote.remote(job, work, device): job for job in jobs}
            while running:
                (ended,), _ = ray.wait([*running])
                yield running.pop(ended), _outcome(ray.get, ended)

    return run
