"""One route from checked tensors to a backend, under autograd and under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsb import _compat
from fastsb.functional._common import match_fake_layout, reference_gradients, without_autocast
from fastsb.kernels import fused_kernels, kernels_for, reference

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", float | None: "float?"}


def option_schema(options: Any) -> list[str]:
    """A NamedTuple's fields as the arguments of a custom op."""
    return [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in options.__annotations__.items()]


class _Eager(torch.autograd.Function):
    """Saves the inputs. A sampler's backward can regenerate its noise from the seed among them."""

    @staticmethod
    def forward(ctx: Any, call: tuple["Fused", Any, Any], *inputs: Tensor) -> Any:
        op, kernels, options = ctx.call = call
        result = getattr(kernels, op.name)(*inputs, options)
        op.save(ctx, inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        op, kernels, options = ctx.call
        saved, grads, count = ctx.saved_tensors, grads[: op.outputs], len(op.inputs)
        found: Any = ()
        if grads[0] is None:
            pass
        elif torch.is_grad_enabled():
            definition, needs = getattr(reference, op.name), ctx.needs_input_grad[1:]
            found = reference_gradients(
                lambda *inputs: definition(*inputs, options), saved[:count], needs, grads
            )
        else:
            found = getattr(kernels, op.backward_name)(*grads, *saved, options)
        return None, *found, *[None] * (count - len(found))


class Fused:
    """An operation that every backend defines, called as op(*inputs, options=...).

    A backend has name(*inputs, options), which returns a tensor or a tuple: first `outputs`
    differentiable results, then `kept` others. A fused backend also has
    name_backward(*grads, *inputs, *kept, options), which returns the gradients of the first
    `gradients` inputs as a tuple. The first input decides the backend.

    Eager calls take an autograd Function, which costs a third of a custom op. Compiled calls take
    the custom ops fastsb::name and fastsb::name_backward, for which `fake` has the forward's
    signature and returns empty results in the kernels' layout.
    """

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        options: Any,
        fake: Callable[..., Any],
        *,
        gradients: int,
        outputs: int = 1,
        kept: int = 0,
    ) -> None:
        self.name, self.backward_name, self.inputs = name, f"{name}_backward", inputs
        self.gradients, self.outputs, self.kept = gradients, outputs, kept
        # A class of its own gives the operation its name in grad_fn and in profiles.
        self._apply = _compat.direct_apply(type(name.title().replace("_", ""), (_Eager,), {}))
        self._op = self._register(options, fake)

    def __call__(self, *inputs: Any, options: Any) -> Any:
        kernels = kernels_for(*inputs, operation=self.name)
        if kernels is reference:
            with without_autocast(inputs[0]):
                return getattr(reference, self.name)(*inputs, options)
        if torch.compiler.is_compiling():
            return self._op(*inputs, *options)
        return self._apply((self, kernels, options), *inputs)

    def save(self, ctx: Any, inputs: tuple[Tensor, ...], result: Any) -> None:
        kept = result[self.outputs :] if self.kept else ()
        ctx.save_for_backward(*inputs, *kept)
        if kept:
            ctx.mark_non_differentiable(*kept)
            ctx.set_materialize_grads(self.outputs > 1)

    def _register(self, options: Any, fake: Callable[..., Any]) -> Any:
        count, outputs, gradients = len(self.inputs), self.outputs, self.gradients

        def define(name: str, tensors: list[str], returns: str, body: Any, fake: Any) -> Any:
            def packed(function: Any) -> Any:
                n = len(tensors)
                return lambda *args: function(*args[:n], options(*args[n:]))

            arguments = ", ".join([*(f"Tensor {t}" for t in tensors), *option_schema(options)])
            op = torch.library.custom_op(
                f"fastsb::{name}",
                packed(body),
                mutates_args=(),
                schema=f"({arguments}) -> {returns}",
            )
            op.register_fake(packed(fake))
            return op

        def forward(*args: Any) -> Any:
            return getattr(fused_kernels(args[0]), self.name)(*args)

        def backward(*args: Any) -> list[Tensor]:
            found = getattr(fused_kernels(args[0]), self.backward_name)(*args)
            return [
                match_fake_layout(g, t, args) for g, t in zip(found, args[outputs:], strict=False)
            ]

        def fake_backward(*args: Any) -> list[Tensor]:
            return [torch.empty_like(t) for t in args[outputs : outputs + gradients]]

        grads, kept = [f"grad{i}" for i in range(outputs)], [f"kept{i}" for i in range(self.kept)]
        returns = ", ".join(["Tensor"] * (outputs + self.kept))
        op = define(self.name, [*self.inputs], f"({returns})", forward, fake)
        backward_op = define(
            self.backward_name, [*grads, *self.inputs, *kept], "Tensor[]", backward, fake_backward
        )

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            self.save(ctx, inputs[:count], output)
            ctx.options = inputs[count:]

        def differentiate(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            found = []
            if grads[0] is not None:
                found = backward_op(*grads[:outputs], *ctx.saved_tensors, *ctx.options)
            return *found, *[None] * (count + len(ctx.options) - len(found))

        op.register_autograd(differentiate, setup_context=setup_context)
        return op
