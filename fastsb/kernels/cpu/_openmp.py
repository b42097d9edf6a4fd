"""Finds the OpenMP runtime that torch has loaded, whose workers the kernels borrow."""

import ctypes
import sys
from pathlib import Path

import torch

# Where to look a function up, so that it is torch's even if another package has loaded a second
# runtime. macOS searches a library's dependencies, and Windows only the library itself. Elsewhere
# torch takes the first definition in the whole process, which None stands for.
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
