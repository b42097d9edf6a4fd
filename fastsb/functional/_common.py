"""What the autograd Functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks


def widen(value: Any) -> Any:
    """Half-precision tensors are computed in float32."""
    return value if value is None or value.dtype.itemsize >= 4 else value.float()


def narrow(result: Tensor, like: Tensor) -> Tensor:
    """Back to the caller's dtype; under autocast results stay float32."""
    if result.dtype is like.dtype or _checks.autocasting(like):
        return result
    return result.to(like.dtype)


def draw_seed(generator: torch.Generator | None) -> Tensor:
    """The Philox key of one call. It is all that the call takes from the generator."""
    if generator is None:
        return torch.randint(2**63 - 1, (), device="cpu")
    if not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator or None, got {generator!r}; "
            "use torch.Generator().manual_seed(seed)"
        )
    return torch.randint(2**63 - 1, (), generator=generator, device=generator.device).cpu()


def carries_gradient(hard: bool, straight_through: bool) -> bool:
    if straight_through and not hard:
        raise ValueError("straight_through=True applies to hard draws; pass hard=True as well")
    return straight_through or not hard


def reference_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, for a backward pass with create_graph=True."""
    # Aliases keep one input's gradient from also flowing through another that depends on it.
    inputs = [t if t is None else t.view_as(t) for t in inputs]
    wanted = [t for t, need in zip(inputs, needs, strict=False) if need]
    with torch.autocast(grad.device.type, enabled=False):
        output = function(*inputs)
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=True, allow_unused=True))
    return [next(found) if need else None for need in needs[: len(inputs)]]
