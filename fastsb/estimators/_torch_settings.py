"""Keeps the caller's torch settings out of an estimator's work. Each belongs to one thread."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from fastsb import _checks
from fastsb.kernels import limit_torch_threads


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
        limit_torch_threads(wanted) if wanted < threads else nullcontext(),
        # This one slows every operation.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
    ):
        yield
