"""The memory that the kernels see."""

import threading

import torch
from torch import Tensor

from fastsb._types import Pytree
from fastsb.kernels.cpu._extension import native

_HUGE_FROM = 1 << 20  # Buffers of this many floats ask for huge pages.
_KEPT_SCRATCH = 1 << 24
_FLOAT = torch.empty(0, dtype=torch.float32, device="cpu")


def address(tensor: Tensor | None, size: int, dtype: torch.dtype = torch.float32) -> int:
    """Return the address at which the `size` values of a caller's tensor start, or 0 for None.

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


def pointers(fresh: tuple[Tensor, ...]) -> list[int]:
    """Return the addresses of tensors from `empty`, which need no check."""
    return [tensor.data_ptr() for tensor in fresh]


def dense(tensor: Tensor | None) -> Pytree:
    return None if tensor is None else tensor.contiguous()


def empty(*shape: int) -> Tensor:
    """Return an uninitialised float32 tensor on the CPU, whatever torch's default dtype and device
    are.
    """
    tensor = _FLOAT.new_empty(shape)
    if tensor.numel() >= _HUGE_FROM:
        native.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _ThreadMemory(threading.local):
    scratch = _FLOAT
    workspace: "Workspace | None" = None


_thread = _ThreadMemory()


def scratch(size: int) -> Tensor:
    """Return working memory for one call.

    It is kept to avoid page faults: by the thread up to 64 MiB, and beyond that by a training run.
    """
    owner: _ThreadMemory | Workspace | None = (
        _thread if size <= _KEPT_SCRATCH else _thread.workspace
    )
    if owner is None:
        return empty(size)
    if size > owner.scratch.numel():
        # The old buffer is released first, so that the two never exist at once.
        owner.scratch = _FLOAT
        owner.scratch = empty(size)
    return owner.scratch


class Workspace:
    """Memory that a training run keeps from step to step. Kernels use it within a `with` block.

    It holds each stack's weight gradient, zeroed, so that a step neither allocates nor clears the
    layers that it does not reach.
    """

    def __init__(self) -> None:
        self.zeroed_gradients: dict[Tensor, Tensor] = {}
        self.scratch = _FLOAT

    def __enter__(self) -> None:
        self._outer, _thread.workspace = _thread.workspace, self

    def __exit__(self, *_: object) -> None:
        _thread.workspace = self._outer


def recycle_gradient(weight: Tensor, grad: Tensor, layers: int) -> None:
    """Clear a gradient that has been applied, and keep it for the next step.

    Only its first `layers` slices are not zero.
    """
    if workspace := _thread.workspace:
        grad[:layers].zero_()
        workspace.zeroed_gradients[weight] = grad


def take_zeroed_gradient(weight: Tensor) -> Tensor | None:
    workspace = _thread.workspace
    return workspace.zeroed_gradients.pop(weight, None) if workspace else None
