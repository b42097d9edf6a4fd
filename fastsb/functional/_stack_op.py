"""The stack's route to a backend.

Unlike a `Fused` operation it has optional inputs, statistics that it updates in place, and a tape
that it keeps only if a gradient is wanted.
"""

import functools

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastsb import _compat
from fastsb._types import AutogradContext, KernelArguments
from fastsb.functional._common import match_fake_layout, reference_gradients, without_autocast
from fastsb.functional._fused import schema
from fastsb.kernels import (
    cpu,
    fused_kernels,
    is_channels_last,
    is_small,
    kernels_for,
    new_states,
    reference,
)
from fastsb.kernels.arguments import RunningStats, StackInputs, StackOptions

HALF_OPTIONS = {torch.float16: 1, torch.bfloat16: 2}  # These are the values of `StackOptions.half`.


class _Stack(torch.autograd.Function):
    """The stack's autograd Function.

    It saves the inputs, and a tape with the pre-activations of the live units.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        call: tuple[KernelArguments, KernelArguments, StackOptions],
        *inputs: Tensor | None,
    ) -> Tensor:
        kernels, stats, options = call
        if kernels is cpu:
            plan = cpu.StackPlan(inputs, options, True)
            out, tape = plan.forward(stats)
        else:
            plan, (out, tape) = None, kernels.stack(inputs, stats, options, taped=True)
        ctx.save_for_backward(tape, *inputs)
        ctx.call = kernels, plan, stats if options.fixed_stats else None, options
        return out

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tape, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kernels, plan, stats, options = ctx.call
        if not torch.is_grad_enabled():
            if plan is not None:
                return None, *plan.backward(grad, tape, inputs, needs)
            return None, *kernels.stack_backward(grad, tape, inputs, needs, options)

        definition = functools.partial(reference.stack, stats=stats, options=options)
        return None, *reference_gradients(definition, inputs, needs, (grad,))


_apply_stack = _compat.direct_apply(_Stack)


class _MemberStacks(torch.autograd.Function):
    """Runs the stacks of all an ensemble's members in one call of the Triton kernel."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        call: tuple[KernelArguments, KernelArguments, StackOptions, KernelArguments],
        *inputs: Tensor | None,
    ) -> Tensor:
        kernels, stats, options, own_rows = ctx.call = call
        out, tape = kernels.stack(inputs, stats, options, taped=True, own_rows=own_rows)
        ctx.save_for_backward(tape, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tape, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kernels, _, options, own_rows = ctx.call
        return None, *kernels.stack_backward(grad, tape, inputs, needs, options, own_rows)


def run_member_stacks(
    inputs: StackInputs, stats: RunningStats | None, options: StackOptions, own_rows: Tensor | None
) -> Tensor:
    """Compute `reference.member_stacks`, without ever waiting for a GPU."""
    h, masks, *layers = inputs
    flat = h.flatten(0, 1), masks.flatten(0, 1), *layers
    if is_small(flat[0], flat[1], flat[2], options):
        kernels = kernels_for(*flat, *(stats or ()), operation="stack", stack_options=options)
        if kernels is not reference and kernels is not cpu:
            return _MemberStacks.apply((kernels, stats, options, own_rows), *flat).view_as(h)
    elif own_rows is None:
        # A large stack fills the device by itself, and its kernels skip the layers that are off.
        parts = [[None] * len(h) if t is None else t.unbind() for t in (*inputs, *(stats or ()))]
        members = zip(*parts, strict=True)
        return torch.stack(
            [run_stack(member[:6], member[6:] or None, options) for member in members]
        )
    with without_autocast(h):
        return reference.member_stacks(inputs, stats, options, own_rows)


_INPUTS = "Tensor h, Tensor masks, Tensor weight, Tensor? bias, Tensor? gain, Tensor? shift"
_OPTIONS = schema(StackOptions)


@torch.library.custom_op(
    "fastsb::stack",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? mean, Tensor? var, Tensor? count, bool taped, {_OPTIONS})"
    " -> Tensor[]",
)
def _op(*args: KernelArguments) -> list[Tensor]:
    """Return the output, the tape and any new statistics.

    A custom op that has a gradient may not change its arguments.
    """
    inputs, stats, taped, options = args[:6], args[6:9], args[9], StackOptions(*args[10:])
    kernels, tracked = fused_kernels(inputs[0]), stats[0] is not None and not options.fixed_stats
    updated = tuple(t.clone() for t in stats) if tracked else ()
    working = None if stats[0] is None else updated or stats
    out, tape = kernels.stack(inputs, working, options, taped=taped)
    return [out, tape if taped else out.new_empty(0), *updated]


@_op.register_fake
def _(*args: KernelArguments) -> list[Tensor]:
    (h, masks, weight), stats, taped = args[:3], args[6:9], args[9]
    last = weight.dim() == 5 and is_channels_last(h)
    out = new_states(h.new_empty, (masks.shape[0], *h.shape[1 - weight.dim() :]), last)
    tape = h.new_empty(torch.library.get_ctx().new_dynamic_size() if taped else 0)
    tracked = stats[0] is not None and not StackOptions(*args[10:]).fixed_stats
    return [out, tape, *(torch.empty_like(t) for t in stats if tracked)]


@torch.library.custom_op(
    "fastsb::stack_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor tape, {_INPUTS}, bool[] needs, {_OPTIONS}) -> Tensor[]",
)
def _backward_op(grad: Tensor, tape: Tensor, *args: KernelArguments) -> list[Tensor]:
    inputs, needs, options = args[:6], args[6], StackOptions(*args[7:])
    input_grads = fused_kernels(grad).stack_backward(grad, tape, inputs, needs, options)
    return [
        match_fake_layout(g, t, ())
        for g, t in zip(input_grads, inputs, strict=True)
        if g is not None
    ]


@_backward_op.register_fake
def _(grad: Tensor, tape: Tensor, *args: KernelArguments) -> list[Tensor]:
    return [torch.empty_like(t) for t, need in zip(args[:6], args[6], strict=True) if need]


def _setup_context(
    ctx: AutogradContext, inputs: tuple[KernelArguments, ...], output: list[Tensor]
) -> None:
    ctx.save_for_backward(output[1], *inputs[:6])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[10:]


def _differentiate(ctx: AutogradContext, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:6])
    input_grads = iter(_backward_op(grads[0], *ctx.saved_tensors, needs, *ctx.options))
    return *(next(input_grads) if need else None for need in needs), *[None] * (
        4 + len(ctx.options)
    )


_op.register_autograd(_differentiate, setup_context=_setup_context)


def run_stack(inputs: StackInputs, stats: RunningStats | None, options: StackOptions) -> Tensor:
    """Run the stack on checked tensors that are all float32 or all float64."""
    if inputs[0].is_cuda and torch.is_autocast_enabled("cuda"):
        options = options._replace(half=HALF_OPTIONS.get(torch.get_autocast_dtype("cuda"), 0))
    kernels = kernels_for(*inputs, *(stats or ()), operation="stack", stack_options=options)
    if kernels is reference or not inputs[1].shape[0]:
        with without_autocast(inputs[0]):
            return reference.stack(inputs, stats, options)
    compiling = torch.compiler.is_compiling()
    if options.pooled and (kernels is not cpu or compiling):
        return run_stack(inputs, stats, options._replace(pooled=False)).mean((-2, -1))
    taped = torch.is_grad_enabled() and (
        inputs[2].requires_grad or any(t is not None and t.requires_grad for t in inputs)
    )
    if compiling:
        out, _, *updated = _op(*inputs, *(stats or (None, None, None)), taped, *options)
        for running, value in zip(stats or (), updated, strict=False):
            running.copy_(value)
        return out
    if taped:
        return _apply_stack((kernels, stats, options), *inputs)
    return kernels.stack(inputs, stats, options, taped=False)[0]
