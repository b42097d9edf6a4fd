"""The tensors that a launcher hands to a kernel, and the sums that come back in parts."""

from typing import NamedTuple

from torch import Tensor

from fastsb._types import Options

REMEDY = "do not convert, resize or free a tensor between the forward and the backward pass"


def sized(tensor: Tensor, size: int) -> Tensor:
    """Return the caller's tensor as a contiguous one, after checking that it has the `size` values
    that a kernel will address.
    """
    if tensor.numel() != size:
        raise RuntimeError(
            f"a kernel expected {size} values, got shape {tuple(tensor.shape)}; {REMEDY}"
        )
    return tensor.contiguous()


def by_name(args: NamedTuple, **sizes: int) -> Options:
    """Return an operation's arguments by name, for `shared`.

    A tensor must have the size given for it, or else one value.
    """
    return {
        name: sized(value, sizes.get(name, 1)) if isinstance(value, Tensor) else value
        for name, value in args._asdict().items()
    }


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def parts_of_sum(like: Tensor, programs: int) -> Tensor:
    """Allocate a value for each program's part of a sum, so that the total does not depend on the
    order of the programs.
    """
    return like.new_empty((programs,) if programs != 1 else ())


def add_up(parts: Tensor) -> Tensor:
    return parts.sum() if parts.dim() else parts
