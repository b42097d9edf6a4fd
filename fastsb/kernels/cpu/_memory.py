"""The memory that the kernels see."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from fastsb.kernels.cpu._extension import native

_HUGE_FROM = 1 << 20  # floats
_KEPT_SCRATCH = 1 << 24
_FLOAT = torch.empty(0, dtype=torch.float32, device="cpu")

# glibc returns free memory to the system beyond twice the largest block that was ever freed, up to
# blocks of 32 MiB. Freeing one such block, untouched, stops it from returning a step's gradients
# only to fault them in again, which costs an SB-LWTA step a fifth of its time.
_FLOAT.new_empty(31 << 18)


def address(tensor: Tensor | None, size: int, dtype: torch.dtype = torch.float32) -> int:
    """Where the `size` values of a caller's tensor start, or 0 for None.

    The arguments of a call are checked earlier, with better messages. This last check also catches
    a tensor whose data was swapped between the forward and the backward pass.
    """
    if tensor is None:
        return 0
    if tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr()
        if tensor.numel() == size and (start or not size):
            return start
    raise RuntimeError(
        f"a kernel expected {size} contiguous {dtype} values in CPU memory, got shape "
        f"{tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}; "
        "do not convert, resize or free a tensor between the forward and the backward pass"
    )


def dense(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


def empty(*shape: int) -> Tensor:
    """Uninitialised float32, whatever torch's default dtype and device are."""
    tensor = _FLOAT.new_empty(shape)
    if tensor.numel() >= _HUGE_FROM:
        native.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _Scratch(threading.local):
    buffer = _FLOAT


_scratch = _Scratch()


def scratch(size: int) -> Tensor:
    """Working memory for one call. A thread keeps up to 64 MiB, to save faulting it in again."""
    if size <= _scratch.buffer.numel():
        return _scratch.buffer
    buffer = empty(size)
    if size <= _KEPT_SCRATCH:
        _scratch.buffer = buffer
    return buffer


_spares: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def recycle(weight: Tensor, zeros: Tensor) -> None:
    """Offers `zeros`, for as long as the caller keeps it, as the next gradient of a packed weight.

    A step then neither allocates nor clears the layers that it does not reach.
    """
    _spares[id(weight)] = zeros


def take_spare(weight: Tensor) -> Tensor | None:
    # An alias, as autograd copies a gradient that something else refers to.
    spare = _spares.pop(id(weight), None)
    return None if spare is None else spare.detach()
