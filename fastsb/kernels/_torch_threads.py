"""Limits on torch's threads, each for the calling thread alone."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from fastsb.kernels import cpu
from fastsb.kernels._selection import kernels_for


@functools.cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def limit_torch_threads(threads: int) -> AbstractContextManager[Any]:
    """Unlike `torch.set_num_threads`, it does not reach new threads."""
    return _openmp().limit(limits=threads)


@contextmanager
def threads_for_kernels() -> Iterator[None]:
    """Gives the threads to the kernels, which shrink their teams beside other work, and leaves
    torch one: its team would lose a time slice at each of many small operations."""
    if kernels_for(torch.empty(0, dtype=torch.float32, device="cpu")) is not cpu:
        yield
        return
    with cpu.using_threads(cpu.get_num_threads()), limit_torch_threads(1):
        yield
