"""Keeps the caller's torch settings out of an estimator's work, and applies `n_jobs`."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import ThreadpoolController

from fastsb import _checks
from fastsb.kernels import limit_torch_threads

# OpenBLAS has one thread count for the whole process. Only the holder of this lock changes it,
# because calls that overlap would restore each other's limits.
_blas_lock = threading.Lock()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """Return the pools of NumPy, SciPy and scikit-learn, which this package has imported."""
    return ThreadpoolController()


@contextmanager
def _limit_threads(threads: int) -> Iterator[None]:
    """Lower every library's thread count to `threads`. A count that is lower already stays."""
    with ExitStack() as restore:
        restore.enter_context(limit_torch_threads(min(threads, torch.get_num_threads())))
        if may_limit_blas := _blas_lock.acquire(blocking=False):
            restore.callback(_blas_lock.release)
        too_large = [
            pool.filepath
            for pool in _thread_pools().lib_controllers
            if pool.num_threads > threads and (may_limit_blas or pool.user_api != "blas")
        ]
        restore.enter_context(_thread_pools().select(filepath=too_large).limit(limits=threads))
        yield


@contextmanager
def on_cpu(n_jobs: int | None = None, *, uses_blas: bool = True) -> Iterator[None]:
    """Turn off autocast and gradients, and limit the threads.

    The number of threads is never raised, as a forked child would then hang.
    """
    if n_jobs is not None and not (n_jobs := _checks.integer("n_jobs", n_jobs, -(2**31))):
        raise ValueError("n_jobs must be a number of threads, or -1 for all of torch's, got 0")
    threads = None if n_jobs == -1 else n_jobs
    if threads is not None and threads < 0:
        threads = max(torch.get_num_threads() + 1 + threads, 1)
    with ExitStack() as settings:  # Each setting that is left out saves a single row some time.
        if torch.is_autocast_enabled("cpu"):
            settings.enter_context(torch.autocast("cpu", enabled=False))
        if torch.is_inference_mode_enabled():
            settings.enter_context(torch.inference_mode(False))
        settings.enter_context(torch.no_grad())
        if threads is not None and (uses_blas or threads < torch.get_num_threads()):
            settings.enter_context(_limit_threads(threads))
        if torch.get_default_device().type != "cpu":
            settings.enter_context(torch.device("cpu"))
        yield
