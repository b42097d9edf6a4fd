"""The decorator that adds a row to the breadth table, and the ways in which results must agree."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Pair = tuple[Callable[[], Any], Callable[[], Any]]
Check = Callable[[Any, Any], bool]


class Job(NamedTuple):
    interface: str
    title: str
    rival: str
    sizes: tuple[Any, Any]
    build: Callable[[Any], Pair]
    agree: Check
    draws: int  # The check of the small size gets so many results of each contender.


JOBS: list[Job] = []


def _array(values: Any) -> np.ndarray:
    if isinstance(values, tuple | list):
        return np.stack([_array(value) for value in values])
    return np.asarray(values.detach() if isinstance(values, Tensor) else values, np.float64)


def close(tolerance: float = 1e-4) -> Check:
    """The results have the same shape, and differ by at most this share of their norm."""

    def check(ours: Any, theirs: Any) -> bool:
        ours, theirs = _array(ours), _array(theirs)
        error = np.linalg.norm(ours - theirs) if ours.shape == theirs.shape else np.inf
        return error <= tolerance * np.linalg.norm(theirs)

    return check


def same_moments(tolerance: float = 0.25) -> Check:
    """Random results have the same shape, and about the same mean and root mean square."""

    def check(ours: Any, theirs: Any) -> bool:
        ours, theirs = _array(ours), _array(theirs)
        sizes = [np.sqrt(np.mean(values**2)) for values in (ours, theirs)]
        gap = max(abs(ours.mean() - theirs.mean()), abs(sizes[0] - sizes[1]))
        return ours.shape == theirs.shape and gap <= tolerance * sizes[1]

    return check


def within(gap: float) -> Check:
    """Two losses or errors differ by at most this."""
    return lambda ours, theirs: abs(float(ours) - float(theirs)) <= gap


def job(
    interface: str,
    title: str,
    rival: str,
    sizes: tuple[Any, Any],
    agree: Check | None = None,
    draws: int = 1,
    **options: Any,
) -> Callable[[Callable[..., Pair]], Callable[..., Pair]]:
    """Add a row. The function gets one of the two `sizes` and the `options`, and runs in an empty
    folder. By default the two results must be `close`."""

    def register(build: Callable[..., Pair]) -> Callable[..., Pair]:
        build_row = functools.partial(build, **options)
        JOBS.append(Job(interface, title, rival, sizes, build_row, agree or close(), draws))
        return build

    return register


def with_gradients(forward: Callable[[], Tensor], *leaves: Tensor) -> Callable[[], Tensor]:
    """Return a function that runs `forward` and its backward pass, and gives the output."""
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    upstream = torch.ones_like(forward())  # A loss has a gradient of 1.
    upstream = upstream.normal_() if upstream.dim() else upstream

    def run() -> Tensor:
        out = forward()
        torch.autograd.grad(out, leaves, upstream, allow_unused=True)
        return out

    return run
