"""Where jobs run. A pool yields each job with its outcome as it ends, even if its worker died."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastsb import _checks
from fastsb.experiments.runner._job import Job, execute, failure
from fastsb.experiments.runner._local_ray import start_ray

Outcomes = Generator[tuple[Job, dict[str, Any]], None, None]
Pool = Callable[[list[Job], Path, str], Outcomes]  # of the jobs, their work folder and the device


def _outcome(fetch: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return fetch(*arguments)
    except Exception as error:
        return failure(error)


def _serve_while(lifeline: Connection) -> None:
    """The worker ends as soon as the study closes its end of the pipe, or is killed."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(1)

    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which that exit would leak
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def local_pool(workers: int) -> Pool:
    """Each worker is an executor by itself, as a crash breaks every job of a shared one."""

    def run(jobs: list[Job], work: Path, device: str) -> Outcomes:
        context, waiting = multiprocessing.get_context("spawn"), deque(jobs)
        lifeline, held = context.Pipe(duplex=False)
        running: dict[Future[Any], tuple[Job, ProcessPoolExecutor]] = {}

        def start_next(worker: ProcessPoolExecutor | None) -> None:
            if worker is None:
                worker = ProcessPoolExecutor(1, context, _serve_while, (lifeline,))
                executors.enter_context(worker)
            try:
                future = worker.submit(execute, waiting[0], work, device)
            except BrokenExecutor:
                return start_next(None)
            running[future] = waiting.popleft(), worker

        with lifeline, ExitStack() as executors, held:  # closed first, so nothing waits for a job
            for _ in range(min(workers, len(jobs))):
                start_next(None)
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job, worker = running.pop(future)
                    yield job, _outcome(future.result)
                    if waiting:
                        start_next(worker)

    return run


def dask_pool(address: str) -> Pool:
    distributed = _checks.installed("distributed", "dask", "a Dask cluster")

    def run(jobs: list[Job], work: Path, device: str) -> Outcomes:
        with distributed.Client(address, set_as_default=False) as client:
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
    """The address "local" starts a Ray of the study's own."""
    ray = _checks.installed("ray", "ray", "a Ray cluster")

    def run(jobs: list[Job], work: Path, device: str) -> Outcomes:
        with start_ray(ray) if address == "local" else ray.init(address, logging_level="error"):
            remote = ray.remote(num_cpus=1, num_gpus=int(device.startswith("cuda")))(execute)
            running = {remote.remote(job, work, device): job for job in jobs}
            while running:
                (ended,), _ = ray.wait([*running])
                yield running.pop(ended), _outcome(ray.get, ended)

    return run
