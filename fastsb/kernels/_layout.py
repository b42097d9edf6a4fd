"""The two memory layouts of images (..., M, H, W): contiguous and channels-last."""

from collections.abc import Callable

from torch import Tensor


def is_channels_last(images: Tensor) -> bool:
    """Return whether the images have torch's channels-last format, under any leading axes.

    It is False where both layouts coincide.
    """
    return not images.is_contiguous() and images.movedim(-3, -1).is_contiguous()


def convolves_channels_last(x: Tensor) -> bool:
    """Return True if torch gives a convolution of x (B, C, H, W) the channels-last layout.

    It goes by the order of the strides, which tells the layouts apart even with one channel.
    """
    extent = 0
    for axis in (1, 3, 2, 0):
        if x.stride(axis) < max(extent, 1) or (axis == 0 and extent == x.stride(1)):
            return False
        extent = x.stride(axis) * x.shape[axis]
    return True


def in_memory_order(values: Tensor, channels_last: bool) -> Tensor:
    """Return a contiguous array, copied if need be.

    With `channels_last` its shape is (..., H, W, M).
    """
    return (values.movedim(-3, -1) if channels_last else values).contiguous()


def in_axis_order(array: Tensor, channels_last: bool) -> Tensor:
    """Undo `in_memory_order` on a kernel's result.

    It is detached, as autograd forbids in-place changes to a view that a Function returns.
    """
    return array.movedim(-1, -3).detach() if channels_last else array


def new_states(empty: Callable[..., Tensor], shape: tuple[int, ...], channels_last: bool) -> Tensor:
    """Allocate a kernel's result with empty(*sizes), in the layout of its input."""
    sizes = (*shape[:-3], *shape[-2:], shape[-3]) if channels_last else shape
    return in_axis_order(empty(*sizes), channels_last)
