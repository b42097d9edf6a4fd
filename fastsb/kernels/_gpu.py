"""Loads the Triton backend at first use, and lets each operation run once it has passed a check."""

import functools
import importlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fastsb.kernels import _probes

SMALL = 256  # the most rows and units of the one-launch stack
_CHECKED_ON = ("cuda",)  # the interpreter is slow, and CI has checked it

kernels: Any = None
_verdicts: dict[tuple[str, torch.device, bool], str] = {}


def is_small(h: Tensor, masks: Tensor, weight: Tensor) -> bool:
    return weight.dim() == masks.dim() == 3 and h.shape[-2] <= SMALL and h.shape[-1] <= SMALL


def stack_kind(h: Tensor, masks: Tensor, weight: Tensor, half: int = 0) -> str:
    """The name under which the call's kernels are checked. `half` is that of `StackOptions`."""
    if is_small(h, masks, weight):
        return "small_stack"
    kind = "conv_stack" if weight.dim() == 5 else "tiled_stack"
    return f"{kind} in {_probes.HALVES[half]}" if half else kind


def uses_tf32(images: bool) -> bool:
    """torch has one setting for matrix products and another for convolutions."""
    owner: Any = torch.backends.cudnn if images else torch.backends.cuda
    return (owner.conv if images else owner.matmul).fp32_precision == "tf32"


@functools.cache
def problem(device: torch.device) -> str:
    """Why the backend cannot run on this device; empty if it can."""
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
        kernels = importlib.import_module("fastsb.kernels.triton")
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
            found = pool.submit(_probes.mismatch, kernels, operation, device).result()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a driver may raise anything
            found = f"{type(error).__name__}: {error}"
    return found and f"the Triton kernel of {operation} failed its check on {device} ({found})"


def trusted(operation: str, device: torch.device, insist: bool) -> bool:
    """Whether to run Triton's kernel. If not, warns once, or raises if it was asked for by name."""
    # A change of torch's precision selects other kernels, which have their own verdict.
    key = operation, device, operation.endswith("stack") and uses_tf32(operation == "conv_stack")
    verdict = _verdicts.get(key)
    if verdict is None:
        verdict = problem(device)
        if not verdict and device.type in _CHECKED_ON:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return True  # no result can be read now
            verdict = _check(operation, device)
        if verdict and not insist and verdict not in _verdicts.values():
            message = f"fastsb is running its slow PyTorch reference: {verdict}"
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        _verdicts[key] = verdict
    if verdict and insist:
        raise RuntimeError(f"the 'triton' backend is not available: {verdict}")
    return not verdict


# torch.compiler.assume_constant_result, without the second that it takes to import the compiler.
trusted._dynamo_marked_constant = True  # type: ignore[attr-defined]
