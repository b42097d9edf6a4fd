"""The size of the kernels' teams, and the OpenMP runtime of torch's whose workers they borrow."""

import ctypes
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from fastsb.kernels._override import Override

_threads = Override[int]()


# This says where to look a function up, so that it is torch's even if another package has loaded a
# second runtime. macOS searches a library's dependencies, and Windows only the library itself.
# Elsewhere torch takes the first definition in the whole process, which None stands for.
_LIBRARY = {
    "darwin": str(Path(torch.__file__).parent / "lib" / "libtorch_python.dylib"),
    "win32": "libiomp5md.dll",
}.get(sys.platform)


def openmp_address(name: str) -> int:
    """Return the address of a function of torch's OpenMP runtime, or 0 if there is none."""
    try:
        return ctypes.cast(ctypes.CDLL(_LIBRARY)[name], ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


def get_num_threads() -> int:
    return _threads.value or torch.get_num_threads()


def using_threads(threads: int) -> AbstractContextManager[None]:
    """Give the kernels this many threads in place of torch's number, in the calling thread
    alone.
    """
    return _threads.using(threads)
