"""Loads the Triton backend at first use, and lets each operation run once it has passed a check."""

import functools
import importlib
from concurrent.futures import ThreadPoolExecutor

import torch

from fastsb import _compat
from fastsb._types import Untyped
from fastsb._warnings import warn
from fastsb.kernels import _self_test
from fastsb.kernels._stack_variants import uses_tf32

_CHECKED_ON = ("cuda",)  # The interpreter is slow, and the tests have already checked it.

kernels: Untyped = None  # `unavailable` imports the Triton backend at its first use.
_failures: dict[tuple[str, torch.device, bool], str] = {}


@functools.cache
def unavailable(device: torch.device) -> str:
    """Return why the backend cannot run on this device, or an empty string if it can."""
    global kernels
    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            name = torch.cuda.get_device_name(device)
            return f"the kernels need an NVIDIA GPU of compute capability 8.0 or more, got {name}"
    elif device.type != "cpu":
        return f"the kernels need a CUDA device, got {device}"
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < (3, 6):
            return f"the kernels need Triton 3.6 or later, got {version}; upgrade torch"
        from fastsb.kernels import triton

        kernels = triton
    except ImportError as error:
        return f"Triton did not load ({error}); install fastsb[triton]"
    if device.type == "cpu" and not kernels.INTERPRETED:
        return (
            "CPU tensors need Triton's interpreter; move them to a GPU, or set TRITON_INTERPRET=1 "
            "before Python starts"
        )
    return ""


def _check(operation: str, device: torch.device) -> str:
    # In a thread of its own the check sees none of the caller's modes, hooks or streams.
    with ThreadPoolExecutor(1) as pool:
        try:
            problem = pool.submit(_self_test.mismatch, kernels, operation, device).result()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler or a driver may raise anything.
            problem = f"{type(error).__name__}: {error}"
    return problem and f"the Triton kernel of {operation} failed its check on {device} ({problem})"


@_compat.assume_constant_result
def is_verified(operation: str, device: torch.device, required: bool) -> bool:
    """Return whether Triton's kernel passes its check.

    If it fails, warn once, or raise if the user asked for Triton by name.
    """
    # A change of torch's precision selects other kernels, which have their own check.
    key = operation, device, operation.endswith("stack") and uses_tf32("conv" in operation)
    failure = _failures.get(key)
    if failure is None:
        failure = unavailable(device)
        if not failure and device.type in _CHECKED_ON:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return True  # No result can be read at this moment, so the check must wait.
            failure = _check(operation, device)
        if failure and not required and failure not in _failures.values():
            warn(f"fastsb is running its slow PyTorch reference: {failure}", RuntimeWarning)
        _failures[key] = failure
    if failure and required:
        raise RuntimeError(f"the 'triton' backend is not available: {failure}")
    return not failure
