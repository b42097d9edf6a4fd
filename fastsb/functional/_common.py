"""What the autograd Functions share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._types import Pytree
from fastsb.kernels import cpu, kernels_for


def at_least_float32(value: Pytree) -> Pytree:
    """Convert a half-precision tensor to float32, and return anything else unchanged."""
    return value if value is None or value.dtype.itemsize >= 4 else value.float()


def to_dtype_of(result: Tensor, like: Tensor) -> Tensor:
    """Convert a result back to the caller's dtype. Under autocast it stays float32."""
    if result.dtype is like.dtype or _checks.autocasting(like):
        return result
    return result.to(like.dtype)


def draw_seed(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw the Philox key of one call, on `like`'s device.

    The call takes no other random number from torch.
    """
    if generator is None:
        return torch.randint(2**63 - 1, (), device=like.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator or None, got {generator!r}; "
            "use torch.Generator().manual_seed(seed)"
        )
    seed = torch.randint(2**63 - 1, (), generator=generator, device=generator.device)
    # A fill is only queued, whereas a copy would wait for the GPU.
    if seed.is_cpu and not like.is_cpu:
        return torch.full((), int(seed), device=like.device)
    return seed.to(like.device)


def carries_gradient(hard: bool, straight_through: bool) -> bool:
    hard = _checks.boolean("hard", hard)
    straight_through = _checks.boolean("straight_through", straight_through)
    if straight_through and not hard:
        raise ValueError("straight_through=True applies to hard draws; pass hard=True as well")
    return straight_through or not hard


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off, so that the reference computes in the dtype that it is given, as the
    kernels do.
    """
    if _checks.autocasting(like):
        return torch.autocast(like.device.type, enabled=False)
    return nullcontext()


def reference_gradients(
    function: Callable[..., Pytree],
    inputs: Sequence[Pytree],
    needs: Sequence[bool],
    grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return gradients that can be differentiated again, for a backward pass with
    create_graph=True.
    """
    # Aliases keep one input's gradient from also flowing through another that depends on it.
    inputs = [t if t is None else t.view_as(t) for t in inputs]
    wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
    with without_autocast(grads[0]):
        result = function(inputs)
    outputs = result[: len(grads)] if isinstance(result, tuple) else (result,)
    pairs = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    gradients = iter(
        torch.autograd.grad(outputs, wanted, grads, create_graph=True, allow_unused=True)
    )
    return [next(gradients) if need else None for need in needs]


def match_fake_layout(grad: Tensor, like: Tensor, arguments: Sequence[object]) -> Tensor:
    """Return `grad` as a custom op must: with the layout of empty_like(like), and as a tensor that
    is none of the arguments.
    """
    if grad.stride() == torch.empty_like(like, device="meta").stride() and not any(
        grad is argument for argument in arguments
    ):
        return grad
    return torch.empty_like(like).copy_(grad)


def on_cpu_kernels(*tensors: Tensor) -> bool:
    """Return whether an eager call would hand these tensors to the C++ kernels without
    conversion.
    """
    return (
        not torch.compiler.is_compiling()
        and all(t.is_cpu and t.dtype is torch.float32 for t in tensors)
        and not _checks.autocasting(tensors[0])
        and kernels_for(*tensors) is cpu
    )
