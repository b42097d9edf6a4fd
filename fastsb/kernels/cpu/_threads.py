"""The size of the kernels' teams."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _Choice(threading.local):
    threads: int | None = None


_choice = _Choice()


def get_num_threads() -> int:
    return _choice.threads or torch.get_num_threads()


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """In place of torch's number, for the calling thread alone."""
    outer, _choice.threads = _choice.threads, threads
    try:
        yield
    finally:
        _choice.threads = outer
