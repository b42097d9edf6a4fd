"""Limits on torch's threads, each for the calling thread alone."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import ThreadpoolController

from fastsb import _compat
from fastsb.kernels import cpu
from fastsb.kernels._selection import kernels_for


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def limit_torch_threads(threads: int) -> Iterator[None]:
    """Limit the threads of torch's OpenMP and MKL, and restore both settings afterwards.

    Unlike `torch.set_num_threads`, this does not reach other threads or new ones.
    """
    # torch sets a thread's counts at its first call there, which would overwrite the limit.
    torch.get_num_threads()
    with _openmp().limit(limits=threads), ExitStack() as restore:
        if set_mkl_threads := _compat.mkl_thread_setter():
            restore.callback(set_mkl_threads, set_mkl_threads(threads))
        yield


@contextmanager
def threads_for_kernels() -> Iterator[None]:
    """Gives the threads to the kernels, which shrink their teams beside other work, and leaves
    torch one: its team would lose a time slice at each of many small operations."""
    if kernels_for(torch.empty(0, dtype=torch.float32, device="cpu")) is not cpu:
        yield
        return
    with cpu.using_threads(cpu.get_num_threads()), limit_torch_threads(1):
        yield
