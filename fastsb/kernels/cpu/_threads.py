"""The size of the kernels' teams."""

from contextlib import AbstractContextManager

import torch

from fastsb.kernels._override import Override

_threads = Override()


def get_num_threads() -> int:
    return _threads.value or torch.get_num_threads()


def using_threads(threads: int) -> AbstractContextManager[None]:
    """Give the kernels this many threads in place of torch's number, in the calling thread
    alone.
    """
    return _threads.using(threads)
