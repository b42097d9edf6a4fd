"""Which backend runs a call."""

import functools
import os
from contextlib import AbstractContextManager
from types import ModuleType

import torch
from torch import Tensor

from fastsb import _checks, _compat
from fastsb._types import Pytree
from fastsb._warnings import warn
from fastsb.kernels import _gpu, cpu, reference
from fastsb.kernels._override import Override
from fastsb.kernels._stack_variants import stack_kind
from fastsb.kernels.arguments import StackOptions

_NAMES = ("auto", "cpu", "triton", "reference")
_CPU = torch.device("cpu")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_choice = Override[str]()


def backend(name: str) -> AbstractContextManager[None]:
    """Chooses the backend for this thread within a `with` block.

    Args:
        name: "auto" runs CPU tensors on the C++ kernels, CUDA tensors on the Triton kernels, and
            float64 or other devices on the PyTorch reference. "cpu" and "triton" raise if those
            kernels cannot run; "triton" also takes CPU tensors, in Triton's interpreter, if
            TRITON_INTERPRET=1. "reference" always uses PyTorch. Outside any block it is the
            environment variable FASTSB_BACKEND, or "auto".

    Examples:
        >>> with fastsb.backend("reference"):
        ...     out = fastsb.nn.AdaptiveDepthMLP(8)(torch.randn(4, 8))
    """
    return _choice.using(_checks.choice("backend", name, _NAMES))


_FROM_ENVIRONMENT = os.environ.get("FASTSB_BACKEND") or "auto"


def _requested() -> str:
    return _choice.value or _checks.choice("FASTSB_BACKEND", _FROM_ENVIRONMENT, _NAMES)


@functools.cache
def _warn_once() -> None:
    warn(f"fastsb is running its slow PyTorch reference: {cpu.unavailable}", RuntimeWarning)


def kernels_for(
    first: Tensor,
    *others: Tensor | None,
    operation: str = "update",
    stack_options: StackOptions | None = None,
) -> ModuleType:
    """Return the backend for these tensors, which share a device. The first one's dtype decides."""
    name = _requested()
    if name == "reference" or first.dtype is not torch.float32:
        return reference
    if name == "triton" or not first.is_cpu:
        return _triton_for(operation, stack_options, name == "triton", first, *others)
    if cpu.unavailable:
        if name == "cpu":
            raise RuntimeError(f"the 'cpu' backend is not available: {cpu.unavailable}")
        if not torch.compiler.is_compiling():
            _warn_once()
        return reference
    return cpu if _are_plain(first, *others) else reference


def _triton_for(
    operation: str, stack_options: StackOptions | None, required: bool, *tensors: Pytree
) -> ModuleType:
    first = tensors[0]
    interpreted = first.is_cpu and not torch.compiler.is_compiling()
    if not ((first.is_cuda or interpreted) and _are_plain(*tensors)):
        return reference
    if operation == "stack" and stack_options is not None:
        operation = stack_kind(tensors[0], tensors[1], tensors[2], stack_options)
    return _gpu.kernels if _gpu.is_verified(operation, first.device, required) else reference


def fused_kernels(first: Tensor) -> ModuleType:
    """Return the backend behind a custom op, which `kernels_for` chose when the graph was
    traced.
    """
    if first.is_cuda and not _gpu.unavailable(first.device):
        return _gpu.kernels
    if cpu.unavailable or not first.is_cpu:
        raise RuntimeError(
            f"fastsb has no kernels for {first.device} here; compile the model on this machine"
        )
    return cpu


def _are_plain(*values: Tensor | None) -> bool:
    """Return whether the kernels can take these values.

    Subclasses, torch.func wrappers and tangents have no plain memory, and an exported graph must
    run without fastsb.
    """
    for value in values:
        if value is not None and type(value) not in _PLAIN_TYPES:
            return False
    return not (
        _compat.in_forward_ad()
        or _compat.in_func_transform()
        or _compat.in_export()
        or _compat.in_make_fx()
        or torch.jit.is_tracing()
    )


def backend_info() -> dict[str, str]:
    """The backends, instruction set and threads that float32 calls get, and why.

    Examples:
        >>> with fastsb.backend("reference"):
        ...     fastsb.backend_info()["backend"]  # also "instruction set", "threads" and "gpu"
        'reference...'
    """
    return {**_describe_cpu(), "gpu": _describe_gpu()}


def _describe_gpu() -> str:
    if not torch.cuda.is_available():
        return "none that this build of torch can use"
    device = torch.device("cuda", torch.cuda.current_device())
    why = "as chosen" if _requested() == "reference" else _gpu.unavailable(device)
    return f"{torch.cuda.get_device_name(device)}: {f'reference ({why})' if why else 'triton'}"


def _describe_cpu() -> dict[str, str]:
    name, threads = _requested(), f"{torch.get_num_threads()} (torch.get_num_threads())"
    if name == "reference" or cpu.unavailable:
        source = "fastsb.backend" if _choice.value else "FASTSB_BACKEND"
        why = cpu.unavailable or f"chosen by {source}"
        return {"backend": f"reference ({why})", "instruction set": "PyTorch's", "threads": threads}
    native = cpu.native
    name = f"triton ({_gpu.unavailable(_CPU) or 'interpreted'})" if name == "triton" else ""
    why = "chosen by FASTSB_ISA from" if os.environ.get("FASTSB_ISA") else "the widest of"
    workers = "shared with torch" if native.workers_are_borrowed() else "apart from torch's"
    return {
        "backend": name or "cpu (the C++ kernels are built; float64 uses the reference)",
        "instruction set": f"{native.active_isa()} ({why} {', '.join(native.supported_isas())})",
        "threads": f"{threads}, {workers}",
    }
