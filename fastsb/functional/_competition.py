"""Local winner-take-all: relaxed for training, and hard for prediction."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._types import Options
from fastsb.functional._common import at_least_float32, draw_seed, to_dtype_of
from fastsb.functional._fused import Fused
from fastsb.functional._gated import as_temperature
from fastsb.kernels import arguments, is_channels_last, reference


def _fake(args: arguments.Compete) -> tuple[Tensor, Tensor]:
    return args.h.new_empty(args.h.shape), args.h.new_empty(())


_compete = Fused("compete", arguments.Compete, gradients=1, fake=_fake, outputs=2)
_winners = Fused("winners", arguments.Winners, gradients=1, fake=lambda args: _fake(args)[0])


class Competition(NamedTuple):
    """The result of `compete`.

    `output` has the input's shape, and `kl` is summed over all the blocks.
    """

    output: Tensor
    kl: Tensor


def _axis(h: Tensor, competitors: int, dim: int) -> int:
    _checks.floating("h", h)
    competitors = _checks.integer("competitors", competitors)
    if h.dim() == 0:
        raise ValueError("h must have an axis of units, got a scalar")
    axis = _checks.integer("dim", dim, -h.dim(), h.dim() - 1) % h.dim()
    if h.shape[axis] % competitors:
        raise ValueError(
            f"h must have a multiple of competitors={competitors} units on axis {dim}, got shape "
            f"{tuple(h.shape)}"
        )
    return axis


def _by_block(h: Tensor, competitors: int, axis: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return a view of `h` as (outer, U, inner) in the order of its memory, and the function that
    undoes it.
    """
    last = axis == h.dim() - 3 and not torch.compiler.is_exporting() and is_channels_last(h)
    moved, at = (h.movedim(axis, -1), h.dim() - 1) if last else (h, axis)
    shape = moved.shape
    outer, inner = math.prod(shape[:at]) * (shape[at] // competitors), math.prod(shape[at + 1 :])

    def back(y: Tensor) -> Tensor:
        return y.reshape(shape).movedim(-1, axis) if last else y.reshape(shape)

    return moved.reshape(outer, competitors, inner), back


def _totals(h: Tensor, axis: int) -> Tensor:
    return h.sum(tuple(range(axis + 1, h.dim())), keepdim=True) if axis + 1 < h.dim() else h


def compete(
    h: Tensor,
    competitors: int,
    temperature: float | Tensor,
    *,
    dim: int = -1,
    pooled: bool = False,
    generator: torch.Generator | None = None,
) -> Competition:
    """Multiplies each block of neighbouring units by a Gumbel-softmax draw of itself.

    Args:
        h: Any shape, with whole blocks along `dim`.
        competitors: The units in a block.
        temperature: A number, or a scalar tensor, which can change without recompiling.
        dim: The axis of the units.
        pooled: Whole maps compete, by their sums over the axes after `dim`.
        generator: By default, torch's.

    Returns:
        The `output` in the shape of `h`, and the `kl` of the softmax from the uniform, summed over
            the blocks in float32 at least.

    Examples:
        >>> output, kl = fastsb.functional.compete(torch.randn(8, 6), 2, temperature=0.5)
    """
    _checks.floating("h", h)
    options: Options = {"dim": dim, "pooled": pooled, "generator": generator}
    return compete_and_penalise(h, competitors, temperature, kl_weight=h.new_zeros(()), **options)


def compete_and_penalise(
    h: Tensor,
    competitors: int,
    temperature: float | Tensor,
    *,
    dim: int,
    pooled: bool,
    generator: torch.Generator | None,
    kl_weight: Tensor,
    rows: int = 1,
) -> Competition:
    """Do as `compete` does, with the KL divided by `rows`.

    A backward pass through the output adds the gradient of the scalar `kl_weight` times that KL.
    """
    axis, pooled = _axis(h, competitors, dim), _checks.boolean("pooled", pooled)
    wide = at_least_float32(h)
    scores, back = _by_block(_totals(wide, axis) if pooled else wide, competitors, axis)
    scalars = as_temperature(temperature, wide), kl_weight.to(wide), draw_seed(wide, generator)
    y, kl = _compete(arguments.Compete(scores, *scalars, scaled=not pooled, rows=rows))
    return Competition(to_dtype_of(wide * back(y) if pooled else back(y), h), kl)


def _is_largest(scores: Tensor) -> Tensor:
    """Return which unit of each block has the largest score. The competitors are on axis 1."""
    units = torch.arange(scores.shape[1], device=scores.device)
    return scores.argmax(1, keepdim=True) == units[:, None]


def drawn_winners(
    h: Tensor, competitors: int, dim: int, pooled: bool, generator: torch.Generator
) -> Tensor:
    """Keep one unit of each block, drawn from the block's softmax by the Gumbel-max trick."""
    axis, wide = _axis(h, competitors, dim), at_least_float32(h.detach())
    scores, back = _by_block(_totals(wide, axis) if pooled else wide, competitors, axis)
    uniform = torch.rand(scores.shape, generator=generator, device=generator.device)
    gumbel = -torch.log(-uniform.to(scores.device).log())
    return torch.where(back(_is_largest(scores + gumbel)), h, 0)


def winners(h: Tensor, competitors: int, *, dim: int = -1, pooled: bool = False) -> Tensor:
    """Keeps the largest unit of each block, or the first of equals, and zeroes the others.

    Args:
        h, competitors, dim, pooled: As in `compete`. The result has the shape of `h`.

    Examples:
        >>> fastsb.functional.winners(torch.tensor([1.0, 2.0, 4.0, 3.0]), 2)
        tensor([0., 2., 4., 0.])
    """
    axis, pooled = _axis(h, competitors, dim), _checks.boolean("pooled", pooled)
    if pooled:
        scores, back = _by_block(_totals(at_least_float32(h.detach()), axis), competitors, axis)
        return torch.where(back(_is_largest(scores)), h, 0)
    scores, back = _by_block(h, competitors, axis)
    function = _winners if h.dtype is torch.float32 else reference.winners
    return back(function(arguments.Winners(scores)))
