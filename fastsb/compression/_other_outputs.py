"""Keeps the outputs that no loss looks at close to the original model's."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from fastsb import _compat
from fastsb.nn import Inputs, call, has_rows, main_output, row_outputs, row_tensors


def float_outputs(output: object) -> list[Tensor]:
    return [t for t in row_tensors(row_outputs(output)) if t.is_floating_point()]


def other_outputs(output: object) -> list[Tensor]:
    """Return the floating-point outputs but the one that fastsb's likelihoods score."""
    main = main_output(output)
    return [tensor for tensor in float_outputs(output) if tensor is not main]


def _variance(reference: Tensor) -> Tensor:
    """Return the variance of an output. A constant output is measured by its size instead."""
    variance, square = reference.var(correction=0), reference.square().mean()
    return torch.where(variance > 1e-6 * square, variance, square).clamp(min=1e-12)


def drift_loss(output: Tensor, reference: Tensor) -> Tensor:
    """Return each row's mean squared change over the variance, which counts as a loss in nats.

    Masked values, such as -inf, are left out.
    """
    counts = reference.abs() < torch.finfo(reference.dtype).max ** 0.5
    output, reference = (torch.where(counts, t, 0).float() for t in (output, reference))
    squares = (output - reference).square().reshape(len(output), -1).mean(1)
    return squares / _variance(reference)


@torch.no_grad()
def drift(model: nn.Module, original: nn.Module, batches: Iterable[Inputs]) -> float:
    """Return the largest mean squared change of any of the other outputs, over its variance."""
    means = []
    for x in batches:
        pairs = zip(
            *(other_outputs(call(network, x)) for network in (model, original)), strict=True
        )
        means.append([float(drift_loss(*pair).mean()) for pair in pairs])
    return max(sum(paired_means) / len(paired_means) for paired_means in zip(*means, strict=True))


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    original_outputs: Callable[[], list[Tensor]]
    loss_scale: Tensor


class _Anchor(torch.autograd.Function):
    """Passes the outputs on. One that gets no gradient is given that of its `drift_loss`."""

    @staticmethod
    def forward(
        ctx: _Context, original: Callable[[], list[Tensor]], loss_scale: Tensor, *outputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outputs)
        ctx.original_outputs, ctx.loss_scale = original, loss_scale
        return tuple(output.clone() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, result = ctx.saved_tensors, [*gradients]
        with_rows = [i for i, output in enumerate(outputs) if has_rows(output)]
        # A loss that the model has computed itself may look at any of the outputs.
        has_own_loss = any(g is not None and not has_rows(g) for g in gradients)
        if has_own_loss or all(gradients[i] is not None for i in with_rows):
            return None, None, *result
        references = ctx.original_outputs()
        if [outputs[i].shape for i in with_rows] == [t.shape for t in references]:
            for i, reference in zip(with_rows, references, strict=True):
                if result[i] is None:
                    with torch.enable_grad():
                        output = outputs[i].detach().requires_grad_()
                        loss = drift_loss(output, reference).mean() * ctx.loss_scale
                    result[i] = torch.autograd.grad(loss, output)[0]
        return None, None, *result


def anchored(output: Inputs, original: Callable[[], list[Tensor]], loss_scale: Tensor) -> Inputs:
    """Return the output, any part of which that the loss ignores then learns from the original.

    `original` gives that model's `float_outputs`, and is called only if there is such a part.
    """
    if isinstance(output, Tensor):
        return output
    leaves: Sequence[object] = _compat.tree_leaves(output)
    tensors = [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point()]
    if sum(has_rows(t) and t.requires_grad for t in {*tensors}) < 2:
        return output
    replaced = iter(_Anchor.apply(original, loss_scale, *tensors))
    return _compat.tree_map(
        lambda t: next(replaced) if isinstance(t, Tensor) and t.is_floating_point() else t, output
    )
