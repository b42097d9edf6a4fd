"""Keeps the caller's torch settings out of an estimator's work, and its work out of them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch

from fastsb import _checks

# Torch's generator and default dtype belong to the process, so threads take turns.
_lock = threading.RLock()


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


@contextmanager
def isolated(n_jobs: int | None = None, seed: int = 0) -> Iterator[None]:
    """float32 on the CPU, with a generator of its own."""
    if n_jobs is not None and not _checks.integer("n_jobs", n_jobs, -(2**31)):
        raise ValueError("n_jobs must be a number of threads, or -1 for all the cores, got 0")
    with (
        _lock,
        torch.random.fork_rng([]),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
        cores = joblib.cpu_count() if n_jobs else 0
        wanted = threads if not n_jobs else min(n_jobs, cores) if n_jobs > 0 else cores + 1 + n_jobs
        try:
            torch.set_default_dtype(torch.float32)
            torch.set_num_threads(max(wanted, 1))
            torch.default_generator.manual_seed(seed)
            if torch.get_default_device().type == "cpu":
                yield
            else:  # this context slows every operation
                with torch.device("cpu"):
                    yield
        finally:
            torch.set_default_dtype(dtype)
            torch.set_num_threads(threads)
