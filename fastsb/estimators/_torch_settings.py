"""Keeps the caller's torch settings out of an estimator's work. Each belongs to one thread."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fastsb import _checks
from fastsb.kernels import cpu, kernels_for


@functools.cache
def _openmp() -> Any:
    """Its limit holds for one thread, where `torch.set_num_threads` also reaches new ones."""
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def on_cpu(n_jobs: int | None = None) -> Iterator[None]:
    """Without autocast or gradients. It never adds threads, as a forked child would hang."""
    threads = wanted = torch.get_num_threads()
    if n_jobs is not None:
        if not (n_jobs := _checks.integer("n_jobs", n_jobs, -(2**31))):
            raise ValueError("n_jobs must be a number of threads, or -1 for all of torch's, got 0")
        wanted = n_jobs if n_jobs > 0 else max(threads + 1 + n_jobs, 1)
    with (
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
        _openmp().limit(limits=wanted) if wanted < threads else nullcontext(),
        # This one slows every operation.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
    ):
        yield


@contextmanager
def threads_for_kernels() -> Iterator[None]:
    """Gives the threads to the kernels, which shrink their teams beside other work, and leaves
    torch one: its team would lose a time slice at each of many small operations."""
    if kernels_for(torch.empty(0, dtype=torch.float32)) is not cpu:
        yield
        return
    with cpu.using_threads(torch.get_num_threads()), _openmp().limit(limits=1):
        yield
