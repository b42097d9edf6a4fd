"""Limits on torch's threads, each for the calling thread alone."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from threadpoolctl import ThreadpoolController

from fastsb import _compat
from fastsb.kernels import cpu
from fastsb.kernels._crowding import yielding_cores
from fastsb.kernels._override import Override
from fastsb.kernels._selection import kernels_for

# This holds torch's number of threads from before the rationing began.
_available = Override[int]()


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
    # A loop may do this for each batch, for which threadpoolctl's own `limit` is too slow.
    pools, set_mkl_threads = _openmp().lib_controllers, _compat.mkl_thread_setter()
    earlier = [pool.get_num_threads() for pool in pools]
    earlier_of_mkl = set_mkl_threads(threads) if set_mkl_threads else 0
    try:
        for pool in pools:
            pool.set_num_threads(threads)
        yield
    finally:
        for pool, count in zip(pools, earlier, strict=True):
            pool.set_num_threads(count)
        if set_mkl_threads:
            set_mkl_threads(earlier_of_mkl)


@contextmanager
def threads_for_kernels() -> Iterator[None]:
    """Give the threads to fastsb's kernels, and leave torch one.

    The kernels shrink their teams under thread contention, whereas torch's team would lose a time
    slice at each of many small operations.
    """
    if kernels_for(torch.empty(0, dtype=torch.float32, device="cpu")) is not cpu:
        yield
        return
    with cpu.using_threads(cpu.get_num_threads()), limit_torch_threads(1):
        yield


@contextmanager
def rationing_torch_threads() -> Iterator[None]:
    """Run torch on one thread, except where `rationed_torch_threads` gives it all of them back.

    The kernels keep their threads throughout.
    """
    threads = torch.get_num_threads()
    with (
        _available.using(threads),
        cpu.using_threads(cpu.get_num_threads()),
        yielding_cores(threads),
        rationed_torch_threads(False),
    ):
        yield


def rationed_torch_threads(all_pay: bool) -> AbstractContextManager[None]:
    """Give torch all its threads or one. Outside `rationing_torch_threads` this does nothing.

    There is no size between the two, as GCC's runtime would end and start threads whenever a team
    of torch's and a larger one of the kernels' took turns.
    """
    if _available.value is None:
        return nullcontext()
    threads = _available.value if all_pay else 1
    return nullcontext() if threads == torch.get_num_threads() else limit_torch_threads(threads)
